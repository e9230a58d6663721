"""Reads a convolution's input a line at a time, with its padding, as [column][lane].

A plain input is transposed on the way. Codes come with their channels last.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import prod
from typing import Literal

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.runs import Run, runs
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.rounding import Read
from collage.kernels.codegen.gemm.tasks import Share, Tasks
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    is_within,
    least,
    most,
    pick,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer, word_parts
from collage.kernels.codegen.program import evaluate
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import select, splat, transpose
from collage.kernels.codegen.view import BoundView, View
from collage.kernels.codegen.window import output_sizes
from collage.kernels.program import Program

_COLUMNS_AHEAD = 6  # that are prefetched

Row = Callable[[Expr], Pointer]  # of a stage: the place of each column


def copy_line(
    b: Builder,
    read: Callable[[Expr], Expr],
    row: Row,
    first: Expr,
    columns: Expr,
    width: Expr,
    inside: Expr,
    padding: Expr,
) -> None:
    """So many columns from the image's `first` on, which is where `read` and `row` count from."""
    low = b.let(least(columns, most(0, 0 - first)))
    high = b.let(choose(inside, most(low, least(columns, width - first)), low))
    with b.loop(low, high) as column:
        row(column).store(read(column))
    with b.loop(columns - (high - low)) as blank:
        row(choose(blank < low, blank, blank + high - low)).store(padding)


@dataclass(frozen=True)
class Input:
    layout: Layout
    order: Literal["plain", "blocked", "channels_last"]
    prologue: Program = field(default_factory=Program)  # on each float, before padding
    zero: int = 0  # the code that pads
    view: View | None = None  # of blocked images, which stands in for the tensor `input`


class BoundInput:
    def __init__(self, source: Input, b: Builder, gemm: Gemm) -> None:
        self.source, self.b, self.micro_kernel = source, b, gemm.micro_kernel
        self.layout = layout = source.layout
        self.view = BoundView(b, source.view) if source.view else None
        shape = self.view.sizes if self.view else b.shape("input", 2 + len(layout.axes))
        self.batch, *self.sizes = shape
        channels = self.sizes.pop(-1 if source.order == "channels_last" else 0)
        per_word = word_parts(word := gemm.micro_kernel.source_word)[1]
        b.require(equal(channels, layout.groups * layout.channels * per_word))
        self.output_sizes = output_sizes(b, (axis.window for axis in layout.axes), self.sizes)
        self.pads = [b.let(a.padding(n)) for a, n in zip(layout.axes, self.sizes, strict=True)]
        units = [a.units(size) for a, size in zip(layout.axes, self.output_sizes, strict=True)]
        tiles = [b.let(n * axis.interleaved) for n, axis in zip(units, layout.outer, strict=False)]
        self.grid = [self.batch, *tiles, b.let(units[-1])]
        self.stage = b.allocate(word, layout.outer_positions * layout.stage_row)

    def tasks(self, chunks: int) -> Tasks:
        b, layout = self.b, self.layout
        units = b.let(prod(self.grid))
        blocks = b.let(divide_up(units, layout.units))
        if layout.groups == 1:  # Equal shares spare threads the transform of each other's blocks.
            even = least(units, divide_up(blocks, b.threads) * b.threads)
            blocks = b.let(choose(blocks > b.threads, even, blocks))
        splits = b.let(choose(blocks * layout.groups >= 8 * b.threads, 1, chunks))
        return Tasks(units, blocks, chunks, splits, batches=layout.groups)

    def runs(self, share: Share) -> AbstractContextManager[Run]:
        return runs(self.b, self.layout, self.grid, share)

    def fill(
        self, run: Run, source: Expr, position: Expr, row: Pointer, columns: Expr, pitch: int
    ) -> None:
        """A row of a stage gets a vector of sources, from this one on, every `pitch` words.

        It may write up to a vector of columns more.
        """
        fill = self._transpose_rows if self.source.order == "plain" else self._copy_row
        fill(run, source, position, lambda column: row + column * pitch, columns)

    def channel_reader(self, run: Run) -> Callable[[Expr], Read]:
        """For each column of a line of a blocked input, what reads its channels where they lie."""
        b, width, first = self.b, self.sizes[-1], self._first_column(run)
        channel, place, inside = self._input_row(run, 0, 0)
        plane, zeros = b.let(prod(self.sizes)), b.allocate("float32", b.lanes)
        line = b.tensor("input").at(channel * plane + (place + first) * b.lanes)
        zeros.store(splat(b, 0.0))

        def reader(column: Expr) -> Read:
            is_real = b.let(all_of(inside, is_within(first + column, width)))
            pixel = b.either(is_real, line + column * b.lanes, zeros)
            stride = b.let(choose(is_real, plane, 0))

            def read(depth: Expr, mask: Expr) -> Expr:
                (pixel + depth * stride + _COLUMNS_AHEAD * b.lanes).prefetch()
                return self._prologue((pixel + depth * stride).load(mask))

            return read

        return reader

    def _input_row(self, run: Run, source: Expr, position: Expr) -> tuple[Expr, Expr, Expr]:
        """A source's channel, its row's place within the channel, and whether that is inside.

        The channel counts through the batch.
        """
        b, layout = self.b, self.layout
        *pieces, channel = b.split(
            source, [*(len(a.offsets) for a in layout.outer), layout.channels]
        )
        within = b.split(position, [axis.transform.size for axis in layout.outer])
        rows = [
            b.let(start * a.step + i * a.spacing + pick(a.offsets, piece) - pad + run.skipped)
            for a, start, i, piece, pad in zip(
                layout.outer, run.starts, within, pieces, self.pads, strict=False
            )
        ]
        inside = all_of(
            *(all_of(r >= 0, r < size) for r, size in zip(rows, self.sizes, strict=False))
        )
        channel += (run.image * layout.groups + run.group) * layout.channels
        return b.let(channel), b.let(dot(rows, strides_of(b, self.sizes)[:-1])), b.let(inside)

    def _first_column(self, run: Run) -> Expr:
        return self.b.let(run.starts[-1] * self.layout.last.step - self.pads[-1])

    def _prologue(self, value: Expr) -> Expr:
        return evaluate(self.source.prologue, self.b, lambda operand: None, value)

    def _padding(self) -> Expr:
        b, dtype = self.b, self.stage.dtype
        if not self.micro_kernel.is_integer:
            return splat(b, 0.0)
        code = self.source.zero + self.micro_kernel.shift(b.tensor("input").dtype)
        return tirx.Broadcast(tirx.const(code, dtype), b.lanes * self.stage.per_word)

    def _pixel_reader(
        self, run: Run, channel: Expr, place: Expr, first: Expr
    ) -> Callable[[Expr], Expr]:
        """Reads a vector of channels at each pixel of a row, from the `first` on."""
        if self.view:
            own, y = channel - run.image * self.view.sizes[1], divide(place, self.sizes[-1])
            in_view = self.view.blocked_reader([run.image, self.b.let(own), self.b.let(y)])
            return lambda column: in_view(first + column)
        lanes, plane, pixel = self.b.lanes, self.b.let(prod(self.sizes)), self.b.let(place + first)
        if self.source.order == "channels_last":
            depth, micro = self.layout.channels, self.micro_kernel
            word = (run.image * (plane - 1) + pixel) * depth + channel
            codes = self.b.tensor("input", micro.per_word).at(word)
            return lambda column: micro.as_words(self.b, (codes + column * depth).load())
        data = self.b.tensor("input").at(channel * plane + pixel * lanes)

        def read(column: Expr) -> Expr:
            (data + plane * lanes + column * lanes).prefetch()
            return self._prologue((data + column * lanes).load())

        return read

    def _copy_row(self, run: Run, source: Expr, position: Expr, row: Row, columns: Expr) -> None:
        b, first = self.b, self._first_column(run)
        channel, place, inside = self._input_row(run, source, position)
        read = self._pixel_reader(run, channel, place, first)
        copy_line(b, read, row, first, columns, self.sizes[-1], inside, self._padding())

    def _transpose_rows(
        self, run: Run, source: Expr, position: Expr, row: Row, columns: Expr
    ) -> None:
        b, layout, lanes, first = self.b, self.layout, self.b.lanes, self._first_column(run)
        plane, width = b.let(prod(self.sizes)), self.sizes[-1]
        if layout.channels % lanes:  # Spare lanes repeat the last source, under zero weights.
            sources = (least(source + lane, layout.sources - 1) for lane in range(lanes))
            places = [self._input_row(run, b.let(each), position) for each in sources]
        else:
            channel, place, inside = self._input_row(run, source, position)
            places = [(channel + lane, place, inside) for lane in range(lanes)]
        data = b.tensor("input") + first
        rows = [
            ((data + channel * plane + place).hoisted(), inside)
            for channel, place, inside in places
        ]
        all_inside = b.let(all_of(*(inside for _, inside in rows)))
        with b.loop(divide_up(columns, lanes)) as step:
            column = b.let(step * lanes)
            vectors = [b.variable(splat(b, 0.0)) for _ in rows]
            with b.when(all_of(all_inside, first + column >= 0, first + column + lanes <= width)):
                for vector, (data, _) in zip(vectors, rows, strict=True):
                    (data + plane * lanes + column).prefetch()
                    vector.set(self._prologue((data + column).load()))
            with b.otherwise():
                mask = b.mask(0 - first - column, width - first - column)
                for vector, (data, inside) in zip(vectors, rows, strict=True):
                    with b.when(inside):
                        vector.set(select(b, mask, self._prologue((data + column).load(mask)), 0.0))
            for i, value in enumerate(transpose(b, [vector.get() for vector in vectors])):
                row(column + i).store(value)
