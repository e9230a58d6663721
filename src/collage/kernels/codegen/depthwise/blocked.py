"""A 2-D depthwise convolution or pool in the host's blocked layout, a run of pixels at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from collage.kernels.codegen.builder import (
    Builder,
    Expr,
    Pointer,
    Variable,
    all_of,
    blocked_strides,
    divide_up,
    dot,
    equal,
    index,
    is_within,
    least,
    most,
    strides_of,
)
from collage.kernels.codegen.epilogue import BoundEpilogue, Epilogue
from collage.kernels.codegen.vector import converted, fma, larger, splat
from collage.kernels.codegen.window import Window, output_sizes

_TASK_PIXELS = 512
_LOWEST = float(np.finfo(np.float32).min)  # which the host's maxima start from
_STRIP = 8  # pixels of a row that are summed side by side


@dataclass(frozen=True)
class Depthwise:
    """It reads `input`. A convolution also reads `filters`, as [block of channels][tap][lane]."""

    windows: tuple[Window, ...]
    epilogue: Epilogue
    pool: str = ""  # `max`, `average`, or `average_inside`, which does not count the padding

    def bind(self, b: Builder, shape: Sequence[Expr]) -> "BoundDepthwise":
        b.sums_products |= not self.pool
        pixels = output_sizes(b, self.windows, shape[2:])
        epilogue = self.epilogue.bind(b, [*shape[:2], *pixels])
        return BoundDepthwise(self.windows, b, shape, pixels, epilogue, self.pool)


@dataclass(frozen=True)
class BoundDepthwise:
    windows: tuple[Window, ...]
    b: Builder
    shape: Sequence[Expr]
    pixels: list[Expr]  # the output's height and width
    epilogue: BoundEpilogue
    pool: str

    def run(
        self, block: Expr, place: Sequence[Expr], count: Expr, store: Callable[[Expr, Expr], None]
    ) -> None:
        """Calls `store(i, vector)` for `count` pixels from the (image, row, column) at `place`."""
        b, lanes, (tall, wide), height = self.b, self.b.lanes, self.windows, self.shape[2]
        strides = blocked_strides(b, strides_of(b, self.shape))
        plane = b.tensor("input").at(dot([place[0], block * lanes], strides[:2]))
        operands = self.epilogue.rows([place[0], block * lanes, *place[1:]])
        with b.loop(divide_up(count, _STRIP)) as strip:
            first = b.let(strip * _STRIP)
            left = b.let((place[2] + first) * wide.stride - wide.before(self.shape[3]))
            sums = [
                b.variable(splat(b, _LOWEST if self.pool == "max" else 0.0)) for _ in range(_STRIP)
            ]
            top = b.let(place[1] * tall.stride - tall.before(height))
            with b.loop(tall.taps) as tap:
                y = b.let(top + tap * tall.dilation)
                with b.when(is_within(y, height)):
                    line = plane.at(y * strides[2] + left * lanes)
                    self._add_line(sums, line, left, b.let(block * tall.taps + tap))
            for pixel, total in enumerate(sums):
                with b.when(first + pixel < count):
                    moved = self.epilogue.moved(operands, -1, first + pixel)
                    value = self._finished(total.get(), top, left + pixel * wide.stride)
                    store(first + pixel, self.epilogue.apply(value, moved, 0))

    def _finished(self, total: Expr, *corner: Expr) -> Expr:
        if not self.pool.startswith("average"):
            return total
        counts = (
            window.taps
            if self.pool == "average"
            else least(start + window.taps, size) - most(start, 0)
            for window, start, size in zip(self.windows, corner, self.shape[2:], strict=True)
        )
        return total / splat(self.b, converted(prod(counts, start=index(1)), "float32"))

    def _add_line(self, sums: list[Variable], line: Pointer, left: Expr, filter_row: Expr) -> None:
        """Each input pixel is loaded once for all the sums that it enters. Padding is skipped."""
        b, wide = self.b, self.windows[1]
        uses = defaultdict(list)
        for tap in range(wide.taps):
            place = (filter_row * wide.taps + tap) * b.lanes
            weight = 1.0 if self.pool else (b.tensor("filters") + place).load()
            for pixel, total in enumerate(sums):
                uses[pixel * wide.stride + tap * wide.dilation].append((weight, total))

        def add(x: int) -> None:
            value = (line + x * b.lanes).load()
            for weight, total in uses[x]:
                own = total.get()
                total.set(
                    larger(b, own, value) if self.pool == "max" else fma(b, value, weight, own)
                )

        with b.when(all_of(left >= 0, left + max(uses) < self.shape[3])):
            for x in sorted(uses):
                add(x)
        with b.otherwise():
            for x in sorted(uses):
                with b.when(is_within(left + x, self.shape[3])):
                    add(x)


@dataclass(frozen=True)
class BlockedDepthwise:
    """The kernel for one that no pointwise convolution follows."""

    channels: int
    part: Depthwise

    def emit(self, b: Builder) -> None:
        batch, channels, *_ = sizes = b.shape("input", 4)
        b.require(equal(channels, self.channels))
        bound = self.part.bind(b, sizes)
        height, width = bound.pixels
        grid = [batch, self.channels // b.lanes, height]
        rows, at_once = b.let(batch * grid[1] * height), b.let(divide_up(_TASK_PIXELS, width))
        b.launch(divide_up(rows, at_once), output=[batch, channels, height, width])
        with b.loop(b.task * at_once, least(rows, (b.task + 1) * at_once)) as row:
            image, block, y = b.split(row, grid)
            output = b.tensor("output").at(row * width * b.lanes)
            bound.run(block, [image, y, 0], width, lambda i, v: (output + i * b.lanes).store(v))
