"""The sink of a direct convolution whose filters do not fill a block, such as a decoder's last.

A pixel's sums are [filter][phase][phase], so a transposed stride fills the vector too. They go to
the plain layout a line at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Sums
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.indices import Expr, dot, is_within, least, most, strides_of
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.direct import Pixels
from collage.kernels.codegen.vector import shuffle


class PhaseSource(Protocol):
    axes: Sequence[Axis]
    grid: list[Expr]  # the images, and the pixels that are computed
    output_sizes: list[Expr]
    block: int


@dataclass(frozen=True)
class FewFilters:
    filters: int
    epilogue: Epilogue

    def bind(self, b: Builder, gemm: Gemm, source: PhaseSource) -> "_BoundFewFilters":
        return _BoundFewFilters(self, b, gemm, source)


class _BoundFewFilters:
    def __init__(self, sink: FewFilters, b: Builder, gemm: Gemm, source: PhaseSource) -> None:
        self.b, self.axes, self.grid = b, source.axes, source.grid
        self.shape = [source.grid[0], sink.filters, *source.output_sizes]
        self.epilogue, self.width = sink.epilogue.bind(b, self.shape), gemm.tile.vectors * b.lanes
        self.results = b.allocate("float32", source.block * self.width + b.lanes)
        self.line = b.allocate("float32", source.block * self.axes[1].phases + b.lanes)

    def sums(self, share: Share, rows: Pixels, chunk: Expr) -> Sums:
        return Sums(lambda plane: self.results, self.width)

    def finish(self, share: Share, rows: Pixels, chunk: Expr) -> None:
        b, (tall, wide), (_, filters, height, width) = self.b, self.axes, self.shape
        row, column = b.split(rows.first, self.grid[1:])
        start = b.let(column * wide.phases - wide.cropped)
        first = b.let(most(start, 0))
        count = b.let(least(start + rows.count * wide.phases, width) - first)
        with b.loop(filters) as filter_, b.loop(tall.phases) as phase:
            y = b.let(row * tall.phases + phase - tall.cropped)
            with b.when(is_within(y, height)):
                sums = self.results.at((filter_ * tall.phases + phase) * wide.phases)
                with b.loop(rows.count) as pixel:
                    own = shuffle(b, [(sums + pixel * self.width).load()], range(wide.phases))
                    (self.line + pixel * wide.phases).store_words(own)
                self._store(self.line.at(first - start), [rows.image, filter_, y, first], count)

    def check(self) -> None:
        pass

    def _store(self, line: Pointer, place: Sequence[Expr], count: Expr) -> None:
        b, operands = self.b, self.epilogue.rows(place)
        output = b.tensor("output").at(dot(place, strides_of(b, self.shape)))
        for column, mask in b.vectors(count, self.epilogue.ways):
            value = self.epilogue.apply((line + column).load(), operands, column, mask)
            (output + column).store(value, mask)
