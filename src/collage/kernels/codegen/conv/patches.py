"""A network's first layer has too few channels for vectors to follow, or for Winograd to pay.

It is a direct product whose depth is the channels times the taps. The lines of the plain input
that a row of pixels needs are copied with their padding, and each tap is read where it lies.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.indices import Expr, choose, divide_up, dot, equal, is_within
from collage.kernels.codegen.product.direct import Pixels
from collage.kernels.codegen.window import Window, output_sizes
from collage.kernels.sizes import padded_stride


@dataclass(frozen=True)
class Patches:
    windows: tuple[Window, ...]
    block: int  # the most pixels that a task takes

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundPatches":
        return _BoundPatches(self, b, gemm)


class _BoundPatches:
    def __init__(self, source: Patches, b: Builder, gemm: Gemm) -> None:
        self.b, self.block, self.tile, self.depth = b, source.block, gemm.tile, gemm.weights.depth
        self.tall, self.wide = source.windows
        self.channels = self.depth // (self.tall.taps * self.wide.taps)
        batch, channels, *self.sizes = b.shape("input", 4)
        b.require(equal(channels, self.channels))
        self.grid = [batch, *output_sizes(b, source.windows, self.sizes)]
        self.stride = padded_stride(self._length(source.block))
        self.lines = b.allocate("float32", self.channels * self.tall.taps * self.stride)

    def tasks(self, chunks: int) -> Tasks:
        return tasks_for(self.b, self.b.let(prod(self.grid)), self.tile.rows, self.block, chunks)

    def pack(self, share: Share) -> None:
        """Each run of pixels copies its own lines, just before it is multiplied."""

    def rows(self, share: Share) -> Iterator[Pixels]:
        b, tall, wide, (height, width) = self.b, self.tall, self.wide, self.sizes
        with b.runs(share.first, share.end, self.grid) as ((image, row, column), _, count):
            left = b.let(column * wide.stride - wide.before(width))
            with b.loop(self.channels) as channel, b.loop(tall.taps) as tap:
                y = b.let(row * tall.stride - tall.before(height) + tap * tall.dilation)
                line = dot([image * self.channels + channel, y], [height, 1])
                source = b.tensor("input").at(line * width + left)
                target = self.lines.at((channel * tall.taps + tap) * self.stride)
                right = b.let(choose(is_within(y, height), width - left, 0))
                with b.loop(divide_up(self._length(count), b.lanes)) as vector:
                    x = b.let(vector * b.lanes)
                    (source + x + tall.stride * width).prefetch()
                    (target + x).store((source + x).load(b.mask(0 - left - x, right - x)))
            yield Pixels(
                *(lambda _: self.lines, count, self.block, self.depth, wide.stride),
                run=wide.taps,
                run_stride=self.stride,
                step=wide.dilation,
                edge="overlapping",
                image=image,
                first=b.let(row * self.grid[2] + column),
            )

    def _length(self, count: Expr) -> Expr:
        return (count - 1) * self.wide.stride + self.wide.extent
