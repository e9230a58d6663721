"""Winograd's inner product, for CPUs whose adders would lie idle beside the multipliers.

    x0 w0 + x1 w1 = (x0 + w1) (w0 + x1) - x0 x1 - w0 w1

The last two terms belong to the row and to the column alone, and are worked out beforehand. Only so
many depths are paired that additions and multiplications take about as long.
"""

from dataclasses import dataclass
from typing import ClassVar

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.units import Tile, TileProduct, Totals, VectorUnit
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import broadcast
from collage.plan.machine import Isa


@dataclass(frozen=True)
class PairedUnit(VectorUnit):
    """Pairs two depths of every three."""

    depth_step: ClassVar[int] = 16
    # The pairs' first depths within a step. If there are several sets, the vectors take turns.
    pairs: ClassVar[tuple[range, ...]] = (range(0, 15, 3),)

    def tiles(self, isa: Isa) -> list[Tile]:
        """Two lines of weights, a row's two words and their two sums take the other registers."""
        return [Tile((isa.registers - 4) // vectors - 2, vectors) for vectors in (2, 3, 4)]

    def _run(
        self, b: Builder, work: TileProduct, left: Pointer, line: Pointer, totals: Totals
    ) -> None:
        width, (pairs,) = work.tile.vectors * b.lanes, self.pairs
        # Unrolled, each load would stride further than the processor's prefetcher follows.
        with b.loop(len(pairs)) as pair:
            first = pair * pairs.step
            self._two_depths(b, work, left + first, line + first * width, totals)
            super()._run(b, work, left + first + 2, line + (first + 2) * width, totals)
        for step in range(pairs.stop, self.depth_step):
            super()._run(b, work, left + step, line + step * width, totals)

    def _two_depths(
        self,
        b: Builder,
        work: TileProduct,
        left: Pointer,
        line: Pointer,
        totals: Totals,
        turn: int = 0,
    ) -> None:
        count = work.tile.vectors
        weights = [(line + v * b.lanes).load() for v in range(2 * count)]
        paired = range(turn, count, len(self.pairs))
        for row in range(work.tile.rows):
            x0, x1 = (b.let(broadcast(b, left[row * work.strides[0] + i])) for i in (0, 1))
            for vector in sorted(range(count), key=paired.__contains__):
                total, (w0, w1) = totals[row, vector], weights[vector::count]
                for x, w in [(x0 + w1, w0 + x1)] if vector in paired else [(x0, w0), (x1, w1)]:
                    total.set(self.multiply_add(b, x, w, total.get()))


@dataclass(frozen=True)
class StaggeredUnit(PairedUnit):
    """For 16 registers. Of a tile's two vectors, one is paired while the other is not.

    The two sums then overwrite the row's words, which leaves room for a fifth row.
    """

    depth_step: ClassVar[int] = 4
    pairs: ClassVar[tuple[range, ...]] = (range(1), range(2, 3))

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile((isa.registers - 2) // 2 - 2, 2)]

    def _run(
        self, b: Builder, work: TileProduct, left: Pointer, line: Pointer, totals: Totals
    ) -> None:
        for turn, (first,) in enumerate(self.pairs):
            own = line + first * work.tile.vectors * b.lanes
            self._two_depths(b, work, left + first, own, totals, turn)
