"""A 2-D convolution into the host's blocked layout that packs nothing.

Shallow layers do too little arithmetic to pay for packing their rows or for spare columns. Here a
register tile of pixels passes the whole depth, and is finished and stored at once.

Knobs: `rows` and `vectors` of the register tile; `span`, the most pixels that a task takes.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Value
from collage.kernels.blocks import padded
from collage.kernels.broadcast import Epilogue
from collage.kernels.builder import (
    Builder,
    Expr,
    Pointer,
    any_of,
    choose,
    divide_up,
    dot,
    equal,
    least,
)
from collage.kernels.family import Knobs, need, round_up
from collage.kernels.tasks import tasks_for
from collage.kernels.tile import LINE, Tile, spread
from collage.kernels.translate import Translation
from collage.plan.machine import Isa

_WEIGHTS, _EPILOGUE = 1, 2
_SPAN_FLOATS = 40_000  # of input, which should stay in the second-level cache


@dataclass(frozen=True)
class Pixels:
    """Neighbours in one image, and where their numbers lie."""

    image: Expr
    first: Expr
    count: Expr
    start: Pointer
    pixel_stride: int
    turn_stride: Expr
    step_stride: int = 1
    is_far: bool = False  # They may not be in the cache yet.


class BoundSource(Protocol):
    grid: list[Expr]  # the result's images, height and width

    def scratch_floats(self, span: int) -> int: ...

    def pixels(
        self, block: Expr, first: Expr, end: Expr, span: int
    ) -> AbstractContextManager[Pixels]:
        """A loop over a block of the grid's cells."""


class Source(Protocol):
    """How the first input is read. Its own operands follow the epilogue's."""

    @property
    def operand_count(self) -> int: ...

    def bind(self, b: Builder, depth: int, position: int) -> BoundSource: ...


@dataclass(frozen=True)
class DirectProduct:
    depth: int
    columns: int
    lanes: int
    tile: Tile
    span: int
    source: Source
    epilogue: Epilogue

    @property
    def panels(self) -> int:
        return -(-self.columns // (self.tile.vectors * self.lanes))

    @property
    def widths(self) -> tuple[int, int]:
        """The vectors of a panel, and how many of the first panels have one more."""
        return divmod(self.columns // self.lanes, self.panels)

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """From [depth][column] to [panel][depth][width]."""
        weights = padded(padded(weights, 0, self.depth), 1, self.columns)
        vectors, wider = self.widths
        starts = ((p * vectors + min(p, wider)) * self.lanes for p in range(self.panels + 1))
        return np.concatenate([weights[:, start:end].ravel() for start, end in pairwise(starts)])

    def emit(self, b: Builder) -> None:
        _Emitter(self, b).emit()


def direct_knobs(depth: int, columns: int, pixels: int, isa: Isa) -> Knobs:
    """For runs of this many pixels."""
    all_vectors = columns // isa.lanes

    def cycles(tile: tuple[int, int]) -> float:
        rows, panels = tile[0], -(-all_vectors // tile[1])
        loads = (rows + 2) * panels + all_vectors
        return -(-pixels // rows) * (rows * all_vectors + loads / 4)

    tiles = [(rows, vectors) for vectors in range(1, 5) for rows in range(4, 15)]
    rows, vectors = min((t for t in tiles if (t[0] + 1) * t[1] < isa.registers), key=cycles)
    span = min(max(_SPAN_FLOATS // depth, 48), 256)
    return {"rows": rows, "vectors": vectors, "span": round_up(span, rows)}


def need_whole_images(translation: Translation, result: Value) -> None:
    """A tile runs on from one row of pixels into the next, so its operands must do the same."""
    for shapes in translation.shapes:
        for own, whole in zip(cycle(shapes), result.observed):
            need(prod(own[-2:]) in (1, prod(whole[-2:])), "an operand spans only some pixels")


class _Emitter:
    def __init__(self, kernel: DirectProduct, b: Builder) -> None:
        self.kernel, self.b = kernel, b
        position = _EPILOGUE + len(kernel.epilogue.operands)
        self.source = kernel.source.bind(b, kernel.depth, position)
        self.output = b.tensor(position + kernel.source.operand_count)
        batch, *sizes = self.source.grid
        self.shape, self.plane = [batch, kernel.columns, *sizes], b.let(prod(sizes))
        self.epilogue = kernel.epilogue.bind(b, _EPILOGUE, self.shape)
        self.steps = []  # of each operand, from one pixel to the next
        for position, access in enumerate(kernel.epilogue.operands, _EPILOGUE):
            own = b.let(prod(access.sizes(b, position, 4)[2:]))
            b.require(any_of(equal(own, 1), equal(own, self.plane)))
            self.steps.append(b.let(choose(equal(own, 1), 0, b.lanes if access.varies else 1)))
        self.sums = b.scratch + self.source.scratch_floats(kernel.span)
        self.pitch = spread(kernel.tile.vectors * b.lanes)

    def emit(self) -> None:
        b, kernel, rows = self.b, self.kernel, self.kernel.tile.rows
        cells = b.let(self.shape[0] * self.plane)
        tasks = tasks_for(b, cells, rows, kernel.span, kernel.panels)
        b.launch(self.shape, tasks.count, self.sums.offset + rows * self.pitch)

        block, units, panels = tasks.own()
        first, end = (b.let(least(cells, unit * rows)) for unit in units)
        narrow, wider = kernel.widths
        with self.source.pixels(block, first, end, kernel.span) as pixels, b.loop(*panels) as panel:
            column = b.let((panel * narrow + least(panel, wider)) * b.lanes)
            for vectors in (narrow, narrow + 1) if wider else (narrow,):
                with b.when(panel < wider if vectors > narrow else panel >= wider):
                    with b.when(pixels.count >= rows):
                        self._panel(replace(kernel.tile, vectors=vectors), column, pixels)
                    with b.otherwise():
                        self._panel(replace(kernel.tile, rows=1, vectors=vectors), column, pixels)

    def _panel(self, tile: Tile, column: Expr, pixels: Pixels) -> None:
        """The last tile goes back over the one before it."""
        b, kernel, lanes = self.b, self.kernel, self.b.lanes
        lines = range(0, tile.rows * lanes, LINE)

        def fetch_next(turn: Expr) -> None:
            for line in lines if pixels.is_far else ():
                (left + turn * pixels.turn_stride + tile.rows * lanes + line).prefetch()

        with b.apart(), b.loop(divide_up(pixels.count, tile.rows)) as group:
            start = b.let(least(group * tile.rows, pixels.count - tile.rows))
            left, pixel = pixels.start.at(start * pixels.pixel_stride), b.let(pixels.first + start)
            channel = pixels.image * kernel.columns + column
            target = self.output.at(channel * self.plane + pixel * lanes)
            for vector in range(tile.vectors):
                for line in lines:
                    (target + vector * lanes * self.plane + line).prefetch(to_write=True)
            strides = pixels.pixel_stride, pixels.turn_stride, pixels.step_stride
            tile.multiply(
                b,
                lambda *place: left + dot(place, strides),
                b.tensor(_WEIGHTS).at(column * kernel.depth),
                kernel.depth // tile.steps,
                lambda row: self.sums + row * self.pitch,
                prefetch=fetch_next,
            )
            with b.loop(tile.vectors) as vector:
                starts = self.epilogue.rows([pixels.image, column + vector * lanes, 0, 0])
                for row in range(tile.rows):
                    pairs = zip(starts, self.steps, strict=True)
                    operands = [own + (pixel + row) * step for own, step in pairs]
                    value = (self.sums + row * self.pitch + vector * lanes).load()
                    place = target + (vector * self.plane + row) * lanes
                    place.store(self.epilogue.apply(value, operands, 0))
