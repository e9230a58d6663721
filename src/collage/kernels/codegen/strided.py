"""Moves that only change where a kernel looks: a tensor's start, its sizes and its strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, all_of, any_of, choose, equal, index, strides_of
from collage.kernels.codegen.pointer import Pointer


@dataclass(frozen=True)
class Strided:
    start: Pointer
    sizes: list[Expr]
    strides: list[Expr]


@dataclass(frozen=True)
class Transposed:
    order: tuple[int, ...]

    def of(self, b: Builder, view: Strided) -> Strided:
        sizes, strides = ([own[axis] for axis in self.order] for own in (view.sizes, view.strides))
        return Strided(view.start, sizes, strides)


@dataclass(frozen=True)
class Part:
    """Of an axis that has `whole` elements. With a `count` of None it is one, and the axis goes."""

    axis: int
    whole: int
    first: int
    count: int | None

    def of(self, b: Builder, view: Strided) -> Strided:
        sizes, strides = list(view.sizes), list(view.strides)
        b.require(equal(sizes[self.axis], self.whole))
        start = view.start.at(self.first * strides[self.axis])
        sizes[self.axis] = self.count
        if self.count is None:
            del sizes[self.axis], strides[self.axis]
        return Strided(start, sizes, strides)


@dataclass(frozen=True)
class Cut:
    """A Reshape of the last axis into several. Its shape is the input `stated`, if any."""

    sizes: tuple[int, ...]
    stated: str = ""
    copies_zeros: bool = True

    def of(self, b: Builder, view: Strided) -> Strided:
        *outer, last = view.sizes
        b.require(equal(last, prod(self.sizes)))
        if self.stated:
            require_stated(b, self.stated, [*outer, *self.sizes], len(outer) * self.copies_zeros)
        inner = [view.strides[-1] * stride for stride in strides_of(b, self.sizes)]
        return Strided(view.start, [*outer, *self.sizes], [*view.strides[:-1], *inner])


Move = Transposed | Part | Cut


def moved(b: Builder, name: str, rank: int, moves: Sequence[Move]) -> Strided:
    """An input after these moves. An axis of one element has no stride, so that it broadcasts."""
    sizes = b.shape(name, rank)
    view = Strided(b.tensor(name), sizes, strides_of(b, sizes))
    for move in moves:
        view = move.of(b, view)
    pairs = zip(view.sizes, view.strides, strict=True)
    return Strided(view.start, view.sizes, [b.let(choose(equal(n, 1), 0, s)) for n, s in pairs])


def require_stated(b: Builder, name: str, sizes: Sequence[Expr], copying: int) -> None:
    """That a Reshape's shape means these sizes. On the first `copying` axes, 0 keeps a size."""
    b.require(equal(b.shape(name, 1)[0], len(sizes)))
    stated = [b.tensor(name)[axis] for axis in range(len(sizes))]
    b.require(sum(choose(size < 0, 1, 0) for size in stated) < 2)
    for axis, (size, wanted) in enumerate(zip(stated, sizes, strict=True)):
        is_copied = all_of(equal(size, 0), equal(int(axis < copying), 1))
        b.require(any_of(equal(size, wanted), equal(size, -1), is_copied), index(wanted) > 0)
