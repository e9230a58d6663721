"""Rounds floats, in each call, to the words that a micro-kernel multiplies.

That is always done to the rows, and to the right matrix where it is not constant.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.gauge import Gauge
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS, MOST_DEPTH, RUN, rotation
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, index, least
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import fma, hadamard, splat, unary
from collage.kernels.sizes import LINE, round_up

Read = Callable[[Expr, Expr], Expr]  # a row's vector at a depth, under a mask

_STAGED_FLOATS = 4096  # which stay in the first-level cache until they are rounded
_ROWS_AHEAD = 3  # that are prefetched


def room_for_rounded(
    b: Builder, micro: MicroKernel, count: Expr, most: int, depth: Expr, planes: int = 1
) -> Rows:
    """For up to `most` rows of `depth` floats."""
    unit, group = micro.unit, _depths_at_once(b, micro)
    part_words = divide_up(depth, group) * (group // micro.per_word)
    height = round_up(most, unit.row_step)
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
    with nullcontext() if is_new is None else b.when(is_new), b.loop(rows.planes) as plane:

        def round_(row: Expr, read: Read, factor: Expr) -> None:
            target = codes.plane(plane).at(row * codes.stride)
            round_row(b, micro, read, rows.depth, factor, target, codes.part_stride)

        read = partial(row_reader, b, tile, rows, plane)
        if codes.steps:
            _scale_rows(b, row_gauge(b, micro), rows, read, codes.steps(plane), round_)
        else:
            with b.loop(rows.count) as row:
                round_(row, read(row), None)
    may_be_few = rows.may_be_few and micro.unit.row_step == 1
    return replace(codes, first_weights=rows.first_weights, may_be_few=may_be_few)


def _scale_rows(
    b: Builder,
    gauge: Gauge,
    rows: Rows,
    read: Callable[[Expr], Read],
    steps: Pointer,
    round_: Callable[[Expr, Read, Expr], None],
) -> None:
    """Gauges a few rows, and then rounds them."""
    depth, factors = rows.depth, b.allocate("float32", b.lanes)
    most = min(b.lanes, 1 + _STAGED_FLOATS // depth) if isinstance(depth, int) else b.lanes // 4
    staged = b.allocate("float32", most * depth) if b.has("conditioning") else None
    with b.loop(b.lanes) as lane:
        gauge.end_row(lane)
    with b.loop(divide_up(rows.count, most)) as group:
        first, count = b.let(group * most), b.let(least(most, rows.count - group * most))
        with b.loop(count) as i:
            gauge_row(b, gauge, read(first + i), depth, staged and staged.at(i * depth))
            gauge.end_row(i)
        (steps + first).store(own := gauge.steps_of_rows(), b.mask(0, count))
        factors.store(splat(b, 1.0) / own)
        with b.loop(count) as i:
            again = reader(staged.at(i * depth)) if staged else read(first + i)
            round_(first + i, again, b.let(splat(b, factors[i])))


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
            step = gauge.steps_of_lanes()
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
            own = vectors[i : i + micro.per_word]
            place = divide(first + i * b.lanes, micro.per_word)
            for part, codes in enumerate(micro.rounded_rows(b, own, factor)):
                (target + place + part * part_stride).store(codes)


def gauge_row(b: Builder, gauge: Gauge, read: Read, depth: Expr, target: Pointer | None) -> None:
    """If the kernel has the tensor `conditioning`, it is conditioned into `target` first."""
    if target and b.has("conditioning"):
        table, (size, distance) = b.tensor("conditioning"), rotation(depth, b.lanes)
        for first, vectors in _groups(b, read, depth, size * distance):
            places = [first + i * b.lanes for i in range(len(vectors))]
            centred = [
                fma(b, vector, (table + 2 * place).load(), (table + 2 * place + b.lanes).load())
                for vector, place in zip(vectors, places, strict=True)
            ]
            rotated = hadamard(b, centred, distance)
            for vector, place in zip(rotated, places, strict=True):
                (target + place).store(vector)
            if not gauge.needs_runs:
                gauge.add(rotated)
        if not gauge.needs_runs:
            return
        read = reader(target)
    for _, vectors in _groups(b, read, depth, RUN):
        gauge.add(vectors)


def row_gauge(b: Builder, micro: MicroKernel) -> Gauge:
    assert micro.scaling and micro.scaling.rows
    return Gauge(b, micro.scaling.rows)
