"""The source of a direct 2-D convolution over blocked images, which may be a Concat's pieces.

With few filters, transforming or packing the input takes longer than multiplying it. So the lines
that a run of pixels needs are only copied with their padding, as [tap][block][column][lane], and
each tap is read where it lies. The depth skips a block's spare lanes: it comes in runs, which the
tensor `run_starts` finds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from math import gcd, prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.conv.inputs import copy_line
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.indices import Expr, divide, divide_up, is_within, least, pick
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.direct import Pixels
from collage.kernels.codegen.vector import splat
from collage.kernels.codegen.view import BoundView, View
from collage.kernels.codegen.window import output_sizes
from collage.kernels.sizes import LINE, ceil_div, padded_stride

_RUNS_A_TASK = 12


@dataclass(frozen=True)
class BlockedPatches:
    axes: tuple[Axis, ...]  # that transform nothing
    view: View
    lanes: int
    block: int  # the most pixels in a run

    @cached_property
    def channels(self) -> list[int]:
        """Of each piece."""
        return [piece.slices[1].end - piece.slices[1].start for piece in self.view.pieces]

    @cached_property
    def blocks(self) -> int:
        return sum(ceil_div(count, self.lanes) for count in self.channels)

    @cached_property
    def run(self) -> int:
        return gcd(self.lanes, *self.channels)

    @cached_property
    def stride(self) -> int:
        """From one copied line to the next."""
        return padded_stride(self.axes[1].span(self.block) * self.lanes)

    def run_starts(self) -> list[int]:
        """For the depth's order, which is [tap][tap][channel]."""
        (tall, wide), lanes = self.axes, self.lanes
        firsts = accumulate((ceil_div(count, lanes) for count in self.channels), initial=0)
        channels = [
            (first + channel // lanes) * self.stride + channel % lanes
            for first, count in zip(firsts, self.channels, strict=False)
            for channel in range(0, count, self.run)
        ]
        places = product(range(len(tall.offsets)), wide.offsets, channels)
        return [tap * self.blocks * self.stride + x * lanes + own for tap, x, own in places]

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundBlockedPatches":
        return _BoundBlockedPatches(self, b, gemm)


class _BoundBlockedPatches:
    def __init__(self, source: BlockedPatches, b: Builder, gemm: Gemm) -> None:
        self.source, self.b, self.depth, self.tile = source, b, gemm.weights.depth, gemm.tile
        self.axes, self.block, self.view = source.axes, source.block, BoundView(b, source.view)
        batch, _, *self.sizes = self.view.sizes
        self.output_sizes = output_sizes(b, (axis.window for axis in self.axes), self.sizes)
        pairs = zip(self.axes, self.output_sizes, strict=True)
        self.grid = [batch, *(b.let(axis.units(size)) for axis, size in pairs)]
        self.runs = b.let(divide_up(self.grid[2], source.block))  # in a row
        lines = len(self.axes[0].offsets) * source.blocks
        self.lines = b.allocate("float32", lines * source.stride)

    def tasks(self, chunks: int) -> Tasks:
        runs = self.b.let(prod(self.grid[:2]) * self.runs)
        return tasks_for(self.b, runs, 1, _RUNS_A_TASK, chunks)

    def pack(self, share: Share) -> None:
        """Each run of pixels copies its own lines, just before it is multiplied."""

    def rows(self, share: Share) -> Iterator[Pixels]:
        """A task goes down the image, so that its runs share lines."""
        b, (tall, wide), (_, height, width) = self.b, self.axes, self.grid
        tiles = b.let(divide_up(width, self.tile.rows))  # Only a row's last run has a spare part.
        with b.loop(share.first, share.end) as number:
            image, run, row = b.split(number, [0, self.runs, height])
            edges = (divide(tiles * (run + i), self.runs) * self.tile.rows for i in (0, 1))
            first, end = (b.let(least(edge, width)) for edge in edges)
            top = b.let(row * tall.step - tall.padding(self.sizes[0]))
            left = b.let(first * wide.step - wide.padding(self.sizes[1]))
            count = b.let(end - first)
            with b.loop(len(tall.offsets)) as tap:
                y, columns = b.let(top + pick(tall.offsets, tap)), b.let(wide.span(count))
                for block, line, shift in self._blocks(image, y):
                    target = self.lines.at((tap * self.source.blocks + block) * self.source.stride)
                    self._copy(line, shift, is_within(y, self.sizes[0]), left, columns, target)
            yield Pixels(
                *(lambda _: self.lines, count, self.block, self.depth, wide.step * b.lanes),
                run=self.source.run,
                run_starts=b.tensor("run_starts"),
                edge="overlapping",
                fetch=self._fetcher(image, top + tall.step, left),
                image=image,
                first=b.let(row * width + first),
            )

    def _blocks(self, image: Expr, y: Expr) -> Iterator[tuple[Expr, Pointer, Expr]]:
        """Loops that yield each one's number, its line, and the log of its pixels' repeats."""
        b, channel, number = self.b, 0, 0
        for count in self.source.channels:
            with b.loop(blocks := ceil_div(count, b.lanes)) as block:
                yield number + block, *self.view.blocked_row([image, channel + block * b.lanes, y])
            channel, number = channel + count, number + blocks

    def _copy(
        self, line: Pointer, shift: Expr, is_real: Expr, left: Expr, columns: Expr, into: Pointer
    ) -> None:
        b = self.b
        copy_line(
            b,
            lambda column: (line + ((left + column) >> shift) * b.lanes).load(),
            lambda column: into + column * b.lanes,
            *(left, columns, self.sizes[1], is_real, splat(b, 0.0)),
        )

    def _fetcher(self, image: Expr, top: Expr, left: Expr) -> Callable[[Expr, Expr], None]:
        """For the lines that are new to the next run. The iterations take them in turns."""
        b, (tall, wide), blocks = self.b, self.axes, self.source.blocks
        offsets = tall.offsets[-tall.step :]
        starts = b.stack_array("int64", lines := len(offsets) * blocks)
        with b.loop(len(offsets)) as tap:
            for block, line, _ in self._blocks(image, b.let(top + pick(offsets, tap))):
                starts[tap * blocks + block] = (line + left * b.lanes).integer()
        turns = self.depth // self.source.run // lines
        share = ceil_div(self.tile.rows * wide.step * b.lanes, turns * LINE) * LINE

        def fetch(row: Expr, iteration: Expr) -> None:
            turn, line = b.split(iteration, [0, lines])
            ahead = b.pointer_at(starts[line], "float32", 1).at(row * wide.step * b.lanes)
            for word in range(0, share, LINE):
                (ahead + turn * share + word).prefetch(cache_level=2)

        return fetch
