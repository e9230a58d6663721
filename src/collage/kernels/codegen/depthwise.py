"""A 2-D depthwise convolution or pool in the host's blocked layout, a run of pixels at a time.

A strip of a row's pixels is summed side by side. Strips never leave the run, as the last goes back
over the one before. So only their outermost columns can be padding, and those are read through a
pointer that may point at a blank.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from collage.kernels.codegen.builder import Builder, Variable
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import (
    Expr,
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
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import converted, fma, larger, splat
from collage.kernels.codegen.window import Window, output_sizes
from collage.kernels.sizes import LINE, ceil_div

_TASK_PIXELS = 1024
_LOWEST = float(np.finfo(np.float32).min)  # which the host's maxima start from


def strip_for(width: int) -> int:
    """Eight sums keep the multipliers busy, unless another number fits the rows better."""
    strips = (strip for strip in (8, 7, 6, 9) if strip <= width)
    return min(strips, key=lambda strip: ceil_div(width, strip) * max(strip, 7), default=width)


@dataclass(frozen=True)
class Depthwise:
    """It reads `input`. A convolution also reads `filters`, as [block of channels][tap][lane]."""

    windows: tuple[Window, ...]
    epilogue: Epilogue
    strip: int
    pool: str = ""  # `max`, `average`, or `average_inside`, which does not count the padding

    def bind(self, b: Builder, shape: Sequence[Expr]) -> "BoundDepthwise":
        return BoundDepthwise(self, b, shape)


class BoundDepthwise:
    def __init__(self, part: Depthwise, b: Builder, shape: Sequence[Expr]) -> None:
        b.sums_products |= not part.pool
        self.b, self.shape, self.windows, self.pool = b, shape, part.windows, part.pool
        self.pixels = output_sizes(b, part.windows, shape[2:])  # the output's height and width
        self.strip, self.epilogue = part.strip, part.epilogue.bind(b, [*shape[:2], *self.pixels])
        self.strides = blocked_strides(b, strides_of(b, shape))
        self.blank = b.allocate("float32", b.lanes)
        self.neutral = _LOWEST if part.pool == "max" else 0.0

    def run(
        self,
        block: Expr,
        place: Sequence[Expr],
        count: Expr,
        store: Callable[[Expr, Expr], None],
        *,
        fetches_next_block: bool = False,
        line_at: Callable[[Expr], Pointer] | None = None,
    ) -> None:
        """Calls `store(i, vector)` for `count` pixels from the (image, row, column) at `place`.

        `line_at` gives each of the block's input rows, if those are not in the tensor `input`.
        Otherwise it fetches what comes next: the next block of channels, or the next row.
        """
        b, lanes, (tall, wide) = self.b, self.b.lanes, self.windows
        plane = b.tensor("input").at(dot([place[0], block * lanes], self.strides[:2]))
        top = b.let(place[1] * tall.stride - tall.before(self.shape[2]))
        before = b.let(wide.before(self.shape[3]))
        operands = self.epilogue.rows([place[0], block * lanes, *place[1:]])
        self.blank.store(splat(b, self.neutral))

        def fetch(start: Pointer) -> None:
            for word in range(0, self.strip * wide.stride * lanes, LINE):
                (start + word).prefetch()

        def add_strips(strip: int) -> None:
            fetches = strip == self.strip and not line_at
            with b.loop(divide_up(count, strip)) as number:
                first = b.let(least(number * strip, count - strip))
                left = b.let((place[2] + first) * wide.stride - before)
                sums = [b.variable(splat(b, self.neutral)) for _ in range(strip)]
                with b.loop(tall.taps) as tap:
                    y = b.let(top + tap * tall.dilation)
                    with b.when(is_within(y, self.shape[2])):
                        line = (line_at(y) if line_at else plane + y * self.strides[2]).at(
                            left * lanes
                        )
                        if fetches and fetches_next_block:
                            fetch(line + self.strides[1] * lanes)
                        self._add_line(sums, line, left, b.let(block * tall.taps + tap))
                for row in range(tall.stride) if fetches and not fetches_next_block else ():
                    fetch(plane + (top + tall.extent + row) * self.strides[2] + left * lanes)
                for i in b.in_groups(range(strip), self.epilogue.ways):
                    value = self._finished(sums[i].get(), top, left + i * wide.stride)
                    moved = self.epilogue.moved(operands, -1, first + i)
                    store(first + i, self.epilogue.apply(value, moved, 0))

        with b.when(count >= self.strip):
            add_strips(self.strip)
        with b.otherwise():
            add_strips(1)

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
        """Each input pixel is loaded once for all the sums that it enters."""
        b, wide = self.b, self.windows[1]
        uses = defaultdict(list)
        for tap in range(wide.taps):
            place = (filter_row * wide.taps + tap) * b.lanes
            weight = 1.0 if self.pool else (b.tensor("filters") + place).load()
            for pixel, total in enumerate(sums):
                uses[pixel * wide.stride + tap * wide.dilation].append((weight, total))

        before, after = wide.most_pads
        for x in sorted(uses):
            source = line + x * b.lanes
            if not before <= x <= max(uses) - after:
                source = b.either(is_within(left + x, self.shape[3]), source, self.blank)
            value = source.load()
            for weight, total in uses[x]:
                own = total.get()
                total.set(
                    larger(b, own, value) if self.pool == "max" else fma(b, value, weight, own)
                )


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
