"""What attention over a cache computes, and where its tensors lie in one call."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Literal

from collage.kernels.codegen.attention import Factor
from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    any_of,
    choose,
    divide_up,
    dot,
    equal,
    index,
    most,
    negated,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.strided import moved, require_stated
from collage.kernels.codegen.transcendental import exp_of_negative
from collage.kernels.codegen.vector import (
    converted,
    fma,
    larger,
    peak,
    reduced,
    select,
    splat,
    summed,
    total,
)
from collage.kernels.program import WAYS

LOWEST = -3.4028234663852886e38
SIDES = "keys", "values"

Layout = Literal["by_head", "by_query", "merged"]


@dataclass(frozen=True)
class Rotary:
    """Turns each of a head's first `half` elements together with the one `half` further on."""

    half: int
    # The tensors `cos` and `sin` are [position][half], and not [batch][1][query][element].
    is_tabled: bool


@dataclass(frozen=True)
class CachedHeads:
    """The factors give [batch][head][position][element], for the new positions alone."""

    queries: Factor
    keys: Factor
    values: Factor
    count: int
    groups: int  # the heads of the keys and values, which neighbouring queries share
    key_size: int
    value_size: int
    # `appended`: the new rows follow those of `past_keys` and `past_values`.
    # `buffer`: the inputs `lengths` and `total` say how full those are, and the future is masked.
    cache: Literal["none", "appended", "buffer"]
    rotary: Rotary | None
    scale: float
    scoring: Epilogue
    visible: str  # the operand of the scoring, if any, that is false where a score becomes -inf
    zeroes_nan: bool  # A query whose keys are all masked gives zeros.
    # A merged one has the shape that the input `output_shape` states, or the rows of `like`.
    output: Layout

    @property
    def sharing(self) -> int:
        return self.count // self.groups

    def size(self, side: str) -> int:
        return self.key_size if side == "keys" else self.value_size


def copy_vectors(b: Builder, source: Pointer, target: Pointer, count: Expr) -> None:
    with b.loop(count) as i:
        (target + i * b.lanes).store(converted((source + i * b.lanes).load(), target.dtype))


class BoundHeads:
    """Reads and checks the shapes."""

    def __init__(self, heads: CachedHeads, b: Builder) -> None:
        self.heads, self.b = heads, b
        factors = {"queries": heads.queries, "keys": heads.keys, "values": heads.values}
        self.views = {side: moved(b, f.name, f.rank, f.moves) for side, f in factors.items()}
        self.batch, _, self.queries, _ = shape = self.views["queries"].sizes
        self.new = self.views["keys"].sizes[2] if heads.cache == "none" else self.queries
        b.require(equal(shape[1], heads.count), equal(shape[3], heads.key_size))
        b.require(self.batch > 0, self.queries > 0, self.new > 0)
        self.held = 0 if heads.cache == "none" else b.shape("past_keys", 4)[2]
        for side in SIDES:
            b.require(*map(equal, self.views[side].sizes, self._shape(side, self.new)))
            if heads.cache != "none":
                batch, *rest = b.shape(f"past_{side}", 4)
                b.require(*map(equal, rest, self._shape(side, self.held)[1:]))
                is_ignored = equal(self.held, 0 if heads.cache == "appended" else -1)  # by a Concat
                b.require(any_of(is_ignored, equal(batch, self.batch)))
        self.longest = self.room = b.let(self.held + self.new)
        if heads.cache == "buffer":
            self._check_lengths()
        if heads.rotary:
            self._check_angles(heads.rotary)
        if b.has("output_shape"):
            require_stated(b, "output_shape", self.shapes["output"], 3)
        if b.has("like"):
            b.require(*map(equal, b.shape("like", 3)[:2], (self.batch, self.queries)))
        self.scoring = heads.scoring.bind(b, [self.batch, heads.count, self.queries, self.longest])

    def _shape(self, side: str, rows: Expr) -> list[Expr]:
        return [self.batch, self.heads.groups, rows, self.heads.size(side)]

    def _check_lengths(self) -> None:
        b = self.b
        self.longest = b.let(converted(b.number("total"), "int64"))
        self.room = b.let(most(self.held, self.longest))
        b.require(equal(b.shape("lengths", 1)[0], self.batch))
        is_first = equal(self.queries, self.longest)
        b.require(any_of(is_first, equal(self.queries, 1), equal(self.batch, 1)))
        with b.loop(self.batch) as batch:  # A prompt that is padded has rules of its own.
            past = self.past(batch)
            b.require(past >= 0, past <= self.held, past + self.new <= self.longest)

    def _check_angles(self, rotary: Rotary) -> None:
        b = self.b
        if rotary.is_tabled:
            for name in ("cos", "sin"):
                positions, half = b.shape(name, 2)
                b.require(positions >= self.longest, equal(half, rotary.half))
            return
        batch = b.shape("cos", 4)[0]
        b.require(any_of(equal(batch, 1), equal(batch, self.batch)))
        for name in ("cos", "sin"):
            b.require(*map(equal, b.shape(name, 4), [batch, 1, self.queries, 2 * rotary.half]))
        self._angle_rows = b.let(choose(equal(batch, 1), 0, self.queries))

    @property
    def shapes(self) -> dict[str, list[Expr]]:
        """Of the outputs."""
        heads = self.heads
        tails = {
            "by_head": [heads.count, self.queries, heads.value_size],
            "by_query": [self.queries, heads.count, heads.value_size],
            "merged": [self.queries, heads.count * heads.value_size],
        }
        presents = {f"present_{side}": self._shape(side, self.room) for side in SIDES}
        return {"output": [self.batch, *tails[heads.output]], **presents}

    def past(self, batch: Expr) -> Expr:
        """The rows that a sequence has in the cache."""
        if self.heads.cache != "buffer":
            return self.held
        return self.b.let(converted(self.b.tensor("lengths")[batch], "int64") + 1 - self.new)

    def seen(self, past: Expr, query: Expr) -> Expr:
        """The keys that causality leaves a query."""
        return self.b.let(past + (query + 1 if self.heads.cache == "buffer" else self.new))

    def cached(self, tense: str, side: str, batch: Expr, group: Expr) -> Pointer:
        """It may hold float16. The new rows are then rounded only for later calls."""
        rows = self.held if tense == "past" else self.room
        start = (batch * self.heads.groups + group) * rows * self.heads.size(side)
        return self.b.tensor(f"{tense}_{side}").at(start)

    def is_moved(self, side: str) -> Expr:
        """False where the caller has bound the past and the present to one buffer."""
        past, present = (self.b.tensor(f"{tense}_{side}") for tense in ("past", "present"))
        is_same = all_of(equal(past.integer(), present.integer()), equal(self.held, self.room))
        return self.b.let(negated(is_same))

    def fresh(self, side: str, batch: Expr, head: Expr, row: Expr) -> Pointer:
        view = self.views[side]
        return view.start.at(dot([batch, head, row], view.strides[:3]))

    def output(self, batch: Expr, head: Expr, query: Expr) -> Pointer:
        count, queries = self.heads.count, self.queries
        row = head * queries + query if self.heads.output == "by_head" else query * count + head
        return self.b.tensor("output").at((batch * count * queries + row) * self.heads.value_size)

    def write_fresh(
        self, side: str, place: tuple[Expr, Expr, Expr], past: Expr, target: Pointer
    ) -> None:
        """A new row, by its batch, head and position: turned, and if it is a query, scaled."""
        b, rotary = self.b, None if side == "values" else self.heads.rotary
        source, (batch, _, row) = self.fresh(side, *place), place
        factor, half = self.heads.scale if side == "queries" else 1, rotary.half if rotary else 0

        def store(column: Expr, value: Expr, mask: Expr) -> None:
            value = value if factor == 1 else value * splat(b, factor)
            (target + column).store(converted(value, target.dtype), mask)

        if rotary:
            second = 0 if rotary.is_tabled else half
            own = past + row if rotary.is_tabled else batch * self._angle_rows + row
            cos, sin = (b.tensor(name).at(own * (half + second)) for name in ("cos", "sin"))
            for i, mask in b.vectors(half):
                x, y = ((source + i + offset).load(mask) for offset in (0, half))
                store(i, x * (cos + i).load(mask) - y * (sin + i).load(mask), mask)
                turned = x * (sin + second + i).load(mask)
                store(half + i, fma(b, y, (cos + second + i).load(mask), turned), mask)
        size = self.heads.value_size if side == "values" else self.heads.key_size
        for i, mask in b.vectors(size - 2 * half) if size > 2 * half else ():
            store(2 * half + i, (source + 2 * half + i).load(mask), mask)

    def zero_spare_rows(self, side: str, batch: Expr, group: Expr, length: Expr) -> None:
        """As the host does, in a buffer that it has not been given."""
        if self.heads.cache != "buffer":
            return
        b, vectors = self.b, self.heads.size(side) // self.b.lanes
        present = self.cached("present", side, batch, group)
        with b.when(self.is_moved(side)), b.loop(length * vectors, self.room * vectors) as i:
            (present + i * b.lanes).store(converted(splat(b, 0.0), present.dtype))

    def exponentiate(
        self, scores: Pointer, place: list[Expr], count: Expr, padded: Expr
    ) -> tuple[Expr, Expr]:
        """Turns a query's products with `count` keys, from a place on, into their weights.

        Zeros follow up to `padded`. Gives the shift of the exponents, and the weights' total.
        """
        b, operands = self.b, self.scoring.rows(place)

        def score(column: Expr, mask: Expr) -> Expr:
            value = self.scoring.apply((scores + column).load(), operands, column, mask)
            value = value if mask is None else select(b, mask, value, -math.inf)
            (scores + column).store(value)
            return value

        def weight(vector: Expr) -> Expr:
            own = scores + vector * b.lanes
            own.store(value := exp_of_negative(b, b.let(own.load() - shift)))
            return value

        combine: Callable[[Expr, Expr], Expr] = partial(larger, b)
        shift = peak(b, reduced(b, starmap(score, b.vectors(count, WAYS)), combine, LOWEST))
        vectors = b.let(divide_up(count, b.lanes))
        weights = total(b, summed(b, vectors, weight))
        with b.loop(vectors, most(vectors, divide_up(index(padded), b.lanes))) as spare:
            (scores + spare * b.lanes).store(splat(b, 0.0))
        return shift, weights

    def reciprocal(self, weights: Expr) -> Expr:
        """Of a query's total, in every lane. Declines NaN."""
        b = self.b
        b.require(b.any_lane(weights >= splat(b, 0.0)))
        masked = 0.0 if self.heads.zeroes_nan else math.nan
        return select(b, weights > splat(b, 0.0), splat(b, 1.0) / weights, masked)
