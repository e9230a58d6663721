"""A 2-D convolution into the host's blocked layout that packs no rows.

Shallow layers do too little arithmetic to pay for packing their rows or for spare columns. Here a
tile of pixels passes the whole depth, and is finished and stored at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Place, Rows, Sums
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.indices import Expr, any_of, choose, equal
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.prologue import Prologue
from collage.kernels.sizes import LINE, padded_stride


@dataclass(frozen=True)
class Pixels(Rows):
    """Neighbours in one image."""

    image: Expr = 0
    first: Expr = 0


class PixelSource(Protocol):
    grid: list[Expr]  # the result's images, height and width


@dataclass(frozen=True)
class PixelRows:
    """A bare input is read where it lies. What a prologue computes goes through scratch memory."""

    prologue: Prologue
    block: int  # the most pixels that a task takes

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundPixelRows":
        return _BoundPixelRows(self, b, gemm)


class _BoundPixelRows:
    def __init__(self, source: PixelRows, b: Builder, gemm: Gemm) -> None:
        self.b, self.block, self.tile, self.depth = b, source.block, gemm.tile, gemm.weights.depth
        self.prologue = source.prologue.bind(b, self.depth)
        self.grid = self.prologue.grid
        self.is_staged = source.prologue != Prologue()
        self.stride = padded_stride(source.block * b.lanes)
        self.stage = b.allocate("float32", self.is_staged * self.depth // b.lanes * self.stride)

    def tasks(self, chunks: int) -> Tasks:
        return tasks_for(self.b, self.b.let(prod(self.grid)), self.tile.rows, self.block, chunks)

    def pack(self, share: Share) -> None:
        b, lanes = self.b, self.b.lanes
        if not self.is_staged:
            return
        with (
            b.loop(self.depth // lanes) as block,
            b.runs(share.first, share.end, self.grid) as (place, before, count),
        ):
            row = self.stage.at(block * self.stride + before * lanes)
            self.prologue.run(block, place, count, lambda i, x: (row + i * lanes).store(x))

    def rows(self, share: Share) -> Iterator[Pixels]:
        b, lanes, (batch, height, width) = self.b, self.b.lanes, self.grid
        plane = b.let(height * width)
        with b.runs(share.first, share.end, [batch, plane]) as ((image, pixel), before, count):
            start: Pointer = (
                self.stage.at(before * lanes)
                if self.is_staged
                else b.tensor("input").at(image * self.depth * plane + pixel * lanes)
            )
            yield Pixels(
                *(lambda _: start, count, self.block, self.depth, lanes),
                run=lanes,
                run_stride=self.stride if self.is_staged else b.let(plane * lanes),
                edge="overlapping",
                is_far=not self.is_staged,
                image=image,
                first=pixel,
            )


@dataclass(frozen=True)
class DirectOutput:
    columns: int
    epilogue: Epilogue

    def bind(self, b: Builder, gemm: Gemm, source: PixelSource) -> "_BoundDirectOutput":
        return _BoundDirectOutput(self, b, gemm, source.grid)


class _BoundDirectOutput:
    def __init__(self, sink: DirectOutput, b: Builder, gemm: Gemm, grid: list[Expr]) -> None:
        self.b, self.gemm, self.columns = b, gemm, sink.columns
        batch, *sizes = grid
        self.shape, self.plane = [batch, sink.columns, *sizes], b.let(prod(sizes))
        self.epilogue = sink.epilogue.bind(b, self.shape)
        self.steps = []  # of each operand, from one pixel to the next
        for access in sink.epilogue.operands:
            own = b.let(prod(access.sizes(b, 4)[2:]))
            b.require(any_of(equal(own, 1), equal(own, self.plane)))
            self.steps.append(b.let(choose(equal(own, 1), 0, b.lanes if access.varies else 1)))
        self.stride = padded_stride(gemm.tile.vectors * b.lanes)
        self.results = b.allocate("float32", gemm.tile.rows * self.stride)

    def sums(self, share: Share, rows: Pixels, chunk: Expr) -> Sums:
        b, lanes = self.b, self.b.lanes
        column = b.let(self.gemm.first_vector(chunk) * lanes)
        output = b.tensor("output").at((rows.image * self.columns + column) * self.plane)

        def prefetch(place: Place) -> None:
            target = output.at((rows.first + place.row) * lanes)
            for vector in range(place.tile.vectors):
                for line in range(0, place.tile.rows * lanes, LINE):
                    (target + vector * lanes * self.plane + line).prefetch(to_write=True)

        def finish(place: Place) -> None:
            pixel = b.let(rows.first + place.row)
            with b.loop(place.tile.vectors) as vector:
                starts = self.epilogue.rows([rows.image, column + vector * lanes, 0, 0])
                target = output.at((vector * self.plane + pixel) * lanes)
                for row in b.in_groups(range(place.tile.rows), self.epilogue.ways):
                    pairs = zip(starts, self.steps, strict=True)
                    operands = [own + (pixel + row) * step for own, step in pairs]
                    value = (self.results + row * self.stride + vector * lanes).load()
                    (target + row * lanes).store(self.epilogue.apply(value, operands, 0))

        return Sums(lambda plane: self.results, self.stride, prefetch, finish)

    def finish(self, share: Share, rows: Pixels, chunk: Expr) -> None:
        """Each tile has been stored already."""

    def check(self) -> None:
        pass
