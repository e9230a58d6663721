"""A layout change behind a kernel, folded into where it stores: a Transpose, or a Split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    any_of,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    index,
    least,
    remainder,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.strided import require_stated
from collage.kernels.codegen.vector import select, shuffle, transpose
from collage.kernels.codegen.view import Band


@dataclass(frozen=True)
class Destination:
    order: tuple[int, ...] = ()  # as the Transpose states it, if there is one
    head: int = 0  # A Reshape first cuts the last axis into heads of this size.
    copies_zeros: bool = True  # Its shape's 0 stands for the size that the axis had.
    parts: tuple[int, ...] = ()  # A Split cuts the last axis into these widths, of whole vectors.

    @property
    def scatters(self) -> bool:
        """Whether a vector's lanes end up apart."""
        return bool(self.order) and self.order[-1] != len(self.order) - 1

    @property
    def swaps_last_axes(self) -> bool:
        """Whether it is the rows that end up side by side."""
        return not self.head and self.order[-1:] == (len(self.order) - 2,)

    def bind(self, b: Builder, shape: Sequence[Expr]) -> BoundDestination:
        """For the tensor `output`. The Reshape's shape is the input `reshape`."""
        if self.parts:  # The strides count rows, as each output has its own width.
            rows = [*strides_of(b, shape[:-1]), 1]
            return BoundDestination(self, b, b.tensor("output"), list(shape), rows)
        if self.head:
            *outer, last = shape
            cut = [*outer, b.let(divide(last, self.head)), self.head]
            b.require(equal(cut[-2] * self.head, last))
            require_stated(b, "reshape", cut, len(outer) * self.copies_zeros)
            shape = cut
        order = self.order or range(len(shape))
        sizes = [shape[axis] for axis in order]
        steps = strides_of(b, sizes)
        strides = [steps[order.index(axis)] for axis in range(len(shape))]
        return BoundDestination(self, b, b.tensor("output"), sizes, strides)


@dataclass(frozen=True)
class BoundDestination:
    destination: Destination
    b: Builder
    output: Pointer
    shape: list[Expr]
    strides: list[Expr]  # for the axes of the kernel's result

    def part_of(self, column: Expr) -> tuple[Pointer, Expr, Expr]:
        """The output that has a column of the result, the column there, and its strides' unit."""
        b, output, parts = self.b, self.output, self.destination.parts
        first, width = 0, parts[0] if parts else 1
        for name, start, own in zip(b.outputs[1:], accumulate(parts), parts[1:], strict=False):
            is_reached = b.let(index(column) >= start)
            output = b.either(is_reached, b.tensor(name), output)
            first, width = (b.let(choose(is_reached, *x)) for x in ((start, first), (own, width)))
        return output, column - first, width

    def at(self, place: Sequence[Expr]) -> Pointer:
        (output, column, unit), head = self.part_of(place[-1]), self.destination.head
        columns = [divide(column, head), remainder(column, head)] if head else [column]
        return output.at(dot([*(i * unit for i in place[:-1]), *columns], self.strides))

    def store(self, target: Pointer, vector: Expr, mask: Expr) -> None:
        b = self.b
        if not self.destination.scatters:
            target.store(vector, mask)
            return
        wanted = select(b, mask, 1.0, 0.0) if mask is not None else None
        for lane in range(b.lanes):
            with b.when(all_of() if mask is None else shuffle(b, [wanted], [lane]) > 0.0):
                target[lane * self.strides[-1]] = shuffle(b, [vector], [lane])

    def store_band(
        self, band: Band, place: Sequence[Expr], count: Expr, earlier: Expr, is_last: Expr
    ) -> None:
        """Call it when `count` columns of the row at `place` are in a band of `lanes` rows.

        It stores the band once that is full. The task has done so many `earlier` rows.
        """
        b, (*outer, row, first) = self.b, place
        within = b.let(remainder(row, b.lanes))
        with b.when(any_of(is_last, equal(within, b.lanes - 1))):
            corner, rows = (
                self.at([*outer, row - within, first]),
                b.mask(within - earlier, within + 1),
            )
            with b.loop(divide_up(count, b.lanes)) as tile:
                square = (band.start + i * band.pitch + tile * b.lanes for i in range(b.lanes))
                for lane, vector in enumerate(transpose(b, [own.load() for own in square])):
                    with b.when((column := tile * b.lanes + lane) < count):
                        (corner + column * self.strides[-1]).store(vector, rows)

    def store_transposed(self, target: Pointer, count: Expr, row: Callable[[Expr], Expr]) -> None:
        """A vector of each of at least `lanes` rows, where it is the rows that lie side by side."""
        b = self.b
        with b.loop(divide_up(count, b.lanes)) as tile:
            first = b.let(least(tile * b.lanes, count - b.lanes))
            for lane, vector in enumerate(transpose(b, [row(first + i) for i in range(b.lanes)])):
                (target + first + lane * self.strides[-1]).store(vector)
