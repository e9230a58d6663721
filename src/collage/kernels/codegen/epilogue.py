"""Element-wise work on a kernel's result, and how its operands are read and broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import (
    Expr,
    any_of,
    blocked_strides,
    dot,
    equal,
    least,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.program import evaluate
from collage.kernels.codegen.vector import converted, splat
from collage.kernels.program import Program


@dataclass(frozen=True)
class Access:
    """What is fixed about an operand when its kernel is compiled."""

    name: str
    rank: int
    varies: bool  # along the axis that the vectors follow; if not, one number fills a vector
    is_large: bool  # as the result, in the samples
    is_one_pixel: bool = False  # It comes in the plain layout, and is read as if it were blocked.
    flat_axes: tuple[int, ...] = ()  # of size 1 in every call, so that no code steps along them
    may_be_longer: bool = False  # than the result, along the last axis. The rest is not read.

    def sizes(self, b: Builder, rank: int) -> list[Expr]:
        """Its sizes in this call, behind ones up to `rank`."""
        sizes = b.shape(self.name, self.rank)
        b.require(*(equal(sizes[axis], 1) for axis in self.flat_axes))
        own = (1 if axis in self.flat_axes else size for axis, size in enumerate(sizes))
        return [*[1] * (rank - self.rank), *own]

    def read(self, b: Builder, row: Pointer, column: Expr, mask: Expr) -> Expr:
        """Booleans and codes become floats."""
        value = (row + column).load(mask) if self.varies else row[0]
        return b.let(splat(b, converted(value, "float32")))


@dataclass(frozen=True)
class Epilogue:
    """Element-wise work on a kernel's result before it is stored. It keeps the result's shape."""

    program: Program = field(default_factory=Program)
    operands: tuple[Access, ...] = ()
    # Vectors follow the channels of the host's blocked layout, not the last axis. For an operand
    # with one pixel, or one channel, the two layouts are the same.
    blocked: bool = False

    def bind(self, b: Builder, shape: Sequence[Expr]) -> BoundEpilogue:
        """Declines operands that do not broadcast to the result's shape."""
        axis = 1 if self.blocked else -1
        strides = []
        for access in self.operands:
            sizes = access.sizes(b, len(shape))
            read = [*sizes[:-1], least(sizes[-1], shape[-1])] if access.may_be_longer else sizes
            pairs = zip(read, shape, strict=True)
            b.require(*(any_of(equal(size, 1), equal(size, full)) for size, full in pairs))
            b.require(equal(read[axis], shape[axis] if access.varies else 1))
            if access.is_one_pixel:
                b.require(*(equal(size, 1) for size in sizes[2:]))
            plain = strides_of(b, sizes, broadcast=True)
            strides.append(blocked_strides(b, plain) if self.blocked and access.varies else plain)
        return BoundEpilogue(self, b, strides)


@dataclass(frozen=True)
class BoundEpilogue:
    epilogue: Epilogue
    b: Builder
    strides: list[list[Expr]]

    @property
    def ways(self) -> int:
        return self.epilogue.program.ways

    def rows(self, coordinates: Sequence[Expr]) -> list[Pointer]:
        """Where each operand holds the element at these coordinates."""
        pairs = zip(self.epilogue.operands, self.strides, strict=True)
        return [self.b.tensor(access.name).at(dot(coordinates, own)) for access, own in pairs]

    def moved(self, rows: Sequence[Pointer], axis: int, steps: Expr) -> list[Pointer]:
        return [row + steps * own[axis] for row, own in zip(rows, self.strides, strict=True)]

    def full_size(self) -> list[Pointer]:
        """The operands that are likely as large as the result. For prefetching only."""
        return [self.b.tensor(access.name) for access in self.epilogue.operands if access.is_large]

    def apply(self, value: Expr, rows: Sequence[Pointer], column: Expr, mask: Expr = None) -> Expr:
        """The finished vector, whose operands lie `column` elements into `rows`."""

        def read(operand: int) -> Expr:
            return self.epilogue.operands[operand].read(self.b, rows[operand], column, mask)

        return evaluate(self.epilogue.program, self.b, read, value)
