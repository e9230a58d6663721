"""The sizes of a generated product, and how it is shared among blocks and warpgroups."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from collage.gpu.codegen.images import Pair, Window
from collage.gpu.codegen.operands import Shape
from collage.kernels.sizes import ceil_div

# The input is copied through a tensor map of a matrix or of patches, or by each thread's addresses.
COPIERS = ("matrix", "patches", "gather")
BARRIER_BYTES = 256

_SHARED_BYTES, _SHARED_BYTES_OF_THE_SYSTEM = 228 << 10, 1 << 10  # a multiprocessor's; each block's
_REGISTERS, _MOST_REGISTERS = 1 << 16, 232  # a multiprocessor's; a thread's
_MOST_CORNER, _MOST_STRIDE = 127, 8  # of a tensor map of patches


@dataclass(frozen=True)
class Problem:
    image: Shape  # of the input, channels last
    window: Window
    extent: Pair  # of the output
    columns: int
    stack: int = 1  # layers that read the same input
    is_split: bool = True  # It reads floats.

    @property
    def rows(self) -> int:
        return self.image[0] * math.prod(self.extent)

    @property
    def depth(self) -> int:
        return math.prod(self.window.taps) * self.image[3]

    @property
    def run(self) -> int:
        """The elements of 16 bytes."""
        return 4 if self.is_split else 8

    @property
    def step(self) -> int:
        """The depths of a stage."""
        return 8 * self.run

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.step)

    @property
    def corners(self) -> tuple[Pair, Pair]:
        """Where the first and the last window start, from the image's first and last pixel."""
        w = self.window
        ends = zip(w.after, w.taps, w.dilations, strict=True)
        return tuple(-pad for pad in w.before), tuple(p - (n - 1) * d for p, n, d in ends)

    @property
    def copiers(self) -> list[str]:
        if self.window == Window((1, 1)):
            return ["matrix", "gather"]
        is_near = all(abs(offset) <= _MOST_CORNER for own in self.corners for offset in own)
        is_mapped = is_near and max(self.window.strides) <= _MOST_STRIDE
        return [*["patches"] * (is_mapped and self.image[3] % self.step == 0), "gather"]


class Registers(NamedTuple):
    """Of each thread."""

    own: int  # where it multiplies
    spare: int  # of those, for the epilogue's operands
    copier: int  # 0 if it keeps as many


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    stages: int
    copier: str
    groups: int = 1  # warpgroups that share a tile's rows, and so form a team
    teams: int = 1  # that take turns at a block's tiles
    parts: int = 1  # blocks that share a tile's depth
    resident: int = 1  # blocks on a multiprocessor

    @property
    def slabs(self) -> int:
        return self.rows // self.groups // 64

    @property
    def threads(self) -> int:
        return 128 * (1 + self.groups * self.teams)

    @property
    def is_persistent(self) -> bool:
        """Whether a block takes one tile after another."""
        return self.parts == 1

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * 128

    @property
    def barriers_at(self) -> int:
        inbox = self.rows * self.columns * 4 + self.parts * 1024 if self.parts > 1 else 0
        return self.stages * self.stage_bytes + inbox

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + BARRIER_BYTES

    @property
    def free_bytes(self) -> int:
        return _SHARED_BYTES // self.resident - _SHARED_BYTES_OF_THE_SYSTEM - self.shared_bytes

    def registers(self, problem: Problem) -> Registers:
        needed = self.slabs * (self.columns // 2 + 16 * problem.is_split) + 32
        even = _REGISTERS // (self.threads * self.resident) // 8 * 8
        copier = ceil_div(32 + 3 * self.rows // 16, 8) * 8 if self.copier == "gather" else 32
        if even < max(copier, self.columns // 2 + 32):  # A product must compile with so many.
            return Registers(even, -1, 0)
        if even == copier or even >= _MOST_REGISTERS:
            return Registers(even, even - needed, 0)
        multipliers = self.groups * self.teams
        own = min((even * (multipliers + 1) - copier) // multipliers // 8 * 8, _MOST_REGISTERS)
        return Registers(own, own - needed, copier)

    def blocks(self, problem: Problem) -> int:
        """If each took one tile."""
        rows = ceil_div(problem.rows, self.rows)
        return rows * ceil_div(problem.columns, self.columns) * problem.stack * self.parts
