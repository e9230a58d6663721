"""Ops that only move elements, folded into how a kernel reads an operand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from collage.kernels.codegen.builder import (
    Builder,
    Expr,
    Pointer,
    all_of,
    blocked_strides,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    least,
    most,
    remainder,
    strides_of,
)
from collage.kernels.codegen.vector import select

FAR = 1 << 40  # past the end of any axis
LONGEST_RESIZED = 1 << 22  # Beyond this, the host's float coordinates are inexact.


@dataclass(frozen=True)
class AxisSlice:
    """How a view's axis goes along one of a tensor's: a slice, with each element repeated."""

    axis: int
    start: int = 0
    end: int = FAR
    step: int = 1
    repeat: int = 1


@dataclass(frozen=True)
class Piece:
    name: str  # of its tensor
    slices: tuple[AxisSlice, ...]


@dataclass(frozen=True)
class View:
    """Tensors that are transposed, sliced or resized, and then joined along `axis`."""

    pieces: tuple[Piece, ...]
    axis: int = 0
    cuts_blocks: bool = False  # of channels, where it is read in the host's blocked layout


class _BoundPiece:
    def __init__(self, b: Builder, piece: Piece) -> None:
        self.b, self.slices = b, (slices := piece.slices)
        sizes = b.shape(piece.name, len(slices))
        strides = strides_of(b, sizes)
        self.data, self.sizes = b.tensor(piece.name), []
        self.strides = [b.let(strides[along.axis] * along.step) for along in slices]
        for along in slices:
            size = sizes[along.axis]
            start, end = (
                b.let(most(0, size + n) if n < 0 else least(size, n))
                for n in (along.start, along.end)
            )
            self.data = self.data.at(start * strides[along.axis])
            self.sizes.append(b.let(divide_up(most(0, end - start), along.step) * along.repeat))
            if along.repeat > 1:
                b.require(self.sizes[-1] < LONGEST_RESIZED)

    def blocked_row(self, place: Sequence[Expr]) -> Pointer:
        outer = [divide(i, along.repeat) for i, along in zip(place, self.slices, strict=False)]
        return self.data.at(dot(outer, blocked_strides(self.b, self.strides)[:3]))

    def copy(self, place: Sequence[Expr], first: Expr, count: Expr, into: Pointer) -> None:
        b, last = self.b, self.slices[-1]
        outer = [divide(i, along.repeat) for i, along in zip(place, self.slices, strict=False)]
        row = self.data.at(dot(outer, self.strides[:-1]))
        if (last.axis, last.step, last.repeat) == (len(self.slices) - 1, 1, 1):
            for column, mask in b.vectors(count):
                (into + column).store((row + first + column).load(mask), mask)
            return
        with b.loop(count) as column:
            into[column] = row[divide(first + column, last.repeat) * self.strides[-1]]


class BoundView:
    def __init__(self, b: Builder, view: View) -> None:
        self._b, self._axis = b, view.axis
        self._pieces = [_BoundPiece(b, piece) for piece in view.pieces]
        self.sizes = list(self._pieces[0].sizes)
        for piece in self._pieces[1:]:
            pairs = enumerate(zip(piece.sizes, self.sizes, strict=True))
            b.require(*(equal(*pair) for axis, pair in pairs if axis != view.axis))
        lengths = (piece.sizes[view.axis] for piece in self._pieces)
        self._bounds = [b.let(bound) for bound in accumulate(lengths, initial=0)]
        self.sizes[view.axis] = self._bounds[-1]

    def blocked_row(self, place: Sequence[Expr]) -> tuple[Pointer, Expr]:
        """Of images that are joined along their channels: a row, and the log of its repeats."""
        b, (image, channel, y) = self._b, place
        rows = [
            (piece.blocked_row([image, channel - low, y]), piece.slices[3].repeat.bit_length() - 1)
            for piece, low in zip(self._pieces, self._bounds, strict=False)
        ]
        row, shift = rows[0]
        for (other, own), low in zip(rows[1:], self._bounds[1:], strict=False):
            row, shift = b.either(channel >= low, other, row), choose(channel >= low, own, shift)
        return row, b.let(shift)

    def gather_blocked_row(self, place: Sequence[Expr], into: Pointer) -> None:
        """Likewise where the pieces cut blocks: a vector has lanes from two blocks of each."""
        b, lanes, (image, channel, y) = self._b, self._b.lanes, place
        for piece, low, high in zip(self._pieces, self._bounds, self._bounds[1:], strict=False):
            with b.when(all_of(channel + lanes > low, channel < high)), b.loop(2) as half:
                turn = b.let(remainder(channel - low + piece.slices[1].start + lanes, lanes))
                first = b.let(most(low - channel, half * (lanes - turn)))
                end = b.let(least(high - channel, (half + 1) * lanes - turn))
                skipped = b.let(half * lanes - turn)  # lanes in front of the block's first channel
                row = piece.blocked_row([image, channel - low + skipped, y]).at(0 - skipped)
                mask, repeat = b.mask(first, end), piece.slices[3].repeat
                with b.when(first < end), b.loop(self.sizes[3]) as x:
                    value, target = (row + divide(x, repeat) * lanes).load(mask), into + x * lanes
                    target.store(select(b, mask, value, target.load()))

    def copy(self, place: Sequence[Expr], first: Expr, count: Expr, into: Pointer) -> None:
        """Part of the row at `place`, which broadcasts: it may have more axes, and longer ones."""
        b, own = self._b, place[len(place) - len(self.sizes) + 1 :]
        own = [b.let(choose(equal(n, 1), 0, i)) for i, n in zip(own, self.sizes, strict=False)]
        for piece, low, high in zip(self._pieces, self._bounds, self._bounds[1:], strict=False):
            if self._axis == len(own):
                start, end = b.let(most(first, low)), least(first + count, high)
                piece.copy(own, start - low, b.let(most(0, end - start)), into.at(start - first))
                continue
            with b.when(all_of(own[self._axis] >= low, own[self._axis] < high)):
                shifted = [i - low if axis == self._axis else i for axis, i in enumerate(own)]
                piece.copy(shifted, first, count, into)
