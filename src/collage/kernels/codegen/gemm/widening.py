"""Widens narrow weights a piece at a time, and not in registers for each tile of rows.

So one copy serves a decoder's steps, which wait for memory, and its prompts, which do not. To be
paired, they are also balanced on the way, by the tensors `depth_factors` and `column_factors`.
"""

from dataclasses import dataclass, replace

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.units import VectorUnit
from collage.kernels.codegen.indices import Expr, divide
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import splat

FEWEST_ROWS = 32  # for which that pays


def widened(
    b: Builder, micro_kernel: MicroKernel, panel: Panels, depth: int, first_column: Expr
) -> Panels:
    """One narrow panel, as a micro-kernel for floats reads it."""
    room = b.allocate("float32", (panel.schedule.piece + b.lanes) * panel.vectors * b.lanes)
    narrow = _NarrowPanel(b, micro_kernel, panel.start, panel.vectors, first_column)
    scales = b.tensor("scales").at(first_column * COLUMN_FACTS) if b.has("scales") else None
    return replace(panel, start=room, depth=depth, scales=scales, to_widen=narrow)


@dataclass(frozen=True)
class _NarrowPanel:
    b: Builder
    micro_kernel: MicroKernel
    start: Pointer
    vectors: int
    first_column: Expr

    @property
    def words_a_float(self) -> float:
        return self.micro_kernel.unit.parts / self.micro_kernel.per_word

    def widen(self, into: Pointer, first: Expr, depths: Expr) -> Pointer:
        b, unit, per_word = self.b, self.micro_kernel.unit, self.micro_kernel.per_word
        assert isinstance(unit, VectorUnit)
        width, factors = self.vectors * b.lanes, [splat(b, 1.0)] * self.vectors
        if is_balanced := b.has("column_factors"):
            columns = b.tensor("column_factors") + self.first_column
            factors = [(columns + v * b.lanes).load() for v in range(self.vectors)]
        lines = self.start.at(divide(first, per_word) * unit.parts * width)
        with b.loop(words := b.let(divide(depths, per_word))) as word:
            own = unit.weights(b, lines + word * unit.parts * width, self.vectors)
            for depth, weights in enumerate(own):
                line = word * per_word + depth
                of_depth = splat(b, b.tensor("depth_factors")[first + line] if is_balanced else 1.0)
                for v, (factor, weight) in enumerate(zip(factors, weights, strict=True)):
                    scaled = unit.multiply_add(b, factor, weight, splat(b, -0.0))
                    (into + line * width + v * b.lanes).store(scaled * of_depth)
        return lines.at(words * unit.parts * width)
