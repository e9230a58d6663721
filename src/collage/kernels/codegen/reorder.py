"""Moves an image between the plain layout and the blocked one, where the host has no such blocks.

A task takes a run of pixels of one block of channels, and transposes it a square at a time. The
number `channels` says how many the plain image has. There are no knobs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.kernels.abi import Code, Signature
from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, divide_up, equal, index, least
from collage.kernels.codegen.vector import splat, transpose
from collage.kernels.version import version_of

_TASK_PIXELS = 2048


@dataclass(frozen=True)
class Reorder:
    to_blocks: bool

    @property
    def code(self) -> Code:
        inputs, outputs = (("input", "float32"), ("channels", "int64")), (("output", "float32"),)
        return Code(self, Signature(inputs, outputs), version_of(__name__))

    def emit(self, b: Builder) -> None:
        batch, given, height, width = b.shape("input", 4)
        channels, lanes, pixels = b.number("channels"), b.lanes, b.let(height * width)
        blocks, runs = b.let(divide_up(channels, lanes)), b.let(divide_up(pixels, _TASK_PIXELS))
        before, after = (channels, blocks * lanes)[:: 1 if self.to_blocks else -1]
        b.require(equal(given, before))
        b.launch(batch * blocks * runs, output=[batch, after, height, width])

        image, block, run = b.split(b.task, [batch, blocks, runs])
        first, real = b.let(run * _TASK_PIXELS), b.let(channels - block * lanes)
        count = b.let(least(_TASK_PIXELS, pixels - first))
        planes, vectors = map(b.tensor, ("input", "output")[:: 1 if self.to_blocks else -1])
        planes = planes.at((image * channels + block * lanes) * pixels + first)
        vectors = vectors.at(((image * blocks + block) * pixels + first) * lanes)
        for pixel, mask in b.vectors(count):
            rows = [planes + i * pixels + pixel for i in range(lanes)]
            columns = [vectors + (pixel + i) * lanes for i in range(lanes)]
            sides = [(rows, real, mask), (columns, lanes if mask is None else count - pixel, None)]
            (sources, read, load), (targets, written, store) = sides[:: 1 if self.to_blocks else -1]
            square = [b.variable(splat(b, 0.0)) for _ in sources]
            for i in _first(b, read):
                square[i].set(sources[i].load(load))
            transposed = transpose(b, [line.get() for line in square])
            for i in _first(b, written):
                targets[i].store(transposed[i], store)


def _first(b: Builder, count: Expr) -> Iterator[int]:
    """Yields each lane's number, in a branch that only those below `count` take."""
    for lane in range(b.lanes):
        with b.when(index(count) > lane):
            yield lane
