"""The mean of each channel of an image in the host's blocked layout. There are no knobs.

A task adds up one block of channels, a row at a time, which bounds the rounding error.
"""

from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder, divide, equal
from collage.kernels.codegen.vector import converted, splat
from collage.kernels.sizes import ceil_div


@dataclass(frozen=True)
class GlobalMean:
    channels: int
    keeps_axes: bool

    def emit(self, b: Builder) -> None:
        batch, channels, height, width = b.shape("input", 4)
        blocks = ceil_div(self.channels, b.lanes)
        b.require(equal(channels, blocks * b.lanes), height * width > 0)
        b.launch(batch * blocks, output=[batch, self.channels, *[1, 1] * self.keeps_axes])

        total, pairs = b.variable(splat(b, 0.0)), b.let(divide(width, 2))
        with b.loop(height) as y:
            row = b.tensor("input").at((b.task * height + y) * width * b.lanes)
            part = b.variable(splat(b, 0.0))
            with b.loop(pairs) as pair:  # Pairs halve the chain of dependent additions.
                left, right = ((row + (2 * pair + i) * b.lanes).load() for i in (0, 1))
                part.set(part.get() + (left + right))
            with b.loop(2 * pairs, width) as x:
                part.set(part.get() + (row + x * b.lanes).load())
            total.set(total.get() + part.get())
        mean = total.get() / splat(b, converted(height * width, "float32"))
        image, block = b.split(b.task, [0, blocks])
        target = b.tensor("output") + image * self.channels + block * b.lanes
        target.store(mean, b.mask(0, self.channels - block * b.lanes))
