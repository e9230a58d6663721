"""Many queries, as in a prompt, which is bound by arithmetic.

A thread gathers and packs one group's keys and values. A task takes a block of one head's queries
through both products, as far as any of them sees the keys.
"""

from dataclasses import replace

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.cache.heads import SIDES, BoundHeads, copy_vectors
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    choose,
    divide_up,
    equal,
    least,
    negated,
    odd_lines,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import converted, first_lane, larger, splat, unary
from collage.kernels.sizes import ceil_div, round_up

_KEYS_AT_ONCE, _KEYS_A_STEP = 256, 4
_ORDINARY = 1e17  # Smaller numbers give finite scores, so a masked key can be skipped.


class Prompt:
    def __init__(
        self, b: Builder, bound: BoundHeads, tile: Tile, block: int, is_used: Expr
    ) -> None:
        self.b, self.bound, self.tile, self.block = b, bound, tile, block
        self.heads, self.width = (heads := bound.heads), tile.vectors * b.lanes
        self.blocks = b.let(divide_up(bound.queries, block))
        self.tasks = b.let(bound.batch * heads.count * self.blocks)
        self.depth = b.let(choose(is_used, divide_up(bound.longest, self.width) * self.width, 0))
        self.score_row = odd_lines(b, self.depth)
        self.sum_row = round_up(heads.value_size, self.width)
        self.gathered = b.allocate("float32", self.depth * max(heads.key_size, heads.value_size))
        self.packed_keys = b.allocate("float32", self.depth * heads.key_size)
        self.packed_values = b.allocate("float32", self.depth * self.sum_row)
        self.packed_queries = b.allocate("float32", block * heads.key_size)
        self.scores = b.allocate("float32", block * self.score_row)
        self.sums = b.allocate("float32", block * self.sum_row)
        self.factors = b.allocate("float32", block)

    def emit(self) -> None:
        b, bound, heads, size = self.b, self.bound, self.heads, self.heads.key_size
        batch, group, member, block = b.split(b.task, [0, heads.groups, heads.sharing, self.blocks])
        head, first = b.let(group * heads.sharing + member), b.let(block * self.block)
        rows, past = b.let(least(self.block, bound.queries - first)), bound.past(batch)
        macro_kernel = MacroKernel(b, FLOAT32, self.tile)
        with b.when(b.claim_scratch(batch * heads.groups + group)):
            self._gather("keys", batch, group, past)
            sizes = size, past + bound.new
            macro_kernel.pack_columns(self.packed_keys, *sizes, self.gathered, size, size)
            self._gather("values", batch, group, past)
            sizes = past + bound.new, heads.value_size
            macro_kernel.pack_panels(
                self.packed_values, *sizes, self.gathered, sizes[1], self.depth
            )
        if heads.cache != "none":
            with b.when(all_of(equal(member, 0), equal(block, 0))):
                self._write_present(batch, group, past)
        with b.loop(rows) as row:
            target = self.packed_queries + row * size
            bound.write_fresh("queries", (batch, head, first + row), past, target)
        _require_ordinary(b, self.packed_queries, rows * size)

        keys = self._keys_seen([batch, head, first], rows, bound.seen(past, first + rows - 1))
        fetching = Schedule(fetching_tiles=ceil_div(self.block, self.tile.rows))
        macro_kernel.multiply(
            Rows(lambda _: self.packed_queries, rows, self.block, size, size),
            Panels(
                self.packed_keys, divide_up(keys, self.width), self.tile.vectors, size, fetching
            ),
            Sums(lambda _: self.scores, self.score_row),
        )
        depth = b.let(divide_up(keys, _KEYS_A_STEP) * _KEYS_A_STEP)
        with b.loop(rows) as row:
            count, place = least(keys, bound.seen(past, first + row)), [batch, head, first + row, 0]
            scores = self.scores.at(row * self.score_row)
            _, total = bound.exponentiate(scores, place, count, depth)
            self.factors[row] = first_lane(b, bound.reciprocal(total))
        weights = Rows(lambda _: self.scores, rows, self.block, depth, self.score_row)
        panels = self.sum_row // self.width, self.tile.vectors, self.depth
        macro_kernel.multiply(
            replace(weights, run=_KEYS_A_STEP, run_stride=_KEYS_A_STEP),
            Panels(self.packed_values, *panels, Schedule(_KEYS_AT_ONCE)),
            Sums(lambda _: self.sums, self.sum_row),
        )
        with b.loop(rows) as row:
            output, factor = bound.output(batch, head, first + row), splat(b, self.factors[row])
            for column in range(0, heads.value_size, b.lanes):
                (output + column).store((self.sums + row * self.sum_row + column).load() * factor)

    def _write_rows(self, side: str, batch: Expr, group: Expr, past: Expr, into: Pointer) -> None:
        """The new ones, behind room for the past."""
        with self.b.loop(self.bound.new) as row:
            target = into + (past + row) * self.heads.size(side)
            self.bound.write_fresh(side, (batch, group, row), past, target)

    def _copy_past(self, side: str, batch: Expr, group: Expr, past: Expr, into: Pointer) -> None:
        b, source = self.b, self.bound.cached("past", side, batch, group)
        copy_vectors(b, source, into, past * (self.heads.size(side) // b.lanes))

    def _gather(self, side: str, batch: Expr, group: Expr, past: Expr) -> None:
        if self.heads.cache != "none":
            self._copy_past(side, batch, group, past, self.gathered)
        self._write_rows(side, batch, group, past, self.gathered)
        _require_ordinary(self.b, self.gathered, (past + self.bound.new) * self.heads.size(side))

    def _write_present(self, batch: Expr, group: Expr, past: Expr) -> None:
        for side in SIDES:
            present = self.bound.cached("present", side, batch, group)
            with self.b.when(self.bound.is_moved(side)):
                self._copy_past(side, batch, group, past, present)
            self._write_rows(side, batch, group, past, present)
            self.bound.zero_spare_rows(side, batch, group, past + self.bound.new)

    def _keys_seen(self, place: list[Expr], rows: Expr, causal: Expr) -> Expr:
        """Up to the last vector of keys that the mask shows to any of a block's queries."""
        b, scoring = self.b, self.bound.scoring
        if not self.heads.visible:
            return causal
        own = [access.name for access in self.heads.scoring.operands].index(self.heads.visible)
        starts, end = scoring.rows([*place, 0]), b.variable(1)
        for column, mask in b.vectors(causal):
            shown = b.variable(splat(b, 0.0))
            with b.loop(rows) as row:
                flags = (scoring.moved(starts, -2, row)[own] + column).load(mask)
                shown.set(larger(b, shown.get(), converted(flags, "float32")))
            with b.when(b.any_lane(shown.get() > splat(b, 0.0))):
                end.set(column + b.lanes)
        return b.let(least(end.get(), causal))


def _require_ordinary(b: Builder, start: Pointer, floats: Expr) -> None:
    sizes = b.variable(splat(b, 0.0))
    with b.loop(divide_up(floats, b.lanes)) as i:
        sizes.set(sizes.get() + unary(b, "fabs", (start + i * b.lanes).load()))
    b.require(negated(b.any_lane(negated(sizes.get() < splat(b, _ORDINARY)))))
