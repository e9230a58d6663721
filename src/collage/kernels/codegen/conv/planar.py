"""A convolution on plain tensors that is depthwise or has a lone filter. Vectors follow the pixels.

For a stretch of an output row, each input row that it needs is copied into a stage, padded and
with a stride's phases separate. All the taps along the last axis then read whole vectors.
"""

from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    divide,
    divide_up,
    dot,
    equal,
    least,
    most,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import fma, splat
from collage.kernels.codegen.window import Window, output_sizes
from collage.kernels.sizes import round_up

_STRETCH = 1024  # outputs, which stay in the first-level cache with their stage
_TASK_OUTPUTS = 4096


@dataclass(frozen=True)
class PlanarConv:
    windows: tuple[Window, ...]
    groups: int
    channels: int  # of a group
    filters: int  # of all groups
    epilogue: Epilogue

    def emit(self, b: Builder) -> None:
        *outer, last = self.windows
        batch, channels, *sizes = b.shape("input", 2 + len(self.windows))
        pixels = output_sizes(b, self.windows, sizes)
        b.require(equal(channels, self.groups * self.channels))
        shape = [batch, self.filters, *pixels]
        epilogue = self.epilogue.bind(b, shape)
        grid = [*shape[:-1], b.let(divide_up(pixels[-1], _STRETCH))]
        stretches = b.let(prod(grid))
        at_once = b.let(divide(_TASK_OUTPUTS, least(pixels[-1], _STRETCH)))
        halo = (last.taps - 1) * last.dilation // last.stride
        pitch = round_up(_STRETCH + halo + b.lanes, b.lanes)
        sums, stage = b.allocate("float32", _STRETCH), b.allocate("float32", last.stride * pitch)
        b.sums_products = True
        b.launch(divide_up(stretches, at_once), output=shape)

        output = b.tensor("output")
        input_strides, strides = strides_of(b, [batch, channels, *sizes]), strides_of(b, shape)
        with b.loop(b.task * at_once, least(stretches, (b.task + 1) * at_once)) as stretch:
            *place, number = b.split(stretch, grid)
            start = b.let(number * _STRETCH)
            count = b.let(least(_STRETCH, pixels[-1] - start))
            vectors = b.let(divide_up(count, b.lanes))
            with b.loop(vectors) as vector:
                (sums + vector * b.lanes).store(splat(b, 0.0))
            with b.loop(lines := self.channels * prod(window.taps for window in outer)) as line:
                channel, *taps = b.split(line, [self.channels, *(window.taps for window in outer)])
                rows = [
                    b.let(i * w.stride + tap * w.dilation - w.before(size))
                    for w, i, tap, size in zip(outer, place[2:], taps, sizes, strict=False)
                ]
                inside = (all_of(i >= 0, i < size) for i, size in zip(rows, sizes, strict=False))
                with b.when(all_of(*inside)):
                    channel += divide(place[1], self.filters // self.groups) * self.channels
                    row = b.tensor("input").at(dot([place[0], channel, *rows], input_strides[:-1]))
                    with b.loop(last.stride) as phase:
                        first = b.let(start * last.stride + phase - last.before(sizes[-1]))
                        wanted = vectors * b.lanes + halo
                        self._stage(b, row, sizes[-1], first, wanted, stage.at(phase * pitch))
                    weights = b.tensor("filters").at((place[1] * lines + line) * last.taps)
                    ahead = row + input_strides[1] + start * last.stride
                    self._add_taps(b, weights, stage, pitch, vectors, sums, ahead)
            target, operands = output.at(dot([*place, start], strides)), epilogue.rows([*place, 0])
            for column, mask in b.vectors(count, epilogue.ways):
                value = epilogue.apply((sums + column).load(), operands, start + column, mask)
                (target + column).store(value, mask)

    def _stage(
        self, b: Builder, row: Pointer, width: Expr, first: Expr, count: Expr, into: Pointer
    ) -> None:
        stride = self.windows[-1].stride
        with b.loop(divide_up(count, b.lanes)) as vector:
            column, target = b.let(first + vector * b.lanes), into + vector * b.lanes
            if stride == 1:
                target.store((row + column).load(b.mask(0 - column, width - column)))
            else:
                target.store(splat(b, 0.0))
        if stride > 1:
            low, high = (divide_up(most(0, edge - first), stride) for edge in (0, width))
            with b.loop(low, least(high, count)) as column:
                into[column] = row[first + column * stride]

    def _add_taps(
        self,
        b: Builder,
        weights: Pointer,
        stage: Pointer,
        pitch: int,
        vectors: Expr,
        sums: Pointer,
        ahead: Pointer,
    ) -> None:
        """Meanwhile it fetches the same stretch of the group's next channel."""
        last = self.windows[-1]
        places = [divmod(tap * last.dilation, last.stride) for tap in range(last.taps)]
        with b.loop(vectors) as vector:
            column = b.let(vector * b.lanes)
            if self.channels > 1:
                (ahead + column * last.stride).prefetch()
            totals = [(sums + column).load(), splat(b, 0.0)]  # Two keep the chains short.
            for tap, (offset, phase) in enumerate(places):
                values = (stage + phase * pitch + offset + column).load()
                totals[tap % 2] = fma(b, values, weights[tap], totals[tap % 2])
            (sums + column).store(totals[0] + totals[1])
