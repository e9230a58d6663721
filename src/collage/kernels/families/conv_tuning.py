"""The convolution's knobs, and a rough count of cycles that picks the few worth measuring.

- `algorithm`: `winograd`, or `lines` where nothing is transformed and the input is rounded once.
  A first layer may also be `direct`, with the knobs of a direct product. So may a 2-D layer with
  few filters, which has `blocked` too. A lone filter may be `planar`, with no further knobs.
- `micro_kernel`, `rows`, `vectors`: a row of the table, and its tile.
- `tile`: Winograd's outputs and taps on each axis, such as `4/3,4/3`. `1/1` transforms nothing.
- `late`: defer the filters' transform along the last axis to run time.
- `units`: how much of the output one block holds.
- `blocked`: 1 to work in the host's blocked layout, and 2 only to read it, for too few filters.
- `rung`, `conditioned`: the precision if it is lowered, and whether the rows are conditioned.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import gcd, prod
from operator import itemgetter

from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.lines import (
    FEWEST_LINES,
    can_round_lines,
    pixel_depth,
    shares_lines,
    spare_rows,
)
from collage.kernels.codegen.conv.winograd import Winograd
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.table import FLOAT32, PAIRED, micro_kernels
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.window import Window
from collage.kernels.families.tuning import (
    core_knobs,
    direct_tile,
    rungs_for,
    tile_of,
    with_other_micro_kernels,
)
from collage.kernels.family import Knobs
from collage.kernels.sizes import ceil_div, round_up
from collage.plan.machine import Isa
from collage.plan.plan import Shape

INPUT_ALONE = 2  # of the knob `blocked`

# Rounding error grows with a tile's positions, on one axis and in all.
_LARGEST_AXIS = 11
_LARGEST_COARSE_AXIS = 4  # for a micro-kernel that rounds more coarsely than float32
# For a rung, the most positions of a quick tile and of an exact one: under this error, and over it.
_FINE_RUNG, _RUNG_POSITIONS = 2e3, (((8, 36), (4, 16)), ((4, 16), (1, 1)))
_MOST_POSITIONS = (11, 64, 216)  # by the number of transformed axes
_ANY_TILE = {"late": 0, "rows": 1, "vectors": 1, "units": 1}  # where only the axes count
_BLOCK_FLOATS = 80_000  # of transformed inputs, which should stay in the second-level cache
_FILTERS_TO_PAIR = 96
_DIRECT_FILTERS, _DIRECT_PLAIN_COLUMNS = 48, 16  # at most, for a blocked output and a plain one
_DIRECT_RUN = 8  # pixels for each lane
_STREAMED_FLOATS = 0.9  # that a core reads from memory in a cycle
_FREE_WEIGHT_FLOATS = 1_500_000  # Beyond this, transformed weights may only double in size.


@dataclass(frozen=True)
class Problem:
    windows: tuple[Window, ...]
    groups: int
    channels: int  # of a group
    filters: int
    output: Shape

    @property
    def columns(self) -> int:
        """The sums for each computed pixel: every filter at every phase of a transposed stride."""
        return self.filters * prod(window.stride for window in self.windows if window.transposed)

    @property
    def gains_by_winograd(self) -> bool:
        """Much, that is. A stride leaves each of its phases only some of the taps."""
        return any(window.taps > 2 * window.stride for window in self.windows)

    @property
    def makes_squares(self) -> bool:
        """Whether it is transposed, and each output has just one pixel of the input."""
        return all(w.transposed and w.taps == w.stride and w.pads == (0, 0) for w in self.windows)

    def merged_groups(self, lanes: int) -> int:
        """Groups narrower than a vector are merged, with zeros between them."""
        return gcd(self.groups, lanes // gcd(lanes, self.channels, self.filters))

    def layout(self, knobs: Knobs, lanes: int) -> Layout:
        transforms = (Winograd(*map(int, part.split("/"))) for part in knobs["tile"].split(","))
        merged = self.merged_groups(lanes)
        return Layout(
            tuple(map(Axis, self.windows, transforms)),
            self.groups // merged,
            self.channels * merged,
            self.filters * merged,
            lanes,
            tile_of(knobs),
            knobs["units"],
            bool(knobs["late"]),
        )


@cache
def promising(problem: Problem, isa: Isa, threads: int) -> list[Knobs]:
    """The best few tilings, then the best one with other blocks; and other micro-kernels."""

    def ranked_for(micro_kernel: MicroKernel) -> list[tuple[float, Knobs]]:
        largest = (_LARGEST_AXIS, 9, 7)[len(problem.windows) - 1]
        largest = largest if micro_kernel.error <= 1 else _LARGEST_COARSE_AXIS
        return sorted(_choices(problem, micro_kernel, isa, threads, largest), key=itemgetter(0))

    ranked = ranked_for(FLOAT32)
    best_cycles, best = ranked[0]
    tilings: dict[tuple[str, int], Knobs] = {}
    for cycles, knobs in ranked:
        if cycles < 1.35 * best_cycles:
            tilings.setdefault((knobs["tile"], knobs["late"]), knobs)
    layout = problem.layout(best, isa.lanes)
    others = [
        {**best, "units": _block_units(problem, layout, _BLOCK_FLOATS * n // 2)} for n in (1, 4)
    ]
    chosen = [*list(tilings.values())[:4], *others]
    chosen = [knobs for position, knobs in enumerate(chosen) if knobs not in chosen[:position]]
    size, paired = _size(problem, isa), micro_kernels(isa).get(PAIRED.name)
    # On narrower vectors, pairing saves less than preparing these shallow rows costs.
    if paired and isa.lanes == 16 and problem.groups == 1 and problem.filters >= _FILTERS_TO_PAIR:
        cycles, knobs = ranked_for(paired)[0]
        chosen[1:1] = [knobs] * (cycles < best_cycles)
    return with_other_micro_kernels(chosen, lambda micro: ranked_for(micro)[0][1], size, isa)


def promising_direct(problem: Problem, blocked_filters: int, isa: Isa) -> list[Knobs]:
    """Over blocks, where the filters are too few to pay for transforming or packing the input."""
    columns = blocked_filters or round_up(problem.columns, isa.lanes)
    if columns > (_DIRECT_FILTERS if blocked_filters else _DIRECT_PLAIN_COLUMNS):
        return []
    if blocked_filters and problem.gains_by_winograd:
        return []
    widths = range(1, 5) if blocked_filters else [columns // isa.lanes]
    pixels = problem.output[-1]
    if blocked_filters and problem.makes_squares:
        columns *= prod(window.stride for window in problem.windows)
        pixels //= problem.windows[-1].stride
    tile = direct_tile(columns, pixels, isa, widths)
    own = {
        "block": round_up(_DIRECT_RUN * isa.lanes, tile.rows),
        "blocked": 1 if blocked_filters else INPUT_ALONE,
    }
    return [{**core_knobs("direct", FLOAT32, tile), **own}]


@cache
def promising_rungs(problem: Problem, isa: Isa, threads: int) -> list[Knobs]:
    """The error grows with Winograd's tile, so each tile counts as a rung of its own."""
    found: list[Knobs] = []
    rungs = rungs_for(_size(problem, isa), isa)
    for micro in rungs:
        for most in _rung_positions(problem, micro, rungs, isa):
            knobs = dict(min(_choices(problem, micro, isa, threads, *most), key=itemgetter(0))[1])
            layout = problem.layout(knobs, isa.lanes)
            knobs["rung"] += f" in Winograd {knobs['tile']}" * bool(layout.transformed_axes)
            smaller = {**knobs, "units": _units(problem, layout, micro, _BLOCK_FLOATS // 2)}
            found += [knobs] if micro.is_matrix else [knobs, smaller]
    return found


def _rung_positions(
    problem: Problem, micro: MicroKernel, rungs: Sequence[MicroKernel], isa: Isa
) -> Sequence[tuple[int, int]]:
    """A matrix unit gains nothing by transforms, and beats a vector unit's exact tile."""
    quick, exact = _RUNG_POSITIONS[micro.error > _FINE_RUNG]
    if not any(row.is_matrix for row in rungs):
        return quick, exact
    plain = problem.layout(
        {"tile": ",".join(["1/1"] * len(problem.windows)), **_ANY_TILE}, isa.lanes
    )
    return [(1, 1) if micro.is_matrix and can_round_lines(plain, micro) else quick]


def _size(problem: Problem, isa: Isa) -> Size:
    pixels, merged = problem.output[0] * prod(problem.output[2:]), problem.merged_groups(isa.lanes)
    depth = problem.channels * merged * prod(window.taps_a_phase for window in problem.windows)
    return Size(pixels, pixels, depth, problem.filters * merged)


def _transforms(window: Window, outputs: int, largest: int) -> Iterator[str]:
    yield "1/1"
    taps = window.taps_a_phase
    if taps > 1 and (window.stride == 1 or window.dilation == 1):
        for length in {-(-taps // pieces) for pieces in (1, 2, 3, -(-taps // 6))} - {1}:
            for size in range(length + 1, largest + 1):
                if size - length < outputs + 1:
                    yield f"{size - length + 1}/{length}"


def _choices(
    problem: Problem,
    micro_kernel: MicroKernel,
    isa: Isa,
    threads: int,
    largest: int,
    most_positions: int = max(_MOST_POSITIONS),
) -> Iterator[tuple[float, Knobs]]:
    """With up to `largest` positions on an axis."""
    taps = prod(window.taps for window in problem.windows)
    raw = problem.channels * problem.filters * problem.groups * taps
    tiles = micro_kernel.unit.tiles(isa)
    if micro_kernel.is_paired:  # Tall tiles wait for their rows.
        tiles = [tile for tile in tiles if tile.vectors > 2]
    if problem.filters * problem.merged_groups(isa.lanes) <= isa.lanes:
        tiles = [Tile(round_up(10, micro_kernel.unit.row_step), 1), *tiles]
    axes = zip(problem.windows, problem.output[2:], strict=True)
    for parts in product(*(sorted(_transforms(window, size, largest)) for window, size in axes)):
        knobs = {"tile": ",".join(parts), **_ANY_TILE}
        base = problem.layout(knobs, isa.lanes)
        if base.positions > min(_MOST_POSITIONS[base.transformed_axes - 1], most_positions):
            continue
        can_defer = parts[-1] != "1/1" and micro_kernel == FLOAT32
        for deferred, tile in product(range(1 + can_defer), tiles):
            layout = replace(base, defers_filters=bool(deferred), tile=tile)
            stored = layout.weight_words * _narrowing(micro_kernel)
            if base.transformed_axes and stored > max(2.2 * raw, _FREE_WEIGHT_FLOATS):
                continue
            blocks = 2 if micro_kernel.is_matrix else 1
            units = _units(problem, layout, micro_kernel, blocks * _BLOCK_FLOATS)
            cycles = _cycles(problem, replace(layout, units=units), micro_kernel, threads)
            algorithm = "lines" if can_round_lines(layout, micro_kernel) else "winograd"
            core = core_knobs(algorithm, micro_kernel, tile)
            yield cycles, {**knobs, **core, "late": deferred, "units": units}


def _narrowing(micro_kernel: MicroKernel) -> float:
    """The size of a rung's packed weights over that of floats."""
    return micro_kernel.weight_bytes / 4 if micro_kernel.rung else 1


def _grid(problem: Problem, axes: Sequence[Axis]) -> list[int]:
    """The batch, the tiles on the outer axes, and the units on the last."""
    sizes = zip(axes, problem.output[2:], strict=True)
    units = [-(-(size + axis.cropped) // (axis.unit * axis.phases)) for axis, size in sizes]
    tiles = [count * axis.interleaved for count, axis in zip(units, axes[:-1], strict=False)]
    return [problem.output[0], *tiles, units[-1]]


def _units(problem: Problem, layout: Layout, micro: MicroKernel, floats: int) -> int:
    if not can_round_lines(layout, micro):
        return _block_units(problem, layout, floats)
    *_, height, width = _grid(problem, layout.axes)
    steps = prod(axis.step for axis in layout.axes[-1 - shares_lines(layout, micro) :])
    rows = min(max(floats // (pixel_depth(layout, micro) * steps), 96), floats // 300)
    pitch = width + spare_rows(layout, micro)
    if not layout.outer or 2 * pitch > rows:
        return round_up(rows, layout.tile.rows)
    blocks = ceil_div(height, max(rows // pitch, FEWEST_LINES))
    return max(ceil_div(height, blocks), FEWEST_LINES) * pitch


def _block_units(problem: Problem, layout: Layout, floats: int) -> int:
    # Each block reads all the weights, so large ones need more tiles to be worth the wait.
    fewest = floats // (2500 if layout.weight_words > 500_000 or layout.defers_filters else 6000)
    fitting = floats // (layout.positions * (layout.depth + layout.chunk_columns))
    tiles = round_up(min(max(fitting, fewest), floats // 600), layout.tile.rows)
    units = max(1, tiles // layout.last.interleaved)
    all_units = max(1, prod(_grid(problem, layout.axes)))
    if all_units > 8 * units or len(layout.axes) == 1:  # The length of a sequence changes.
        return units
    return -(-all_units // max(1, round(all_units / units)))


def _cycles(problem: Problem, layout: Layout, micro_kernel: MicroKernel, threads: int) -> float:
    last, grid = layout.last, _grid(problem, layout.axes)
    units = max(1, prod(grid))
    tiles, blocks = units * last.interleaved, -(-units // layout.units)
    groups_of_rows = -(-tiles // (blocks * layout.tile.rows))
    # Two multipliers of latency four are busy only with eight sums in flight.
    step = max(tiles / blocks / groups_of_rows * layout.tile.vectors, 8.5) / 2
    panels = layout.positions * layout.chunks * layout.chunk_vectors // layout.tile.vectors
    calls = blocks * groups_of_rows * panels * (layout.depth // layout.depth_block)
    padding = micro_kernel.words(layout.depth) * micro_kernel.per_word / layout.depth
    multiplying = calls * (step * layout.depth_block * padding / micro_kernel.speed + 35)
    if layout.defers_filters:
        multiplying += (
            blocks * panels * layout.depth * layout.tile.vectors * (0.9 + last.transform.taps / 8)
        )
    waiting = layout.weight_words * _narrowing(micro_kernel) / layout.groups / _STREAMED_FLOATS

    def per_value(axes: Sequence[Axis]) -> float:
        return sum(0.8 + axis.transform.size / 8 for axis in axes if axis.transform.size > 1)

    runs = units / min(grid[-1], layout.units)
    staged = runs * layout.outer_positions * (last.span(min(grid[-1], layout.units)) + 12)
    along_last = tiles * layout.positions * (1 + per_value([last]))
    inputs = staged * (2 + per_value(layout.outer)) + along_last * len(last.offsets)
    rounded = tiles * layout.positions * len(last.offsets)
    if can_round_lines(layout, micro_kernel):  # The taps are read where they lie.
        rounded = staged * pixel_depth(layout, micro_kernel) / layout.source_pitch
        inputs = 2 * rounded
    if scaling := micro_kernel.scaling:  # Each row is gauged and rounded.
        inputs += rounded * (3 + 6 * scaling.wants_conditioning + 20 * layout.lanes / layout.depth)
    elif micro_kernel.rounds_rows:
        inputs += rounded * 3 * micro_kernel.unit.parts
    inputs *= -(-layout.sources // layout.lanes) * (
        threads if blocks * layout.groups < threads else 1
    )
    columns = (units * last.unit * last.phases + 12 * runs) * layout.outer_positions
    outputs = layout.slots * (along_last * last.phases + columns * (1 + per_value(layout.outer)))
    return float(max(multiplying, waiting) + 0.25 * min(multiplying, waiting) + inputs + outputs)
