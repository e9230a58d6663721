"""The mean of each channel of an image in the host's blocked layout. There are no knobs.

A task adds up one block of channels, a piece at a time, which bounds the rounding error.
"""

from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import equal
from collage.kernels.codegen.vector import converted, splat, summed
from collage.kernels.sizes import ceil_div

_PIECE = 256  # pixels


@dataclass(frozen=True)
class GlobalMean:
    channels: int
    keeps_axes: bool

    def emit(self, b: Builder) -> None:
        batch, channels, height, width = b.shape("input", 4)
        blocks = ceil_div(self.channels, b.lanes)
        b.require(equal(channels, blocks * b.lanes), height * width > 0)
        b.launch(batch * blocks, output=[batch, self.channels, *[1, 1] * self.keeps_axes])

        pixels, total = b.let(height * width), b.variable(splat(b, 0.0))
        with b.pieces(pixels, _PIECE) as (first, count):
            start = b.tensor("input").at((b.task * pixels + first) * b.lanes)
            total.set(summed(b, count, lambda i: (start + i * b.lanes).load()) + total.get())
        mean = total.get() / splat(b, converted(pixels, "float32"))
        image, block = b.split(b.task, [0, blocks])
        target = b.tensor("output") + image * self.channels + block * b.lanes
        target.store(mean, b.mask(0, self.channels - block * b.lanes))
