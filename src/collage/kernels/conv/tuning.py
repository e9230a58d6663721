"""The convolution's knobs, and a rough count of cycles that picks the few worth measuring.

- `tile`: Winograd's outputs and taps on each axis, such as `4/3,4/3`. `1/1` is direct.
- `late`: transform the filters along the last axis at run time.
- `rows`, `vectors`: the register tile.
- `units`: how much of the output one block holds.
- `blocked`: work in the host's blocked layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import gcd, prod

from collage.kernels.conv.axis import Axis, Window
from collage.kernels.conv.layout import Layout
from collage.kernels.conv.winograd import Winograd
from collage.kernels.family import Knobs, round_up
from collage.kernels.tile import tile_shapes
from collage.plan.machine import Isa
from collage.plan.plan import Shape

# Rounding error grows with a tile's positions, on one axis and in all.
_LARGEST_AXIS = 11
_MOST_POSITIONS = (11, 64, 216)  # by the number of transformed axes
_BLOCK_FLOATS = 80_000  # of transformed inputs, which should stay in the second-level cache
_STREAMED_FLOATS = 0.9  # that a core reads from memory in a cycle
_FREE_WEIGHT_FLOATS = 1_500_000  # Beyond this, transformed weights may only double in size.


@dataclass(frozen=True)
class Problem:
    windows: tuple[Window, ...]
    groups: int
    channels: int  # of a group
    filters: int
    output: Shape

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
            knobs["rows"],
            knobs["vectors"],
            knobs["units"],
            bool(knobs["late"]),
        )


@cache
def promising(problem: Problem, isa: Isa, threads: int) -> list[Knobs]:
    """The best few tilings, then the best one with other blocks."""
    ranked = sorted(_choices(problem, isa, threads), key=lambda choice: choice[0])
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
    return [knobs for position, knobs in enumerate(chosen) if knobs not in chosen[:position]]


def _transforms(window: Window, outputs: int, rank: int) -> Iterator[str]:
    yield "1/1"
    taps = window.taps_a_phase
    if taps > 1 and (window.stride == 1 or window.dilation == 1):
        for length in {-(-taps // pieces) for pieces in (1, 2, 3, -(-taps // 6))} - {1}:
            for size in range(length + 1, (_LARGEST_AXIS, 9, 7)[rank - 1] + 1):
                if size - length < outputs + 1:
                    yield f"{size - length + 1}/{length}"


def _choices(problem: Problem, isa: Isa, threads: int) -> Iterator[tuple[float, Knobs]]:
    rank = len(problem.windows)
    raw = (
        problem.channels * problem.filters * problem.groups * prod(w.taps for w in problem.windows)
    )
    shapes = tile_shapes(isa)
    if problem.filters * problem.merged_groups(isa.lanes) <= isa.lanes:
        shapes = [(10, 1), *shapes]
    axes = zip(problem.windows, problem.output[2:], strict=True)
    for parts in product(*(sorted(_transforms(window, size, rank)) for window, size in axes)):
        transformed = rank - parts.count("1/1")
        knobs: Knobs = {"tile": ",".join(parts), "late": 0, "rows": 1, "vectors": 1, "units": 1}
        base = problem.layout(knobs, isa.lanes)
        if base.positions > _MOST_POSITIONS[transformed - 1]:
            continue
        for late, (rows, vectors) in product(range(1 + (parts[-1] != "1/1")), shapes):
            layout = replace(base, late=bool(late), rows=rows, vectors=vectors)
            if transformed and layout.weight_floats > max(2.2 * raw, _FREE_WEIGHT_FLOATS):
                continue
            units = _block_units(problem, layout, _BLOCK_FLOATS)
            tuned = {**knobs, "late": late, "rows": rows, "vectors": vectors, "units": units}
            yield _cycles(problem, replace(layout, units=units), threads), tuned


def _grid(problem: Problem, axes: Sequence[Axis]) -> list[int]:
    """The batch, the tiles on the outer axes, and the units on the last."""
    sizes = zip(axes, problem.output[2:], strict=True)
    units = [-(-(size + axis.cropped) // (axis.unit * axis.phases)) for axis, size in sizes]
    tiles = [count * axis.interleaved for count, axis in zip(units, axes[:-1], strict=False)]
    return [problem.output[0], *tiles, units[-1]]


def _block_units(problem: Problem, layout: Layout, floats: int) -> int:
    # Each block reads all the weights, so large ones need more tiles to be worth the wait.
    fewest = floats // (2500 if layout.weight_floats > 500_000 or layout.late else 6000)
    fitting = floats // (layout.positions * (layout.depth + layout.sum_row))
    tiles = round_up(min(max(fitting, fewest), floats // 600), layout.rows)
    units = max(1, tiles // layout.last.interleaved)
    all_units = max(1, prod(_grid(problem, layout.axes)))
    if all_units > 8 * units or len(layout.axes) == 1:  # The length of a sequence changes.
        return units
    return -(-all_units // max(1, round(all_units / units)))


def _cycles(problem: Problem, layout: Layout, threads: int) -> float:
    last, grid = layout.last, _grid(problem, layout.axes)
    units = max(1, prod(grid))
    tiles, blocks = units * last.interleaved, -(-units // layout.units)
    groups_of_rows = -(-tiles // (blocks * layout.rows))
    # Two multipliers of latency four are busy only with eight sums in flight.
    step = max(tiles / blocks / groups_of_rows * layout.vectors, 8.5) / 2
    panels = layout.positions * layout.chunks * layout.chunk_vectors // layout.vectors
    calls = blocks * groups_of_rows * panels * (layout.depth // layout.depth_block)
    multiplying = calls * (step * layout.depth_block + 35)
    if layout.late:
        multiplying += (
            blocks * panels * layout.depth * layout.vectors * (0.9 + last.transform.taps / 8)
        )
    waiting = layout.weight_floats / layout.groups / _STREAMED_FLOATS

    def per_value(axes: Sequence[Axis]) -> float:
        return sum(0.8 + axis.transform.size / 8 for axis in axes if axis.transform.size > 1)

    runs = units / min(grid[-1], layout.units)
    staged = runs * layout.outer_positions * (last.span(min(grid[-1], layout.units)) + 12)
    along_last = tiles * layout.positions * (1 + per_value([last]))
    inputs = staged * (2 + per_value(layout.outer)) + along_last * len(last.offsets)
    inputs *= -(-layout.sources // layout.lanes) * (
        threads if blocks * layout.groups < threads else 1
    )
    columns = (units * last.unit * last.phases + 12 * runs) * layout.outer_positions
    outputs = layout.slots * (along_last * last.phases + columns * (1 + per_value(layout.outer)))
    return float(max(multiplying, waiting) + 0.25 * min(multiplying, waiting) + inputs + outputs)
