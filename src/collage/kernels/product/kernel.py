"""Products with constant weights: MatMul, Gemm and pointwise Conv, with their epilogues.

The weights are packed in panels a register tile wide. A block of rows is packed once, and then
meets one panel after another. A pointwise convolution works in the host's blocked layout, where a
row is a pixel; a depthwise convolution in front of it is computed as the rows are packed.

Knobs: `rows` and `vectors` of the register tile; `block`, the most rows packed at once; `pairs`,
how many steps of a turn take two depths (see `tile.py`). Paired steps add inputs to weights, so
rows and columns are first scaled to unit length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.broadcast import Epilogue, blocked_strides, strides_of
from collage.kernels.builder import (
    Builder,
    Expr,
    Pointer,
    all_of,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    index,
    least,
    most,
)
from collage.kernels.conv.axis import Window
from collage.kernels.tile import LINE, Tile
from collage.kernels.vector import (
    first_lane,
    fma,
    larger,
    peak,
    select,
    shuffle,
    splat,
    total,
    unary,
)

_INPUT, _WEIGHTS, _EPILOGUE = range(3)
_PANEL_FLOATS = 4096  # stay in the first-level cache while the rows pass
# Paired steps err by about 1e-7 of the product of a row's and a column's length. A result that
# is far smaller than that product would show it, and is declined.
_LEAST_RESULT = 2.0**-9


@dataclass(frozen=True)
class Depthwise:
    """Its weights follow the product's epilogue operands, and its own operands follow them."""

    windows: tuple[Window, ...]
    epilogue: Epilogue


@dataclass(frozen=True)
class Product:
    rank: int
    depth: int
    columns: int
    tile: Tile
    block: int
    epilogue: Epilogue
    strides: tuple[int, ...] = ()  # of a pointwise convolution
    depthwise: Depthwise | None = None

    @property
    def width(self) -> int:
        return self.tile.vectors * self.tile.steps

    @property
    def turns(self) -> int:
        return -(-self.depth // self.tile.steps)

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """From [depth][column] to panels, then each column's scale and paired terms."""
        depth = self.turns * self.tile.steps
        packed = np.zeros((depth + 2, self.panels * self.width), np.float32)
        packed[: self.depth, : self.columns] = weights
        if self.tile.paired:
            scales = np.sqrt(np.einsum("ij,ij->j", packed, packed, dtype=np.float64))
            packed /= np.where(scales > 0, scales, 1).astype(np.float32)
            firsts, seconds = (
                [packed[step + i : depth : self.tile.steps] for step in self.tile.paired]
                for i in (0, 1)
            )
            packed[-1] = sum(
                np.einsum("ij,ij->j", first, second, dtype=np.float64)
                for first, second in zip(firsts, seconds, strict=True)
            )
            packed[-2] = scales
        return packed.reshape(depth + 2, self.panels, self.width).swapaxes(0, 1).ravel()

    def emit(self, b: Builder) -> None:
        _Emitter(self, b).emit()


class _Emitter:
    def __init__(self, kernel: Product, b: Builder) -> None:
        self.kernel, self.b, self.tile = kernel, b, kernel.tile
        self.blocked = kernel.epilogue.blocked
        self.sizes = b.shape(_INPUT, kernel.rank)
        self.inputs = _EPILOGUE + len(kernel.epilogue.operands)
        b.require(equal(self.sizes[1 if self.blocked else -1], kernel.depth))
        if self.blocked:
            batch, _, *pixels = self.sizes
            if kernel.depthwise:
                windows = kernel.depthwise.windows
                pixels = [b.let(w.output_size(n)) for w, n in zip(windows, pixels, strict=True)]
                b.require(*(size > 0 for size in (*pixels, *self.sizes[2:])))
                self.depthwise_weights = self.inputs
                shape = [batch, kernel.depth, *pixels]
                self.activation = kernel.depthwise.epilogue.bind(b, self.inputs + 1, shape)
                self.inputs += 1 + len(kernel.depthwise.epilogue.operands)
            pixels = [b.let(divide_up(n, s)) for n, s in zip(pixels, kernel.strides, strict=True)]
            self.grid, self.shape = [batch, *pixels], [batch, kernel.columns, *pixels]
        else:
            self.grid, self.shape = self.sizes[:-1], [*self.sizes[:-1], kernel.columns]
        self.epilogue = kernel.epilogue.bind(b, _EPILOGUE, self.shape)
        # Scratch: rows [group][turn][row][step], their sums, and two numbers for each row.
        self.group_floats = kernel.turns * self.tile.rows * b.lanes
        self.packed = b.scratch
        self.sums = self.packed + kernel.block // self.tile.rows * self.group_floats
        self.scales = self.sums + kernel.block * kernel.width
        self.row_terms = self.scales + kernel.block

    def emit(self) -> None:
        b, kernel, height = self.b, self.kernel, self.tile.rows
        rows = b.let(prod(self.grid, start=index(1)))
        groups = b.let(divide_up(rows, height))
        blocks = b.let(divide_up(rows, kernel.block))
        even = least(groups, divide_up(blocks, b.threads) * b.threads)
        blocks = b.let(choose(blocks > 1, even, blocks))
        is_plenty = blocks >= 8 * b.threads
        splits = b.let(choose(is_plenty, 1, min(kernel.panels, 12 * b.threads)))
        b.launch(self.shape, blocks * splits, self.row_terms.offset + kernel.block)

        block, split = b.split(b.task, [blocks, splits])
        self.first = b.let(divide(groups * block, blocks) * height)
        self.groups = b.let(divide(groups * (block + 1), blocks) - divide(self.first, height))
        self.rows = b.let(least(self.groups * height, rows - self.first))
        with b.unless_scratch_holds(block):
            self._pack()
        self.largest, self.bound = (b.variable(splat(b, 0.0)) for _ in range(2))
        with b.loop(*(b.let(divide(kernel.panels * (split + i), splits)) for i in (0, 1))) as panel:
            floats = (kernel.turns * b.lanes + 2) * kernel.width
            weights = (b.tensor(_WEIGHTS) + panel * floats).held()
            self._multiply(weights)
            self._finish(panel, weights + (floats - 2 * kernel.width))
        if self.tile.paired:
            largest, bound = (first_lane(b, peak(b, v.get())) for v in (self.largest, self.bound))
            b.require(largest >= bound * _LEAST_RESULT)

    def _for_runs(self, body: Callable[[Sequence[Expr], Expr, Expr], None]) -> None:
        """Calls `body(coordinates, row, count)` for the block's rows, a line of the grid at a time."""
        b, length = self.b, self.grid[-1]
        end = b.let(self.first + self.rows)
        with b.loop(b.let(divide(self.first, length)), divide_up(end, length)) as line:
            start = b.let(most(self.first, line * length))
            place = [*b.split(line, self.grid[:-1]), b.let(start - line * length)]
            body(place, b.let(start - self.first), b.let(least(end, (line + 1) * length) - start))

    def _packed_row(self, row: Expr) -> Pointer:
        group, within = self.b.split(row, [0, self.tile.rows])
        return (self.packed + group * self.group_floats + within * self.b.lanes).held()

    def _pack(self) -> None:
        b, turn_floats = self.b, self.tile.rows * self.b.lanes
        pack = self._pack_pixels if self.blocked else self._pack_rows
        self._for_runs(self._pack_depthwise if self.kernel.depthwise else pack)
        with b.loop(self.rows, self.groups * self.tile.rows) as row:
            target = self._packed_row(row)
            with b.loop(self.kernel.turns) as turn:
                (target + turn * turn_floats).store(splat(b, 0.0))
        if self.tile.paired:
            with b.loop(self.groups) as group:
                self._normalize(group)

    def _pack_rows(self, place: Sequence[Expr], first: Expr, count: Expr) -> None:
        b, depth = self.b, self.kernel.depth
        with b.loop(first, first + count) as row:
            source = (b.tensor(_INPUT) + (self.first + row) * depth).held()
            target = self._packed_row(row)
            for column, mask in b.vectors(depth):
                (target + column * self.tile.rows).store((source + column).load(mask))

    def _pack_pixels(self, place: Sequence[Expr], first: Expr, count: Expr) -> None:
        b, kernel = self.b, self.kernel
        strides = blocked_strides(b, strides_of(b, self.sizes))
        pixel = [i * stride for i, stride in zip(place[1:], kernel.strides, strict=True)]
        with b.loop(kernel.turns) as turn:
            source = (b.tensor(_INPUT) + dot([place[0], turn * b.lanes, *pixel], strides)).held()
            with b.loop(count) as i:
                here = source + i * (kernel.strides[-1] * b.lanes)
                (here + strides[1] * (2 * b.lanes)).prefetch()
                (self._packed_row(first + i) + turn * (self.tile.rows * b.lanes)).store(here.load())

    def _pack_depthwise(self, place: Sequence[Expr], first: Expr, count: Expr) -> None:
        b, lanes, depthwise = self.b, self.b.lanes, self.kernel.depthwise
        assert depthwise is not None
        (tall, wide), (height, width) = depthwise.windows, self.sizes[2:]
        strides = blocked_strides(b, strides_of(b, self.sizes))
        ys = [
            b.let(place[1] * tall.stride + i * tall.dilation - tall.pads[0])
            for i in range(tall.taps)
        ]
        rows_inside = b.let(all_of(ys[0] >= 0, ys[-1] < height))
        with b.loop(self.kernel.turns) as turn:
            plane = b.tensor(_INPUT) + dot([place[0], turn * lanes], strides[:2])
            lines = [(plane + least(most(y, 0), height - 1) * strides[2]).held() for y in ys]
            filters = b.tensor(self.depthwise_weights) + turn * (tall.taps * wide.taps * lanes)
            weights = [(filters + tap * lanes).load() for tap in range(tall.taps * wide.taps)]
            operands = self.activation.rows([place[0], turn * lanes, 0, 0])
            with b.loop(count) as i:
                left = b.let((place[2] + i) * wide.stride - wide.pads[0])
                xs = [left + j * wide.dilation for j in range(wide.taps)]
                result = b.variable(splat(b, 0.0))

                def convolve(read: Callable[[Pointer, Expr, Expr], Expr]) -> None:
                    sums = []
                    for number, (line, y) in enumerate(zip(lines, ys, strict=True)):
                        row_weights = weights[number * wide.taps : (number + 1) * wide.taps]
                        value = b.let(read(line, y, xs[0]) * row_weights[0])
                        for x, weight in zip(xs[1:], row_weights[1:], strict=True):
                            value = fma(b, read(line, y, x), weight, value)
                        sums.append(value)
                    result.set(sum(sums[1:], sums[0]))

                def read_padded(line: Pointer, y: Expr, x: Expr) -> Expr:
                    value = b.variable(splat(b, 0.0))
                    with b.when(all_of(y >= 0, y < height, x >= 0, x < width)):
                        value.set((line + x * lanes).load())
                    return value.get()

                with b.when(all_of(rows_inside, xs[0] >= 0, xs[-1] < width)):
                    convolve(lambda line, y, x: (line + x * lanes).load())
                with b.otherwise():
                    convolve(read_padded)
                (lines[-1] + strides[1] * lanes + left * lanes).prefetch()
                target = self._packed_row(first + i) + turn * (self.tile.rows * lanes)
                target.store(self.activation.apply(result.get(), operands, 0))

    def _normalize(self, group: Expr) -> None:
        """Scale a group's rows to unit length, and note their scales and paired terms."""
        b, height = self.b, self.tile.rows
        start = (self.packed + group * self.group_floats).held()
        squares = [b.variable(splat(b, 0.0)) for _ in range(height)]
        with b.loop(self.kernel.turns) as turn:
            for row, square in enumerate(squares):
                value = (start + (turn * height + row) * b.lanes).load()
                square.set(fma(b, value, value, square.get()))
        scales = [unary(b, "sqrt", total(b, square.get())) for square in squares]
        # Too short to square is as good as zero beside any other row; `_finish` sees to the rest.
        factors = [select(b, s > splat(b, 1e-15), splat(b, 1.0) / s, 1e15) for s in scales]
        b.require(*(first_lane(b, scale) < 1e18 for scale in scales))
        terms = [b.variable(splat(b, 0.0)) for _ in range(height)]
        with b.loop(self.kernel.turns) as turn:
            for row, term in enumerate(terms):
                place = start + (turn * height + row) * b.lanes
                value = b.let(place.load() * factors[row])
                place.store(value)
                swapped = shuffle(b, [value], [lane ^ 1 for lane in range(b.lanes)])
                term.set(fma(b, value, swapped, term.get()))
        for row, term in enumerate(terms):
            firsts = [shuffle(b, [term.get()], [step]) for step in self.tile.paired]
            self.row_terms[group * height + row] = sum(firsts[1:], firsts[0])
            self.scales[group * height + row] = 1.0 / first_lane(b, factors[row])

    def _multiply(self, weights: Pointer) -> None:
        b, kernel, tile = self.b, self.kernel, self.tile
        parts = -(-kernel.turns * b.lanes * kernel.width // _PANEL_FLOATS)
        turn_floats = b.lanes * kernel.width
        with b.loop(parts) as part:
            first = b.let(divide(kernel.turns * part, parts))
            turns = b.let(divide(kernel.turns * (part + 1), parts) - first)
            panel = (weights + first * turn_floats).held()
            # The groups fetch the next part of the weights in equal shares.
            share = b.let(least(LINE, divide_up(turn_floats, self.groups)))
            with b.loop(self.groups) as group:
                left = (
                    self.packed + group * self.group_floats + first * (tile.rows * b.lanes)
                ).held()
                ahead = (panel + turns * (turn_floats + group * share)).held()
                tile.multiply(
                    b,
                    lambda row, turn: left + (turn * tile.rows + row) * b.lanes,
                    panel,
                    turns,
                    lambda row: self.sums + (group * tile.rows + row) * kernel.width,
                    is_first=equal(part, 0) if parts > 1 else None,
                    prefetch=lambda turn: (ahead + turn * share).prefetch(),
                )

    def _finish(self, panel: Expr, column_terms: Pointer) -> None:
        b, kernel, lanes = self.b, self.kernel, self.b.lanes
        strides = strides_of(b, self.shape)
        strides = blocked_strides(b, strides) if self.blocked else strides
        along = -1 if self.blocked else -2  # the axis that a run of rows follows
        start = b.let(panel * kernel.width)

        def finish_run(place: Sequence[Expr], first: Expr, count: Expr) -> None:
            whole = kernel.columns % lanes == 0
            with b.loop(
                least(self.tile.vectors, divide_up(kernel.columns - start, lanes))
            ) as vector:
                column = b.let(start + vector * lanes)
                here = [place[0], column, *place[1:]] if self.blocked else [*place, column]
                output = (b.tensor(self.inputs) + dot(here, strides)).held()
                operands = self.epilogue.rows(here)
                scale, term = (
                    (column_terms + i * kernel.width + vector * lanes).load() for i in (0, 1)
                )

                def finish_rows(mask: Expr) -> None:
                    with b.loop(count) as i:
                        row = first + i
                        value = (self.sums + row * kernel.width + vector * lanes).load()
                        if self.tile.paired:
                            size = b.let(scale * splat(b, self.scales[row]))
                            value = b.let((value - term - splat(b, self.row_terms[row])) * size)
                            self.largest.set(larger(b, self.largest.get(), unary(b, "fabs", value)))
                            self.bound.set(larger(b, self.bound.get(), size))
                        moved = [
                            operand + i * s[along]
                            for operand, s in zip(operands, self.epilogue.strides, strict=True)
                        ]
                        value = self.epilogue.apply(value, moved, 0, mask)
                        (output + i * strides[along]).store(value, mask)

                if whole:
                    finish_rows(None)
                    return
                with b.when(column + lanes <= kernel.columns):
                    finish_rows(None)
                with b.otherwise():
                    finish_rows(b.mask(0, kernel.columns - column))

        self._for_runs(finish_run)
