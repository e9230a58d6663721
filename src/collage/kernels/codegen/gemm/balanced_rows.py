"""Prepares the rows for `PairedUnit` in each call, as `balance.py` has done for the weights.

The tensor `balance` holds the step of each plane's depths, which the weights were divided by.
A product without weights has none.
Rows that a source has packed are balanced where they lie. Others are copied as
[plane][tile][vector of depths][row][lane], so that a tile reads one stream. Their depth is a whole
number of vectors. What belongs to a tile's rows is worked out in one vector, a lane for each.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from collage.kernels.codegen.builder import Builder, Variable
from collage.kernels.codegen.gemm.operands import Panels, Rows
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.rounding import Read, row_reader
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr, divide_up, equal, least, negated, remainder
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    across_each,
    bits_of,
    fma,
    from_bits,
    integers,
    larger,
    reduced,
    select,
    shuffle,
    splat,
    sum_of_squares,
    summed,
    unary,
)
from collage.kernels.program import WAYS
from collage.kernels.sizes import round_up

_LEAST_NORMAL = 2.0**-126
_SQUARES = 1e-25, 1e36  # Below this range they may have underflowed. Above it a call is declined.


def balanced_rows(b: Builder, unit: PairedUnit, tile: Tile, rows: Rows, is_new: Expr) -> Rows:
    """They are kept for the next task, which balances them again only if `is_new` holds."""
    most, packed = round_up(rows.most, tile.rows), _room_for(b, tile, rows)
    steps, *offsets = (
        b.allocate("float32", rows.planes * most + b.lanes) for _ in range(1 + len(unit.pairs))
    )
    with (
        nullcontext() if is_new is None else b.when(is_new),
        b.loop(rows.planes) as plane,
        b.loop(divide_up(rows.count, tile.rows)) as group,
    ):
        own = [b.let(group * tile.rows + i) for i in range(tile.rows)]
        if rows.edge != "padded":  # Spare rows repeat the last one.
            own = [b.let(least(row, rows.count - 1)) for row in own]
        reads = [row_reader(b, tile, rows, plane, row) for row in own]
        if packed.edge == "padded":
            start = packed.plane(plane).at(group * packed.tile_stride)
            targets = [start + i * packed.stride for i in range(tile.rows)]
        else:
            targets = [packed.plane(plane).at(row * packed.stride) for row in own]
        tiled = _TileOfRows(b, targets, rows.depth, packed.run_stride // b.lanes)
        first = (rows.first_weights + plane) * rows.depth
        depth_steps = b.tensor("balance").at(first) if b.has("balance") else None
        sizes = _steps(b, tiled.fill(reads, depth_steps), rows.depth, tiled.peaks)
        (steps + plane * most + group * tile.rows).store(sizes)
        for target, products in zip(offsets, tiled.scale(unit, sizes), strict=True):
            (target + plane * most + group * tile.rows).store(products * splat(b, -1.0))
    return replace(
        packed,
        steps=lambda plane: steps + plane * most,
        offsets=lambda plane: [own + plane * most for own in offsets],
    )


def balanced_panels(
    b: Builder, unit: PairedUnit, panels: Panels, most: Expr, is_new: Expr
) -> Panels:
    """Likewise and in place, where the weights are the rows. There are up to `most` panels."""
    depth, width = panels.depth, panels.vectors * b.lanes
    facts = b.allocate("float32", most * COLUMN_FACTS * width)
    with b.when(is_new), b.loop(panels.count) as panel, b.loop(panels.vectors) as vector:
        start = panels.start.at(panel * depth * width + vector * b.lanes)

        def weighted(line: Expr) -> Expr:
            x = (start + line * width).load()
            return b.let(x * splat(b, b.tensor("balance")[line]) if b.has("balance") else x)

        def peaks() -> Expr:
            sizes = (unary(b, "fabs", weighted(line)) for line in b.unrolled(depth, WAYS))
            return reduced(b, sizes, tirx.Max, 0.0)

        squares = summed(b, depth, lambda line: sum_of_squares(b, [weighted(line)]))
        inverses = _inverses(b, steps := _steps(b, squares, depth, peaks))
        products = b.variable(splat(b, 0.0))
        with b.loop(depth // unit.depth_step) as run:
            lines = [run * unit.depth_step + i for i in range(unit.depth_step)]
            values = [b.let(weighted(line) * inverses) for line in lines]
            for line, x in zip(lines, values, strict=True):
                (start + line * width).store(x)
            for turn, pairs in enumerate(unit.pairs):
                with b.when(equal(remainder(vector, len(unit.pairs)), turn)):
                    own = reduce(add, (values[i] * values[i + 1] for i in pairs))
                    products.set(products.get() - own)
        for number, fact in enumerate([steps, products.get(), splat(b, 0.0)]):
            (facts + (panel * COLUMN_FACTS + number) * width + vector * b.lanes).store(fact)
    return replace(panels, scales=facts)


def _steps(b: Builder, squares: Expr, depth: int, peaks: Callable[[], Expr]) -> Expr:
    """Powers of two, and 0 where all is zero."""
    b.require(negated(b.any_lane(negated(squares < splat(b, _SQUARES[1])))))
    sizes = b.variable(unary(b, "sqrt", squares * splat(b, 2 / depth)))
    with b.when(b.any_lane(is_tiny := b.let(squares < splat(b, _SQUARES[0])))):
        sizes.set(select(b, is_tiny, peaks(), sizes.get()))
    return from_bits(b, bits_of(b, sizes.get()) & integers(b, -1 << 23))


def _inverses(b: Builder, steps: Expr) -> Expr:
    return b.let(splat(b, 1.0) / larger(b, _LEAST_NORMAL, steps))


def _room_for(b: Builder, tile: Tile, rows: Rows) -> Rows:
    if rows.is_packed:
        return rows if rows.run else replace(rows, run=b.lanes, run_stride=b.lanes)
    words = round_up(rows.most, tile.rows) * rows.depth
    floats = b.allocate("float32", rows.planes * words)
    return replace(
        rows,
        plane=lambda plane: floats + plane * words,
        stride=b.lanes,
        run=b.lanes,
        run_stride=tile.rows * b.lanes,
        edge="padded",
        tile_stride=tile.rows * rows.depth,
        is_far=False,
        start=None,
    )


@dataclass(frozen=True)
class _TileOfRows:
    """Two of them may be the same, so all are read before any is written."""

    b: Builder
    starts: Sequence[Pointer]
    depth: int
    spacing: int  # of a row's vectors, in vectors

    def fill(self, reads: Sequence[Read], depth_steps: Pointer | None) -> Expr:
        """Moves the depths' steps into the rows. Gives the sums of their squares."""
        b, squares = self.b, self._zeros()
        for depth, _ in b.vectors(self.depth):
            factors = (depth_steps + depth).load() if depth_steps else splat(b, 1.0)
            values = [b.let(read(depth, None) * factors) for read in reads]
            for place, x, own in zip(self._at(depth), values, squares, strict=True):
                place.store(x)
                own.set(fma(b, x, x, own.get()))
        return across_each(b, [own.get() for own in squares], tirx.Add)

    def peaks(self) -> Expr:
        b, peaks = self.b, self._zeros()
        for depth, _ in b.vectors(self.depth):
            for place, own in zip(self._at(depth), peaks, strict=True):
                own.set(larger(b, own.get(), unary(b, "fabs", place.load())))
        return across_each(b, [own.get() for own in peaks], tirx.Max)

    def scale(self, unit: PairedUnit, steps: Expr) -> Iterator[Expr]:
        """Divides the rows by their steps. Gives the sums of their own products, for each set."""
        b, lanes, sums = self.b, range(self.b.lanes), self._zeros()
        inverses = _inverses(b, steps)
        factors = [shuffle(b, [inverses], [row] * b.lanes) for row in range(len(sums))]
        for depth, _ in b.vectors(self.depth):
            places = self._at(depth)
            values = [b.let(own.load() * f) for own, f in zip(places, factors, strict=True)]
            for place, x, own in zip(places, values, sums, strict=True):
                place.store(x)
                following = shuffle(b, [x], [(lane + 1) % b.lanes for lane in lanes])
                own.set(fma(b, x, following, own.get()))
        for pairs in unit.pairs:
            firsts = [lane if lane % unit.depth_step in pairs else b.lanes for lane in lanes]
            products = [shuffle(b, [own.get(), splat(b, 0.0)], firsts) for own in sums]
            yield across_each(b, products, tirx.Add)

    def _at(self, depth: Expr) -> list[Pointer]:
        return [start + depth * self.spacing for start in self.starts]

    def _zeros(self) -> list[Variable]:
        return [self.b.variable(splat(self.b, 0.0)) for _ in self.starts]
