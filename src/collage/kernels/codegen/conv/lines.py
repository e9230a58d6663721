"""The source of a convolution that rounds each line of its input once, and not once for each tap.

The taps along the last axis then only copy codes. So all the rows of a run share one step.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from collage.kernels.codegen.builder import Builder, Expr
from collage.kernels.codegen.conv.inputs import BoundInput, Input
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.runs import Run, runs
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.rounding import room_for_rounded, rounded_together
from collage.kernels.codegen.gemm.scaling import rotation
from collage.kernels.codegen.gemm.tasks import Share


def can_round_lines(layout: Layout, micro: MicroKernel) -> bool:
    """Whether one tap's codes can stand for any tap's. A limit on a norm ties them together."""
    pitch, lanes, limits = layout.source_pitch, layout.lanes, micro.scaling and micro.scaling.rows
    return (
        micro.rounds_rows
        and layout.positions == 1
        and len(layout.last.offsets) > layout.last.step
        and pitch % (micro.per_word * lanes) == 0
        and (not limits or limits.norm == limits.half_run_norm == inf)
        and (not limits or rotation(pitch, lanes) == rotation(layout.depth, lanes))
    )


@dataclass(frozen=True)
class Lines(Input):
    def bind(self, b: Builder, gemm: Gemm) -> "_BoundLines":
        return _BoundLines(self, b, gemm)


class _BoundLines(BoundInput):
    def __init__(self, source: Lines, b: Builder, gemm: Gemm) -> None:
        super().__init__(source, b, gemm)
        self.tile, layout = gemm.tile, source.layout
        self.floats = b.allocate("float32", layout.source_pitch // b.lanes * layout.stage_row)
        self.codes = room_for_rounded(b, gemm.micro_kernel, 0, layout.tiles, layout.depth)

    def pack(self, share: Share) -> None:
        with runs(self.b, self.layout, self.grid, share) as run:
            self._copy_taps(run, self._rounded_line(run))

    def rows(self, share: Share) -> Iterator[Rows]:
        yield replace(self.codes, count=share.count)

    def _rounded_line(self, run: Run) -> Rows:
        b, layout = self.b, self.layout
        columns, most = b.let(layout.last.span(run.units)), layout.last.span(layout.units)
        with b.loop(layout.source_pitch // b.lanes) as vector:
            self.fill(run, vector * b.lanes, 0, self.floats.at(vector * layout.stage_row), columns)
        line = Rows(
            *(lambda _: self.floats, columns, most, layout.source_pitch, b.lanes),
            run=b.lanes,
            run_stride=layout.stage_row,
        )
        return rounded_together(b, self.micro_kernel, self.tile, line)

    def _copy_taps(self, run: Run, line: Rows) -> None:
        b, last, codes = self.b, self.layout.last, self.codes
        words = line.depth * self.micro_kernel.unit.parts
        with b.loop(run.units) as unit:
            row: Expr = b.let(run.tile + unit)
            source = line.plane(0).at(unit * last.step * line.stride)
            target = codes.plane(0).at(row * codes.stride)
            with b.loop(words // b.lanes) as vector:
                for tap, offset in enumerate(last.offsets):
                    value = (source + offset * line.stride + vector * b.lanes).load()
                    (target + tap * words + vector * b.lanes).store(value)
            if codes.steps and line.steps:
                codes.steps(0)[row] = line.steps(0)[0]
