"""Ops that only move elements, folded into how a kernel reads an operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    any_of,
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
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import select, transpose
from collage.kernels.sizes import LINE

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

    @property
    def swaps_last_axes(self) -> bool:
        """Whether it is its rows that lie side by side, and not the elements of each."""
        slices = self.pieces[0].slices
        if self.pieces[1:] or not slices[1:] or slices[-1].repeat > 1:
            return False
        return (slices[-2].axis, slices[-2].step, slices[-2].repeat) == (len(slices) - 1, 1, 1)


class Band(NamedTuple):
    """Room for rows that are transposed together, in whole vectors."""

    start: Pointer
    pitch: Expr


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

    def copy_band(
        self, place: Sequence[Expr], first: Expr, count: Expr, into: Pointer, pitch: Expr
    ) -> None:
        b, lanes = self.b, self.b.lanes
        outer = [divide(i, along.repeat) for i, along in zip(place, self.slices, strict=False)]
        corner = self.data.at(dot([*outer, first], self.strides))
        rows = b.let(least(LINE, self.sizes[-2] - place[-1]))
        with b.loop(divide_up(count, lanes)) as tile:
            columns = [
                corner.at(least(tile * lanes + i, count - 1) * self.strides[-1])
                for i in range(lanes)
            ]
            for row, mask in b.vectors(rows):
                for column in columns:
                    (column + row + LINE).prefetch(cache_level=2)
                for i, x in enumerate(transpose(b, [(own + row).load(mask) for own in columns])):
                    (into + (row + i) * pitch + tile * lanes).store(x)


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

    def blocked_reader(self, place: Sequence[Expr]) -> Callable[[Expr], Expr]:
        """Reads that row's pixels, and prefetches those of the next block of channels."""
        b, (image, channel, y) = self._b, place
        (row, shift), (ahead, its_shift) = (
            self.blocked_row([image, channel + step, y]) for step in (0, b.lanes)
        )

        def read(x: Expr) -> Expr:
            (ahead + (x >> its_shift) * b.lanes).prefetch()
            return (row + (x >> shift) * b.lanes).load()

        return read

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

    def _own(self, place: Sequence[Expr]) -> list[Expr]:
        """A row's place broadcasts: it may have more axes, and longer ones."""
        pairs = zip(place[len(place) - len(self.sizes) + 1 :], self.sizes, strict=False)
        return [self._b.let(choose(equal(size, 1), 0, i)) for i, size in pairs]

    def row_in_band(
        self, place: Sequence[Expr], first: Expr, count: Expr, band: Band, is_first: Expr
    ) -> Pointer:
        """Like `copy`, for a view that `swaps_last_axes` and rows that come in their order.

        A cache line holds one element of each of `LINE` rows, so those are copied together.
        """
        b, (*outer, row) = self._b, self._own(place)
        within = b.let(remainder(row, LINE))
        with b.when(any_of(is_first, equal(within, 0))):
            self._pieces[0].copy_band([*outer, row - within], first, count, *band)
        return band.start.at(within * band.pitch)

    def copy(self, place: Sequence[Expr], first: Expr, count: Expr, into: Pointer) -> None:
        """Part of the row at `place`."""
        b, own = self._b, self._own(place)
        for piece, low, high in zip(self._pieces, self._bounds, self._bounds[1:], strict=False):
            if self._axis == len(own):
                start, end = b.let(most(first, low)), least(first + count, high)
                piece.copy(own, start - low, b.let(most(0, end - start)), into.at(start - first))
                continue
            with b.when(all_of(own[self._axis] >= low, own[self._axis] < high)):
                shifted = [i - low if axis == self._axis else i for axis, i in enumerate(own)]
                piece.copy(shifted, first, count, into)
