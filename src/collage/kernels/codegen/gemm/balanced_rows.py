"""Prepares the rows for `PairedUnit` in each call, as `balance.py` has done for the weights.

The tensor `balance` holds the step of each plane's depths, which the weights were divided by.
The rows are packed as [plane][tile][vector of depths][row][lane], so that a tile reads one stream.
Their depth is a whole number of vectors.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from collage.kernels.codegen.builder import Builder, Expr, Pointer, divide_up, least
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.rounding import Read, row_reader
from collage.kernels.codegen.gemm.units import PairedUnit, Tile
from collage.kernels.codegen.vector import (
    bits_of,
    first_lane,
    fma,
    from_bits,
    integers,
    larger,
    peak,
    shuffle,
    splat,
    total,
    unary,
)
from collage.kernels.sizes import round_up

_LEAST_NORMAL = 2.0**-126
_SQUARES = 1e-25, 1e36  # Below this range they may have underflowed. Above it a call is declined.


def balanced_rows(b: Builder, tile: Tile, rows: Rows, is_new: Expr) -> Rows:
    """They are kept for the next task, which balances them again only if `is_new` holds."""
    most, packed = round_up(rows.most, tile.rows), _room_for(b, tile, rows)
    steps, offsets = (b.allocate("float32", rows.planes * most) for _ in range(2))
    with (
        nullcontext() if is_new is None else b.when(is_new),
        b.loop(rows.planes) as plane,
        b.loop(divide_up(rows.count, tile.rows)) as group,
    ):
        own = [b.let(group * tile.rows + i) for i in range(tile.rows)]
        if packed is not rows:  # Spare rows repeat the last one.
            own = [b.let(least(row, rows.count - 1)) for row in own]
        reads = [row_reader(b, tile, rows, plane, row) for row in own]
        target = packed.plane(plane).at(group * packed.tile_stride)
        depth_steps = b.tensor("balance").at((rows.first_weights + plane) * rows.depth)
        sizes = _copy(b, reads, rows.depth, depth_steps, target)
        products = _scale(b, target, rows.depth, sizes)
        for i, (size, product) in enumerate(zip(sizes, products, strict=True)):
            place = plane * most + group * tile.rows + i
            steps[place], offsets[place] = first_lane(b, size), first_lane(b, product) * -1.0
    return replace(
        packed,
        steps=lambda plane: steps + plane * most,
        offsets=lambda plane: offsets + plane * most,
    )


def _room_for(b: Builder, tile: Tile, rows: Rows) -> Rows:
    """Rows that a source has packed so are balanced where they lie."""
    if rows.edge == "padded":
        return rows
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


def _copy(
    b: Builder, reads: Sequence[Read], depth: int, depth_steps: Pointer, tile: Pointer
) -> list[Expr]:
    """Moves the depths' steps into a tile's rows. Gives the rows' own steps, and 0 for zeros."""
    squares = [b.variable(splat(b, 0.0)) for _ in reads]
    for place, _ in b.vectors(depth):
        factors = (depth_steps + place).load()
        for row, (read, own) in enumerate(zip(reads, squares, strict=True)):
            x = b.let(read(place, None) * factors)
            (tile + place * len(reads) + row * b.lanes).store(x)
            own.set(fma(b, x, x, own.get()))
    steps = []
    for row, own in enumerate(squares):
        whole = total(b, own.get())
        b.require(first_lane(b, whole) < _SQUARES[1])
        size = b.variable(unary(b, "sqrt", whole * splat(b, 2 / depth)))
        with b.when(first_lane(b, whole) < _SQUARES[0]):
            for place, _ in b.vectors(depth):
                x = (tile + place * len(reads) + row * b.lanes).load()
                size.set(larger(b, size.get(), unary(b, "fabs", x)))
            size.set(peak(b, size.get()))
        steps.append(from_bits(b, bits_of(b, size.get()) & integers(b, -1 << 23)))
    return steps


def _scale(b: Builder, tile: Pointer, depth: int, steps: Sequence[Expr]) -> list[Expr]:
    """Divides a tile's rows by their steps. Gives the sum of each row's own products."""
    factors = [b.let(splat(b, 1.0) / larger(b, _LEAST_NORMAL, step)) for step in steps]
    sums, lanes = [b.variable(splat(b, 0.0)) for _ in steps], range(b.lanes)
    for place, _ in b.vectors(depth):
        for row, (factor, own) in enumerate(zip(factors, sums, strict=True)):
            vector = tile + place * len(steps) + row * b.lanes
            vector.store(x := b.let(vector.load() * factor))
            own.set(fma(b, x, shuffle(b, [x], [lane ^ 1 for lane in lanes]), own.get()))
    firsts = [b.lanes if lane % PairedUnit.depth_step else lane for lane in lanes]
    return [total(b, shuffle(b, [own.get(), splat(b, 0.0)], firsts)) for own in sums]
