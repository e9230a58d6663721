"""Shares a product out among the threads: blocks of rows, each with a range of the chunks."""

from dataclasses import dataclass
from math import gcd

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, least, most
from collage.kernels.sizes import round_up

_ROWS_TO_SHARE = 24  # for each thread, to be worth reading the weights once more


@dataclass(frozen=True)
class Share:
    """One task's work."""

    block: Expr  # names the rows, among all of the call's
    batch: Expr
    first: Expr  # row, within the batch
    count: Expr
    chunks: tuple[Expr, Expr]  # the first, and the one past the last

    @property
    def end(self) -> Expr:
        return self.first + self.count


@dataclass(frozen=True)
class Tasks:
    rows: Expr
    blocks: Expr  # that the rows are cut into
    chunks: int
    splits: Expr  # that the chunks are cut into
    unit: int = 1  # rows that no block's edge divides
    batches: Expr = 1  # independent products, such as the groups of a convolution

    @property
    def count(self) -> Expr:
        return self.batches * self.blocks * self.splits

    def own(self, b: Builder) -> Share:
        batch, block, split = b.split(b.task, [self.batches, self.blocks, self.splits])
        units = b.let(divide_up(self.rows, self.unit))
        first, end = (b.let(divide(units * (block + i), self.blocks) * self.unit) for i in (0, 1))
        low, high = (b.let(divide(self.chunks * (split + i), self.splits)) for i in (0, 1))
        count = b.let(least(end, self.rows) - first)
        return Share(b.let(batch * self.blocks + block), batch, first, count, (low, high))


def tasks_for(b: Builder, rows: Expr, unit: int, most_rows: int, chunks: int) -> Tasks:
    """Even shares, in blocks of up to `most_rows`."""
    units, blocks = b.let(divide_up(rows, unit)), b.let(divide_up(rows, most_rows))
    is_uneven = round_up(chunks, b.threads) > 1.1 * chunks
    evening = b.threads // gcd(b.threads, chunks) if is_uneven else 1
    few = least(evening, most(1, divide(rows, _ROWS_TO_SHARE)))
    blocks = b.let(least(units, choose(blocks > 1, divide_up(blocks, b.threads) * b.threads, few)))
    splits = b.let(choose(blocks >= 8 * b.threads, 1, min(chunks, 12 * b.threads)))
    return Tasks(rows, blocks, chunks, splits, unit)
