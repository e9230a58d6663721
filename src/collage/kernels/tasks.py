"""Shares a product out among the threads: blocks of rows, each with a range of the panels."""

from dataclasses import dataclass
from math import gcd

from collage.kernels.builder import Builder, Expr, choose, divide, divide_up, least, most
from collage.kernels.family import round_up

_ROWS_TO_SHARE = 24  # for each thread, to be worth reading the weights once more


@dataclass(frozen=True)
class Tasks:
    b: Builder
    units: Expr  # of rows, which a block takes whole
    panels: int
    blocks: Expr
    splits: Expr  # of the panels

    @property
    def count(self) -> Expr:
        return self.blocks * self.splits

    def own(self) -> tuple[Expr, list[Expr], list[Expr]]:
        """This task's block, the range of its units, and that of its panels."""
        b = self.b
        block, split = b.split(b.task, [self.blocks, self.splits])
        units = [b.let(divide(self.units * (block + i), self.blocks)) for i in (0, 1)]
        panels = [b.let(divide(self.panels * (split + i), self.splits)) for i in (0, 1)]
        return block, units, panels


def tasks_for(b: Builder, rows: Expr, unit: int, most_rows: int, panels: int) -> Tasks:
    units, blocks = b.let(divide_up(rows, unit)), b.let(divide_up(rows, most_rows))
    is_uneven = round_up(panels, b.threads) > 1.1 * panels
    evening = b.threads // gcd(b.threads, panels) if is_uneven else 1
    few = least(evening, most(1, divide(rows, _ROWS_TO_SHARE)))
    blocks = b.let(least(units, choose(blocks > 1, divide_up(blocks, b.threads) * b.threads, few)))
    splits = b.let(choose(blocks >= 8 * b.threads, 1, min(panels, 12 * b.threads)))
    return Tasks(b, units, panels, blocks, splits)
