"""A few queries against a long cache, which is bound by memory.

A task takes a range of one group's keys, and reads each key and each value once for all the queries
that share them. On that way it also copies them from the past into the present. Its softmax is its
own, so a last task weighs the ranges' results against each other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.cache.heads import LOWEST, SIDES, BoundHeads, copy_vectors
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    choose,
    divide,
    divide_up,
    equal,
    index,
    least,
    most,
    remainder,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.transcendental import exp_of_negative
from collage.kernels.codegen.vector import across_each, fma, larger, splat
from collage.kernels.sizes import LINE, ceil_div

MOST_QUERIES = 4
_LEAST_KEYS, _USUAL_KEYS = 16, 256  # of a task
_TASKS_A_THREAD = 4  # at most, to make up for one that starts late
_FLOATS_AHEAD = 1024  # that are prefetched


@dataclass(frozen=True)
class _Range:
    batch: Expr
    group: Expr
    first: Expr
    end: Expr
    past: Expr


class Step:
    def __init__(self, b: Builder, bound: BoundHeads) -> None:
        self.b, self.bound, self.heads = b, bound, (heads := bound.heads)
        self.queries = b.let(least(bound.queries, MOST_QUERIES))
        self.rows = b.let(heads.sharing * self.queries)
        groups = b.let(bound.batch * heads.groups)
        rounds = least(_TASKS_A_THREAD, divide_up(groups * bound.longest, _USUAL_KEYS * b.threads))
        splits = b.variable(divide_up(rounds * b.threads, groups))
        for _ in range(b.threads - 1):  # until each thread gets as many
            splits.set(splits.get() + choose(remainder(groups * splits.get(), b.threads) > 0, 1, 0))
        self.splits = b.let(least(splits.get(), divide_up(bound.longest, _LEAST_KEYS)))
        self.tasks = b.let(groups * self.splits)
        self.score_row = b.let((divide_up(bound.longest, self.splits * LINE) + 2) * LINE)
        self.packed_queries = b.allocate("float32", self.rows * heads.key_size)
        self.scores = b.allocate("float32", self.rows * self.score_row)
        # For each task and row: the weighted values, and then the shift and the total.
        self.part_row = heads.value_size + 2 * b.lanes
        self.shared_floats = b.let(self.tasks * self.rows * self.part_row)

    def emit(self, parts: Pointer) -> None:
        b, bound, heads = self.b, self.bound, self.heads
        batch, group, split = b.split(b.task, [0, heads.groups, self.splits])
        length = b.let((past := bound.past(batch)) + bound.new)
        first, end = (b.let(divide(length * (split + i), self.splits)) for i in (0, 1))
        own, parts = _Range(batch, group, first, end, past), self._part(parts, b.task, 0)
        for side in SIDES:
            self._start(side, own)
        for row, head, query in self._rows(group):
            target = self.packed_queries + row * heads.key_size
            bound.write_fresh("queries", (batch, head, query), past, target)
        self._score(own)
        for row, head, query in self._rows(group):
            count = b.let(most(0, least(end, bound.seen(past, query)) - first))
            scores, place = self.scores.at(row * self.score_row), [batch, head, query, first]
            zeros = [splat(b, 0.0)] * (heads.value_size // b.lanes)
            for i, x in enumerate([*zeros, *bound.exponentiate(scores, place, count, end - first)]):
                (parts + row * self.part_row + i * b.lanes).store(x)
        self._weigh(own, parts)
        if heads.cache != "none":
            b.end_streams()

    def finish(self, parts: Pointer) -> None:
        b, size = self.b, self.heads.value_size
        with b.loop(self.bound.batch) as batch, b.loop(self.heads.groups) as group:
            first = b.let((batch * self.heads.groups + group) * self.splits)
            for row, head, query in self._rows(group):
                shift = b.variable(splat(b, LOWEST))
                with b.loop(first, first + self.splits) as task:
                    shift.set(larger(b, shift.get(), (self._part(parts, task, row) + size).load()))
                columns = [*range(0, size, b.lanes), size + b.lanes]
                sums = [b.variable(splat(b, 0.0)) for _ in columns]
                with b.loop(first, first + self.splits) as task:
                    part = self._part(parts, task, row)
                    factor = exp_of_negative(b, b.let((part + size).load() - shift.get()))
                    for column, own in zip(columns, sums, strict=True):
                        own.set(fma(b, (part + column).load(), factor, own.get()))
                factor = self.bound.reciprocal(sums.pop().get())
                output = self.bound.output(batch, head, query)
                for column, own in zip(columns, sums, strict=False):
                    (output + column).store(own.get() * factor)

    def _part(self, parts: Pointer, task: Expr, row: Expr) -> Pointer:
        return parts.at((task * self.rows + row) * self.part_row)

    def _rows(self, group: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over a group's queries: each one's row, head and position."""
        b, sharing = self.b, self.heads.sharing
        with b.loop(sharing) as member, b.loop(self.queries) as query:
            yield b.let(member * self.queries + query), b.let(group * sharing + member), query

    def _stored(self, side: str, own: _Range) -> tuple[Pointer, Expr]:
        """The first row of the range, unless it is a new one, and the stride."""
        if self.heads.cache == "none":
            stride = self.bound.views[side].strides[2]
            return self.bound.fresh(side, own.batch, own.group, own.first), stride
        size = self.heads.size(side)
        return self.bound.cached("past", side, own.batch, own.group).at(own.first * size), size

    def _start(self, side: str, own: _Range) -> None:
        """Asks for the first rows, and meanwhile adds the new ones to the present."""
        b, bound, size = self.b, self.bound, self.heads.size(side)
        start, stride = self._stored(side, own)
        with b.loop(ceil_div(_FLOATS_AHEAD, size)) as row:
            for line in range(0, size, start.line):
                (start + row * stride + line).prefetch()
        if self.heads.cache == "none":
            return
        present = bound.cached("present", side, own.batch, own.group)
        with b.loop(least(most(own.first, own.past), own.end), own.end) as row:
            place = own.batch, own.group, row - own.past
            bound.write_fresh(side, place, own.past, present + row * size)
        with b.when(equal(own.end, own.past + bound.new)):
            bound.zero_spare_rows(side, own.batch, own.group, own.end)

    def _blocks(self, side: str, own: _Range) -> Iterator[tuple[Pointer, Expr, Expr, Expr]]:
        """A loop over up to `lanes` rows at a time: their start, stride, place and count."""
        b, size = self.b, self.heads.size(side)
        (start, stride), length = self._stored(side, own), b.let(own.end - own.first)
        has_cache = self.heads.cache != "none"
        old = b.let(most(0, least(length, own.past - own.first))) if has_cache else length
        blocks = b.let(divide_up(old, b.lanes))
        if has_cache:
            present = self.bound.cached("present", side, own.batch, own.group).at(own.first * size)
            is_moved, is_aligned = self.bound.is_moved(side), present.is_aligned()
        with b.loop(blocks + choose(index(old) < length, 1, 0)) as block:
            is_old = b.let(index(block) < blocks)
            first = b.let(choose(is_old, block * b.lanes, old))
            count = b.let(least(b.lanes, choose(is_old, old, length) - first))
            rows = (b.either(is_old, start, present) if has_cache else start).at(first * stride)
            with b.loop(count) as row:
                for line in range(0, size, rows.line):
                    (rows + (row + ceil_div(_FLOATS_AHEAD, size)) * stride + line).prefetch()
            if has_cache:
                with b.when(all_of(is_old, is_moved)):
                    _copy(b, rows, present.at(first * size), count * (size // b.lanes), is_aligned)
            if rows.dtype != "float32":
                rows = self._widened(side, own, rows, first, count, is_old)
            yield rows, stride, first, count

    def _widened(
        self, side: str, own: _Range, rows: Pointer, first: Expr, count: Expr, is_old: Expr
    ) -> Pointer:
        """Once for all the queries that share them. New rows are not read back rounded."""
        b, size = self.b, self.heads.size(side)
        floats = b.allocate("float32", b.lanes * size)
        with b.when(is_old):
            copy_vectors(b, rows, floats, count * (size // b.lanes))
        with b.otherwise(), b.loop(count) as row:
            place = own.batch, own.group, own.first + first + row - own.past
            self.bound.write_fresh(side, place, own.past, floats + row * size)
        return floats

    def _score(self, own: _Range) -> None:
        b, size = self.b, self.heads.key_size
        for keys, stride, first, count in self._blocks("keys", own):
            with b.loop(self.rows) as row:
                offsets = [b.let(least(i, count - 1) * stride) for i in range(b.lanes)]
                sums = [b.variable(splat(b, 0.0)) for _ in offsets]
                with b.loop(size // b.lanes) as vector:
                    query = (self.packed_queries + row * size + vector * b.lanes).load()
                    for offset, each in zip(offsets, sums, strict=True):
                        each.set(
                            fma(b, query, (keys + offset + vector * b.lanes).load(), each.get())
                        )
                scores = across_each(b, [each.get() for each in sums], tirx.Add)
                (self.scores + row * self.score_row + first).store(scores)

    def _weigh(self, own: _Range, parts: Pointer) -> None:
        b, columns = self.b, range(0, self.heads.value_size, self.b.lanes)
        for values, stride, first, count in self._blocks("values", own):
            with b.loop(self.rows) as row:
                part, weights = parts + row * self.part_row, self.scores + row * self.score_row
                sums = [b.variable(splat(b, 0.0)) for _ in columns]
                with b.loop(count) as i:
                    weight = b.let(splat(b, weights[first + i]))
                    for column, each in zip(columns, sums, strict=True):
                        each.set(fma(b, weight, (values + i * stride + column).load(), each.get()))
                for column, each in zip(columns, sums, strict=True):
                    (part + column).store((part + column).load() + each.get())


def _copy(b: Builder, source: Pointer, target: Pointer, vectors: Expr, is_aligned: Expr) -> None:
    """Past the caches if it can, as all the weights pass through them before the next step."""
    if target.dtype != "float32":
        copy_vectors(b, source, target, vectors)
        return
    with b.when(is_aligned), b.loop(vectors) as i:
        (target + i * b.lanes).stream((source + i * b.lanes).load())
    with b.otherwise():
        copy_vectors(b, source, target, vectors)
