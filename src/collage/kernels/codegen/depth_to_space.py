"""DepthToSpace, or pixel shuffle: each pixel's channels become a square of pixels.

In blocks, a step reads the vectors of one pixel and writes a square of them. In the plain layout
it reads a vector from each channel that a line comes from, and interleaves them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import BoundEpilogue, Epilogue
from collage.kernels.codegen.indices import (
    Expr,
    blocked_strides,
    divide_up,
    dot,
    equal,
    least,
    most,
    strides_of,
)
from collage.kernels.codegen.vector import shuffle

_TASK_FLOATS = 16_384


@dataclass(frozen=True)
class DepthToSpace:
    channels: int  # of the output
    side: int  # of the squares
    is_by_channel: bool  # The channels of a square are neighbours, as in the mode CRD.
    epilogue: Epilogue

    def emit(self, b: Builder) -> None:
        batch, given, height, width = sizes = b.shape("input", 4)
        b.require(equal(given, self.channels * self.side**2))
        shape = [batch, self.channels, b.let(height * self.side), b.let(width * self.side)]
        epilogue, lanes = self.epilogue.bind(b, shape), b.lanes if self.epilogue.blocked else 1
        grid = [batch, self.channels // lanes, height]
        rows = b.let(batch * grid[1] * height)
        at_once = b.let(divide_up(_TASK_FLOATS, most(width, 1) * lanes * self.side**2))
        b.launch(divide_up(rows, at_once), output=shape)

        with b.loop(b.task * at_once, least(rows, (b.task + 1) * at_once)) as row:
            image, block, y = b.split(row, grid)
            write = self._blocked_lines if self.epilogue.blocked else self._plain_lines
            write(b, [image, b.let(block * lanes), y], sizes, shape, epilogue)

    def _source(self, channel: Expr, phase: int) -> Expr:
        """The input's channel for a pixel of a square."""
        if self.is_by_channel:
            return channel * self.side**2 + phase
        return phase * self.channels + channel

    def _blocked_lines(
        self,
        b: Builder,
        place: Sequence[Expr],
        sizes: Sequence[Expr],
        shape: Sequence[Expr],
        epilogue: BoundEpilogue,
    ) -> None:
        (image, channel, y), side, lanes = place, self.side, b.lanes
        reading, writing = (blocked_strides(b, strides_of(b, own)) for own in (sizes, shape))
        spacing = lanes if self.is_by_channel else self.channels
        firsts = (self._source(channel, 0) + number * spacing for number in range(side**2))
        sources = [b.tensor("input").at(dot([image, first, y, 0], reading)) for first in firsts]
        starts = [[image, channel, y * side + i, 0] for i in range(side)]
        lines = [(b.tensor("output").at(dot(own, writing)), epilogue.rows(own)) for own in starts]
        with b.loop(sizes[3]) as x:
            vectors = [(source + x * lanes).load() for source in sources]
            for phase, ((output, operands), j) in enumerate(product(lines, range(side))):
                picks = range(phase, lanes * side**2, side**2)
                value = shuffle(b, vectors, picks) if self.is_by_channel else vectors[phase]
                moved = epilogue.moved(operands, -1, x * side + j)
                (output + (x * side + j) * lanes).store(epilogue.apply(value, moved, 0))

    def _plain_lines(
        self,
        b: Builder,
        place: Sequence[Expr],
        sizes: Sequence[Expr],
        shape: Sequence[Expr],
        epilogue: BoundEpilogue,
    ) -> None:
        (image, channel, y), side, lanes = place, self.side, b.lanes
        reading, writing = (strides_of(b, own) for own in (sizes, shape))
        interleaved = [i % side * lanes + i // side for i in range(side * lanes)]
        with b.loop(side) as i:
            firsts = (self._source(channel, i * side + j) for j in range(side))
            sources = [b.tensor("input").at(dot([image, first, y, 0], reading)) for first in firsts]
            start = [image, channel, y * side + i, 0]
            output, operands = b.tensor("output").at(dot(start, writing)), epilogue.rows(start)
            for x, mask in b.vectors(sizes[3]):
                vectors = [(source + x).load(mask) for source in sources]
                for first in range(0, side * lanes, lanes):
                    value = shuffle(b, vectors, interleaved[first : first + lanes])
                    column = b.let(x * side + first)
                    own = None if mask is None else b.mask(0, shape[3] - column)
                    (output + column).store(epilogue.apply(value, operands, column, own), own)
