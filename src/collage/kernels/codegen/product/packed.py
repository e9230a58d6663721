"""The source and the sink of a matrix product, or of a pointwise convolution in the host's blocks.

A row of a convolution is a pixel, and its prologue is computed while the rows are packed. They are
packed as [tile][vector of depths][row][lane], so that a tile reads one stream.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.destination import Destination
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import BoundRowSink, BoundSink, Gemm
from collage.kernels.codegen.gemm.operands import Place, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.row_output import RowOutput
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import (
    Expr,
    blocked_strides,
    choose,
    divide_up,
    dot,
    equal,
    index,
    least,
    most,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.front import Front
from collage.kernels.codegen.product.prologue import Prologue
from collage.kernels.codegen.vector import splat
from collage.kernels.sizes import LINE, ceil_div

_FETCHING_TILES = 12  # are enough to fetch the next piece whole
WHOLE_PANELS = Schedule(0, _FETCHING_TILES // 2, cache_level=2)  # for weights in groups


def schedule_for(tile: Tile, lanes: int, *, is_paired: bool = False) -> Schedule:
    """With 16 lanes or pairs, a piece in the first-level cache is too shallow to pay for its sums.

    But with both, the weights are taken faster than the second level gives them.
    """
    if is_paired and lanes == 16:
        return Schedule(6144 // (tile.vectors * lanes), _FETCHING_TILES // 2)
    words, cache_level = (24_576, 2) if lanes == 16 else (8192, 2) if is_paired else (4096, 1)
    return Schedule(words // (tile.vectors * lanes), _FETCHING_TILES, cache_level)


@dataclass(frozen=True)
class PackedRows:
    rank: int
    depth: int
    block: int  # the most rows that are packed at once
    prologue: Prologue | None = None  # of a convolution
    front: Front | None = None  # of a matrix

    def bind(self, b: Builder, gemm: Gemm) -> "BoundPackedRows":
        return BoundPackedRows(self, b, gemm)


class BoundPackedRows:
    """Strassen cuts the rows and the depth into `parts`, and needs as much room again."""

    def __init__(self, source: PackedRows, b: Builder, gemm: Gemm, parts: int = 1) -> None:
        self.source, self.b, self.tile, self.parts = source, b, gemm.tile, parts
        if source.prologue:
            self.prologue = source.prologue.bind(b, source.depth)
            self.grid = self.prologue.grid
        else:
            *self.grid, depth = b.shape("input", source.rank)
            b.require(equal(depth, source.depth))
            if source.front:
                source.front.check(b, [*self.grid, depth])
        self.most_rows, self.has_gaps = source.block, False
        self.depth = gemm.weights.depth  # of a part, in whole vectors
        self.run_stride = self.tile.rows * b.lanes
        self.tile_stride = parts * self.depth * self.tile.rows
        # Rounding makes a copy of its own, so it can read the input where that lies: a matrix, or
        # pixels whose vectors are whole cache lines.
        is_bare = source.prologue and source.prologue == Prologue(source.prologue.strides)
        are_lines = is_bare and b.lanes == LINE
        is_plain = (not source.prologue or are_lines) and source.depth == self.depth
        self.is_in_place = is_plain and parts == 1 and gemm.micro_kernel.rounds_rows
        floats = 0 if self.is_in_place else parts * source.block * parts * self.depth
        self.packed = b.allocate("float32", floats)
        self.computed = source.front and b.allocate("float32", source.block * source.depth)

    def tasks(self, chunks: int) -> Tasks:
        rows = self.b.let(prod(self.grid, start=index(1)))
        return tasks_for(self.b, rows, self.parts * self.tile.rows, self.source.block, chunks)

    def places(self, share: Share) -> AbstractContextManager[tuple[list[Expr], Expr, Expr]]:
        return self.b.runs(share.first, share.end, self.grid)

    def pack(self, share: Share) -> None:
        b, depth, unit = self.b, self.source.depth, self.parts * self.tile.rows
        if self.source.front and self.computed:
            with b.outlined(), b.loop(share.count) as row:
                for column, x, mask in self.source.front.vectors(b, share.first + row, depth):
                    (self.computed + row * depth + column).store(x, mask)
        if self.is_in_place:
            return
        starts = b.stack_array("int64", self.source.block)  # worked out once, for every depth
        with b.loop(divide_up(share.count, unit) * unit) as row:
            tile, within = b.split(row, [0, self.tile.rows])
            starts[row] = tile * self.tile_stride + within * b.lanes
            filled = choose(row < share.count, ceil_div(depth, b.lanes), 0)
            with b.loop(filled, self.parts * self.depth // b.lanes) as vector:
                (self.packed + starts[row] + vector * self.run_stride).store(splat(b, 0.0))
        if not self.source.prologue:
            with b.loop(share.count) as row:
                source = self._matrix(share).at(row * depth)
                target = self.packed + starts[row]
                for column, mask in b.vectors(depth):
                    (target + column * self.tile.rows).store((source + column).load(mask))
            return
        with (
            b.loop(depth // b.lanes) as block,
            b.runs(share.first, share.end, self.grid) as (place, first, count),
        ):

            def store(i: Expr, vector: Expr) -> None:
                (self.packed + starts[first + i] + block * self.run_stride).store(vector)

            self.prologue.run(block, place, count, store)

    def rows(self, share: Share) -> Iterator[Rows]:
        if not self.is_in_place:
            yield self.laid_out(lambda plane: self.packed, share.count)
            return
        b, data, depth = self.b, self.b.tensor("input"), self.depth
        sizes = share.count, self.source.block, depth
        if not self.source.prologue:
            first = self._matrix(share)
            yield Rows(lambda plane: first, *sizes, depth, may_be_few=True)
            return
        (*_, height, width), (tall, wide) = b.shape("input", 4), self.source.prologue.strides
        pixels = b.let(height * width)

        def start(row: Expr) -> Pointer:
            image, pixel = b.split(share.first + row, [0, b.let(prod(self.grid[1:]))])
            if (tall, wide) != (1, 1):
                pixel = dot(b.split(pixel, self.grid[1:]), [tall * width, wide])
            return data.at(image * depth * pixels + pixel * b.lanes)

        yield Rows(
            *(lambda plane: data, *sizes, wide * b.lanes),
            run=b.lanes,
            run_stride=b.let(pixels * b.lanes),
            is_far=True,
            start=start,
        )

    def _matrix(self, share: Share) -> Pointer:
        return self.computed or self.b.tensor("input").at(share.first * self.source.depth)

    def laid_out(self, plane: Callable[[Expr], Pointer], count: Expr) -> Rows:
        return Rows(
            *(plane, count, self.source.block, self.depth, self.b.lanes),
            run=self.b.lanes,
            run_stride=self.run_stride,
            edge="padded",
            tile_stride=self.tile_stride,
            may_be_few=not self.source.prologue,
            is_packed=True,
        )


@dataclass(frozen=True)
class Output:
    """Applies the epilogue to each panel's sums, and stores them."""

    columns: int
    epilogue: Epilogue
    destination: Destination = field(default_factory=Destination)

    def bind(self, b: Builder, gemm: Gemm, source: BoundPackedRows) -> BoundSink | BoundRowSink:
        if gemm.micro_kernel.is_matrix:
            return RowOutput(b, gemm.tile, source, self.columns, self.epilogue, self.destination)
        return BoundOutput(self, b, gemm, source)


class BoundOutput:
    def __init__(self, sink: Output, b: Builder, gemm: Gemm, source: BoundPackedRows) -> None:
        self.sink, self.b, self.grid, self.tile = sink, b, source.grid, source.tile
        self.first_vector, self.has_narrow = gemm.first_vector, bool(gemm.weights.narrow)
        self.blocked, self.width = sink.epilogue.blocked, source.tile.vectors * b.lanes
        shape = self._place(self.grid, sink.columns)
        self.epilogue = sink.epilogue.bind(b, shape)
        self.destination = sink.destination.bind(b, shape)
        self.shape = self.destination.shape
        self.plane_words = source.source.block * self.width
        self.results = b.allocate("float32", source.parts**2 * self.plane_words)

    def sums(self, share: Share, rows: Rows, chunk: Expr) -> Sums:
        def prefetch(place: Place) -> None:
            self.prefetch(
                share.first + place.row, self.first_vector(chunk) * self.b.lanes, place.tile
            )

        return Sums(lambda plane: self.results, self.width, prefetch)

    def finish(self, share: Share, rows: Rows, chunk: Expr) -> None:
        first, end = (self.b.let(self.first_vector(chunk + i)) for i in (0, 1))
        self.store(share, self.b.let(first * self.b.lanes), end - first, self.results)

    def check(self) -> None:
        pass

    def prefetch(self, row: Expr, column: Expr, tile: Tile) -> None:
        """Ask for a tile's lines of the output and of residuals, so that they come meanwhile."""
        b, (output, column, columns) = self.b, self.destination.part_of(column)
        columns = columns if self.sink.destination.parts else self.sink.columns
        if self.blocked:
            pixels = self.grid[1] * self.grid[2]
            image, pixel = b.split(row, [0, pixels])
            start = (image * columns + column) * pixels + pixel * b.lanes
            runs = [
                (start + v * b.lanes * pixels, tile.rows * b.lanes) for v in range(tile.vectors)
            ]
        else:
            runs = [
                ((row + i) * columns + column, tile.vectors * b.lanes) for i in range(tile.rows)
            ]
        residuals = self.epilogue.full_size()
        for place, floats in runs:
            for line in range(0, floats, LINE):
                if not self.sink.destination.order:
                    (output + place + line).prefetch(to_write=True)
                for residual in residuals:
                    (residual + place + line).prefetch()

    def store(self, share: Share, start: Expr, vectors: Expr, sums: Pointer) -> None:
        """Finish a panel's columns, from `start` on."""
        b, columns = self.b, self.sink.columns
        vectors = b.let(least(vectors, divide_up(most(0, columns - start), b.lanes)))
        if self.blocked or columns % b.lanes or self.sink.destination.scatters:
            with b.loop(vectors) as vector:
                self._store_side_by_side(share, start, [b.let(vector * b.lanes)], sums)
            return
        # A row's vectors are stored together, so that its lines and its page are visited once.
        last = self.tile.vectors - 1 if self.has_narrow else columns % self.width // b.lanes
        for count in {min(self.tile.vectors, columns // b.lanes), last} - {0}:
            with b.when(equal(vectors, count)):
                self._store_side_by_side(share, start, range(0, count * b.lanes, b.lanes), sums)

    def _store_side_by_side(
        self, share: Share, start: Expr, offsets: Sequence[Expr], sums: Pointer
    ) -> None:
        b, lanes, destination, together = self.b, self.b.lanes, self.destination, len(offsets)
        if self.blocked:
            destination = replace(destination, strides=blocked_strides(b, destination.strides))
        along = len(self.grid) - (not self.blocked)  # the axis that a run of rows follows
        with b.runs(share.first, share.end, self.grid) as (place, first, count):
            places = [self._place(place, b.let(start + offset)) for offset in offsets]
            outputs = [destination.at(here) for here in places]
            steps = [destination.strides[along] * destination.part_of(p[-1])[2] for p in places]
            operands = [self.epilogue.rows(here) for here in places]

            def finished(i: Expr, vector: int, mask: Expr) -> Expr:
                value = (sums + (first + i) * self.width + offsets[vector]).load()
                moved = self.epilogue.moved(operands[vector], along, i)
                return self.epilogue.apply(value, moved, 0, mask)

            for mask in self._masks(start + offsets[0]):
                ways = self.epilogue.ways if mask is None else 1
                with ExitStack() as branches:
                    if mask is None and self.sink.destination.order[-1:] == (along,):
                        with b.when(count >= lanes):
                            for vector, output in enumerate(outputs):
                                own = partial(finished, vector=vector, mask=None)
                                destination.store_transposed(output, count, own)
                        branches.enter_context(b.otherwise())
                    for i in b.unrolled(count, ceil_div(ways, together)):
                        for vector in b.in_groups(range(together), ways):
                            target = outputs[vector] + i * steps[vector]
                            destination.store(target, finished(i, vector, mask), mask)

    def _place(self, row: Sequence[Expr], column: Expr) -> list[Expr]:
        return [row[0], column, *row[1:]] if self.blocked else [*row, column]

    def _masks(self, column: Expr) -> Iterator[Expr]:
        b, columns = self.b, self.sink.columns
        if columns % b.lanes == 0:
            yield None
            return
        with b.when(column + b.lanes <= columns):
            yield None
        with b.otherwise():
            yield b.mask(0, columns - column)
