"""The source of an 8-bit convolution that transforms nothing. Its channels need fill no vectors.

With the channels last, the pixels under one row of taps lie side by side. A patch is those runs of
codes, each rounded up to whole words. What lies behind a run meets weights of zero.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.indices import Expr, all_of, choose, equal, is_within
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.window import Window, output_sizes
from collage.kernels.sizes import ceil_div, padded_stride


@dataclass(frozen=True)
class CodePatches:
    windows: tuple[Window, ...]
    channels: int
    zero: int  # the code that pads
    block: int  # the most patches that are packed at once

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundCodePatches":
        return _BoundCodePatches(self, b, gemm)


class _BoundCodePatches:
    def __init__(self, source: CodePatches, b: Builder, gemm: Gemm) -> None:
        self.source, self.b, self.block, self.micro = source, b, source.block, gemm.micro_kernel
        self.depth, self.stride = gemm.weights.depth, padded_stride(gemm.weights.depth + b.lanes)
        batch, *self.sizes, channels = shape = b.shape("input", 4)
        b.require(equal(channels, source.channels))
        self.grid = [batch, *output_sizes(b, source.windows, self.sizes)]
        self.count, self.codes = b.let(prod(self.grid)), b.let(prod(shape))
        self.packed = b.allocate(self.micro.rows, source.block * self.stride)

    def tasks(self, chunks: int) -> Tasks:
        return tasks_for(self.b, self.count, 1, self.block, chunks)

    def pack(self, share: Share) -> None:
        """A run's last vector spills over the next run, which is written after it."""
        b, (tall, wide), (height, width) = self.b, self.source.windows, self.sizes
        channels, words = self.source.channels, self.depth // tall.taps
        with (
            b.runs(share.first, share.end, self.grid) as ((image, row, column), before, count),
            b.loop(tall.taps) as tap,
        ):
            y = b.let(row * tall.stride - tall.before(height) + tap * tall.dilation)
            line = b.let((image * height + y) * width * channels)
            length = b.let(choose(is_within(y, height), width * channels, 0))
            left = b.let((column * wide.stride - wide.before(width)) * channels)
            target = self.packed.at(before * self.stride + tap * words)
            with b.loop(count) as pixel, b.loop(ceil_div(words, b.lanes)) as vector:
                first = b.let(left + pixel * wide.stride * channels)
                codes = self._read(line, first + vector * b.lanes * self.micro.per_word, length)
                place = target + pixel * self.stride + vector * b.lanes
                place.store(self.micro.as_words(b, codes))

    def rows(self, share: Share) -> Iterator[Rows]:
        yield Rows(lambda plane: self.packed, share.count, self.block, self.depth, self.stride)

    def _read(self, line: Expr, first: Expr, length: Expr) -> Expr:
        """A vector's worth of a line's codes. Masked loads of bytes are slow, so those are rare."""
        b, count = self.b, self.b.lanes * self.micro.per_word
        source = (b.tensor("input") + line + first).in_words(self.micro.per_word)
        padding = tirx.Broadcast(tirx.const(self.source.zero, source.dtype), count)
        codes = b.variable(padding)
        with b.when(all_of(first >= 0, first + count <= length)):
            codes.set(source.load())
        with b.otherwise(), b.when(length > 0):
            mask = b.mask(0 - first, length - first, count)
            with b.when(all_of(line + first >= 0, line + first + count <= self.codes)):
                codes.set(source.load())
            with b.otherwise():
                codes.set(source.load(mask))
            codes.set(tirx.Select(mask, codes.get(), padding))
        return codes.get()
