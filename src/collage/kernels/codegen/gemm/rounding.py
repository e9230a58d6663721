"""Rounds floats, in each call, to the words that a micro-kernel multiplies.

That is always done to the rows, and to the right matrix where it is not constant.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from math import inf

from collage.kernels.codegen.builder import (
    Builder,
    Expr,
    Pointer,
    choose,
    divide,
    divide_up,
    index,
    negated,
)
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows
from collage.kernels.codegen.gemm.scaling import (
    COLUMN_FACTS,
    LEAST_STEP,
    MOST_DEPTH,
    RUN,
    Limits,
    rotation,
)
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    across,
    bits_of,
    first_lane,
    fma,
    from_bits,
    hadamard,
    integers,
    larger,
    peak,
    shuffle,
    splat,
    sum_of_squares,
    total,
    unary,
)
from collage.kernels.sizes import LINE, round_up

Read = Callable[[Expr, Expr], Expr]  # a row's vector at a depth, under a mask

_LARGEST_STEP = 1e30
_ROWS_AHEAD = 3  # that are prefetched


def room_for_rounded(
    b: Builder, micro: MicroKernel, count: Expr, most: int, depth: Expr, planes: int = 1
) -> Rows:
    """For up to `most` rows of `depth` floats."""
    unit, group = micro.unit, _depths_at_once(b, micro)
    part_words, height = (
        divide_up(depth, group) * (group // micro.per_word),
        round_up(most, unit.row_step),
    )
    stride = (divide_up(part_words * unit.parts, 2 * LINE) * 2 + 1) * LINE
    words, steps = b.allocate(micro.rows, planes * height * stride), None
    if micro.scaling:
        b.require(index(depth) <= MOST_DEPTH)
        steps = b.allocate("float32", planes * height)
    return Rows(
        *(lambda plane: words + plane * height * stride, count, most, micro.words(depth), stride),
        planes=planes,
        run=unit.header + unit.depth_step,
        run_stride=unit.depth_step,
        part_stride=part_words,
        steps=(lambda plane: steps + plane * height) if steps else None,
        is_rounded=True,
    )


def rounded_rows(
    b: Builder, micro: MicroKernel, tile: Tile, rows: Rows, is_new: Expr = None
) -> Rows:
    """They are kept for the next task, which rounds them again only if `is_new` holds.

    They are conditioned if the kernel has the tensor `conditioning`.
    """
    if rows.is_rounded or not micro.rounds_rows:
        return rows
    codes = room_for_rounded(b, micro, rows.count, rows.most, rows.depth, rows.planes)
    with (
        nullcontext() if is_new is None else b.when(is_new),
        b.loop(rows.planes) as plane,
        b.loop(rows.count) as row,
    ):
        read, factor = row_reader(b, tile, rows, plane, row), None
        if codes.steps:
            gauge = row_gauge(b, micro)
            if b.has("conditioning"):
                stage(b, read, rows.depth, gauge, staged := b.allocate("float32", rows.depth))
                read = reader(staged)
            else:
                gauge.add_row(read, rows.depth)
            factor = gauge.factor(codes.steps(plane) + row)
        target = codes.plane(plane).at(row * codes.stride)
        round_row(b, micro, read, rows.depth, factor, target, codes.part_stride)
    may_be_few = rows.may_be_few and micro.unit.row_step == 1
    return replace(codes, first_weights=rows.first_weights, may_be_few=may_be_few)


def rounded_panels(
    b: Builder, micro: MicroKernel, floats: Panels, most: Expr, is_new: Expr
) -> Panels:
    """From up to `most` panels of floats. They too are rounded again only if `is_new` holds."""
    if not micro.rounds_rows:
        return floats
    width, depth, parts = floats.vectors * b.lanes, floats.depth, micro.unit.parts
    words = micro.words(depth)
    codes = b.allocate(micro.weights, most * words * parts * width)
    scales = b.allocate("float32", most * COLUMN_FACTS * width) if micro.scaling else None
    with b.when(is_new), b.loop(floats.count) as panel, b.loop(floats.vectors) as vector:
        source, factor = floats.start.at(panel * depth * width + vector * b.lanes), None
        if micro.scaling:
            gauge = Gauge(b, micro.scaling.weights)
            with b.loop(depth) as i:
                gauge.add([(source + i * width).load()])
            step = gauge.step(of_all_lanes=False)
            factor = b.let(splat(b, 1.0) / step)
        target = codes.at(panel * words * parts * width + vector * b.lanes)
        sums = b.variable(splat(b, 0.0))
        with b.loop(words) as word:
            values = []
            for own in (word * micro.per_word + i for i in range(micro.per_word)):
                value = (source + own * width).load(b.mask(0, choose(index(own) < depth, width, 0)))
                values.append(value if factor is None else unary(b, "rint", value * factor))
            sums.set(sum(values, sums.get()))
            micro.put_weights(b, target + word * parts * width, width, values)
        if scales:
            facts = [step, sums.get() * splat(b, -micro.offset), splat(b, 0.0)]
            for number, fact in enumerate(facts):
                (scales + (panel * COLUMN_FACTS + number) * width + vector * b.lanes).store(fact)
    return replace(floats, start=codes, depth=words, scales=scales)


def row_reader(b: Builder, tile: Tile, rows: Rows, plane: Expr, row: Expr) -> Read:
    if rows.start:
        source = rows.start(row)
    elif rows.edge == "padded":
        group, within = b.split(row, [0, tile.rows])
        source = rows.plane(plane).at(within * rows.stride + group * rows.tile_stride)
    else:
        source = rows.plane(plane).at(row * rows.stride)

    def read(depth: Expr, mask: Expr) -> Expr:
        offset = divide(depth, rows.run) * rows.run_stride if rows.run else depth
        if rows.is_far:
            (source + offset + _ROWS_AHEAD * rows.stride).prefetch()
        return (source + offset).load(mask)

    return read


def _groups(b: Builder, read: Read, depth: Expr, size: int) -> Iterator[tuple[Expr, list[Expr]]]:
    """Yields a first depth and `size` values: in a loop, and then filled up with zeros."""
    whole = depth // size if isinstance(depth, int) else b.let(divide(depth, size))
    starts = range(0, size, b.lanes)
    with b.loop(whole) as number:
        yield number * size, [read(number * size + i, None) for i in starts]
    if not isinstance(depth, int) or depth % size:
        with b.when(index(first := whole * size) < depth):
            yield first, [read(first + i, b.mask(0, depth - first - i)) for i in starts]


def reader(start: Pointer) -> Read:
    return lambda depth, mask: (start + depth).load(mask)


def _depths_at_once(b: Builder, micro: MicroKernel) -> int:
    return max(micro.depths_a_run, RUN, micro.per_word * b.lanes)


def round_row(
    b: Builder,
    micro: MicroKernel,
    read: Read,
    depth: Expr,
    factor: Expr,
    target: Pointer,
    part_stride: Expr,
) -> None:
    for first, vectors in _groups(b, read, depth, _depths_at_once(b, micro)):
        for i in range(0, len(vectors), micro.per_word):
            own, place = (
                vectors[i : i + micro.per_word],
                divide(first + i * b.lanes, micro.per_word),
            )
            for part, codes in enumerate(micro.rounded(b, own, micro.rows, factor)):
                (target + place + part * part_stride).store(codes)


def stage(b: Builder, read: Read, depth: int, gauge: "Gauge | None", target: Pointer) -> None:
    """Copies a row of whole vectors, conditioned if the kernel has that tensor, and gauges it."""
    size, distance = rotation(depth, b.lanes)
    for first, vectors in _groups(b, read, depth, size * distance):
        places = [first + i * b.lanes for i in range(len(vectors))]
        if b.has("conditioning"):
            table = b.tensor("conditioning")
            centred = [
                fma(b, vector, (table + 2 * place).load(), (table + 2 * place + b.lanes).load())
                for vector, place in zip(vectors, places, strict=True)
            ]
            vectors = hadamard(b, centred, distance)
        for vector, place in zip(vectors, places, strict=True):
            (target + place).store(vector)
        if gauge and not gauge.needs_runs:
            gauge.add(vectors)
    if gauge and gauge.needs_runs:
        gauge.add_row(reader(target), depth)


def row_gauge(b: Builder, micro: MicroKernel) -> "Gauge":
    assert micro.scaling and micro.scaling.rows
    return Gauge(b, micro.scaling.rows)


class Gauge:
    """Finds the step that keeps the values which it is shown within their limits."""

    def __init__(self, b: Builder, limits: Limits) -> None:
        self.b, self.limits, self.needs_runs = b, limits, limits.half_run_norm < inf
        self.squares, self.half_runs = b.variable(splat(b, 0.0)), b.variable(splat(b, 0.0))
        self.peak = b.variable(integers(b, 0))  # As bits, magnitudes order NaN above all.

    def add(self, vectors: Sequence[Expr]) -> None:
        """Under a limit on half runs, they are one run."""
        b = self.b
        magnitudes = (bits_of(b, unary(b, "fabs", vector)) for vector in vectors)
        self.peak.set(tirx.Max(reduce(tirx.Max, magnitudes), self.peak.get()))
        squares = sum_of_squares(b, vectors)
        self.squares.set(self.squares.get() + squares)
        if self.needs_runs:
            for bit in (bit for bit in (1, 4, 8) if bit < b.lanes):
                squares = b.let(squares + shuffle(b, [squares], [i ^ bit for i in range(b.lanes)]))
            self.half_runs.set(larger(b, self.half_runs.get(), squares))

    def add_row(self, read: Read, depth: Expr) -> None:
        for _, vectors in _groups(self.b, read, depth, RUN):
            self.add(vectors)

    def factor(self, steps: Pointer) -> Expr:
        """What makes codes of the rows that were added. Their step is left in `steps`."""
        step = self.step(of_all_lanes=True)
        steps[0] = first_lane(self.b, step)
        return self.b.let(splat(self.b, 1.0) / step)

    def step(self, *, of_all_lanes: bool) -> Expr:
        """In every lane. Declines what is not finite, and a norm that overflows."""
        b, limits = self.b, self.limits
        peaks, squares, half_runs = self.peak.get(), self.squares.get(), self.half_runs.get()
        if of_all_lanes:
            peaks, squares = across(b, peaks, tirx.Max), total(b, squares)
            half_runs = peak(b, half_runs)
        needs = [
            (unary(b, "sqrt", half_runs), limits.half_run_norm),
            (unary(b, "sqrt", squares), limits.norm),
            (from_bits(b, peaks), limits.peak),
        ]
        steps = (need * splat(b, 1 / limit) for need, limit in needs if limit < inf)
        step = reduce(partial(larger, b), steps, LEAST_STEP)
        if of_all_lanes:
            b.require(first_lane(b, step) < _LARGEST_STEP)
        else:
            b.require(negated(b.any_lane(negated(step < splat(b, _LARGEST_STEP)))))
        return step
