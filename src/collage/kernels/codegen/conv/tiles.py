"""The source of a convolution: its input's tiles, transformed, as [position][tile][depth]."""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.inputs import BoundInput, Input
from collage.kernels.codegen.conv.runs import Run, along_outer_axes, first_output
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.indices import pick
from collage.kernels.sizes import LINE, ceil_div, padded_stride, round_up


@dataclass(frozen=True)
class Tiles(Input):
    def bind(self, b: Builder, gemm: Gemm) -> "_BoundTiles":
        return _BoundTiles(self, b, gemm)


class _BoundTiles(BoundInput):
    def __init__(self, source: Tiles, b: Builder, gemm: Gemm) -> None:
        super().__init__(source, b, gemm)
        layout, word = source.layout, gemm.micro_kernel.source_word
        words = layout.depth + (b.lanes if layout.source_pitch % b.lanes else 0)
        self.stride = padded_stride(words) if words > 2 * LINE else round_up(words, b.lanes)
        self.plane_stride = padded_stride(layout.tiles * self.stride)
        self.inputs = b.allocate(word, layout.positions * self.plane_stride)

    def pack(self, share: Share) -> None:
        with self.runs(share) as run:
            self._transform_inputs(run)

    def rows(self, share: Share) -> Iterator[Rows]:
        layout = self.layout
        yield Rows(
            lambda plane: self.inputs + plane * self.plane_stride,
            self.b.let(share.count * layout.last.interleaved),
            *(layout.tiles, layout.depth, self.stride, layout.positions),
            is_packed=True,
        )

    def _transform_inputs(self, run: Run) -> None:
        b, layout, last, lanes = self.b, self.layout, self.layout.last, self.b.lanes
        columns = b.let(last.span(run.units))
        with b.loop(ceil_div(layout.sources, lanes)) as vector:
            with b.loop(layout.outer_positions) as position:
                row = (self.stage + position * layout.stage_row).hoisted()
                self.fill(run, vector * lanes, position, row, columns, lanes)
            along_outer_axes(b, layout, self.stage, columns, forward=True)
            with (
                b.loop(layout.outer_positions) as position,
                b.loop(len(last.offsets)) as piece,
            ):
                row = self.stage + position * layout.stage_row + pick(last.offsets, piece) * lanes
                plane = self.inputs + position * (last.transform.size * self.plane_stride)
                plane += run.tile * self.stride + piece * layout.source_pitch + vector * lanes
                row, plane = row.hoisted(), plane.hoisted()
                with b.loop(run.units * last.interleaved) as tile:
                    source = row + first_output(b, last, tile) * (last.step * lanes)
                    values = [
                        (source + i * last.spacing * lanes).load()
                        for i in range(last.transform.size)
                    ]
                    for i, value in enumerate(last.transform.inputs(b, values)):
                        (plane + tile * self.stride + i * self.plane_stride).store(value)
