"""The register-tiled product that convolution, matrix product and attention share.

A tile is a few rows by a few vectors of sums. Each step along the depth broadcasts one number
of each row, and multiplies it into one row of a packed panel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

from collage.kernels import words
from collage.kernels.builder import Builder, Expr, Pointer, choose, divide_up, equal, least, negated
from collage.kernels.family import round_up
from collage.kernels.vector import fma, splat
from collage.plan.machine import Isa

LINE = 16  # floats in a cache line
_UNROLLED = 4  # steps, with 32 registers: over more, LLVM loads so far ahead that it spills


def spread(floats: int) -> int:
    """A stride of an odd number of cache lines, so that rows do not fight for cache sets."""
    return (round_up(floats, LINE) // LINE | 1) * LINE


def tile_shapes(isa: Isa) -> list[tuple[int, int]]:
    """The (rows, vectors) that fill the registers, widest use first."""
    return [(6, 2), (4, 3)] if isa.registers < 32 else [(12, 2), (6, 4)]


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    steps: int  # depths in one turn of the loop
    per_word: int = 1  # Several depths in 32 bits are integers, and so are their sums.

    def multiply(
        self,
        b: Builder,
        left: Callable[[int, Expr, Expr], Pointer],
        panel: Pointer,
        turns: Expr,
        sums: Callable[[int], Pointer],
        *,
        is_first: Expr = None,
        prefetch: Callable[[Expr], None] = lambda turn: None,
    ) -> None:
        """Add a product to `sums(row)`, or set them to it where `is_first` holds or is None.

        `left(row, turn, step)` is where a row's number for one depth lies.
        """
        lanes, width = b.lanes, self.vectors * b.lanes
        cells = [(row, vector) for row in range(self.rows) for vector in range(self.vectors)]
        totals = {cell: b.variable(splat(b, 0.0)) for cell in cells}
        unrolled = self.steps if b.isa.registers < 32 else gcd(self.steps, _UNROLLED)
        with b.loop(turns) as turn:
            prefetch(turn)
            with b.loop(self.steps // unrolled) as part:
                for step in (part * unrolled + i for i in range(unrolled)):
                    line = panel + (turn * self.steps + step) * width
                    weights = [(line + vector * lanes).load() for vector in range(self.vectors)]
                    for row in range(self.rows):
                        number = b.let(splat(b, left(row, turn, step)[0]))
                        for vector, weight in enumerate(weights):
                            total = totals[row, vector]
                            total.set(self._multiply_add(b, number, weight, total.get()))
        places = {(row, vector): sums(row) + vector * lanes for row, vector in cells}
        if is_first is not None:
            with b.when(negated(is_first)):
                for cell in cells:
                    totals[cell].set(self._add(b, totals[cell].get(), places[cell].load()))
        for cell in cells:
            places[cell].store(totals[cell].get())

    def _multiply_add(self, b: Builder, *terms: Expr) -> Expr:
        return (
            fma(b, *terms) if self.per_word == 1 else words.multiply_add(b, self.per_word, *terms)
        )

    def _add(self, b: Builder, x: Expr, y: Expr) -> Expr:
        return x + y if self.per_word == 1 else words.add(b, x, y)


def for_row_groups(
    b: Builder, count: Expr, most_rows: int, body: Callable[[Expr, Expr, int], None]
) -> None:
    """Calls `body(group, first_row, rows)` for groups of about equal size that cover the rows."""
    groups = b.let(divide_up(count, most_rows))
    size = b.let(divide_up(count, groups))
    larger_groups = b.let(count - (size - 1) * groups)
    with b.apart(), b.loop(groups) as group:
        first = b.let(group * (size - 1) + least(group, larger_groups))
        rows = b.let(choose(group < larger_groups, size, size - 1))
        for height in range(most_rows, 0, -1):
            with b.when(equal(rows, height)):
                body(group, first, height)
