"""Which tilings of a generated product are worth compiling, by a rough model of their cycles."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from collage.gpu.codegen.tiling import Problem, Tiling
from collage.gpu.codegen.wgmma import WIDTHS
from collage.kernels.sizes import ceil_div

_KEPT = 12
_MULTIPROCESSORS = 132
_MOST_STAGES = 12
# A tile's rows, the warpgroups that share them, and the teams.
_CREWS = ((64, 1, 1), (64, 1, 2), (64, 1, 3), (128, 2, 1), (128, 1, 2), (256, 2, 1))
_PARTS = (1, 2, 3, 4, 6, 8)


def _tilings(problem: Problem) -> Iterator[Tiling]:
    for (rows, groups, teams), columns, parts, resident, copier in product(
        _CREWS, WIDTHS, _PARTS, (1, 2, 3), problem.copiers
    ):
        bare = Tiling(rows, columns, 0, copier, groups, teams, parts, resident)
        turns = ceil_div(bare.blocks(problem), _MULTIPROCESSORS * resident)
        steps = problem.steps // parts * (turns if bare.is_persistent else 1)
        stages = min(bare.free_bytes // bare.stage_bytes, steps, _MOST_STAGES)
        is_busy = turns >= teams and (bare.is_persistent or turns == 1)
        fits = stages >= min(max(steps, 1), 3) and bare.registers(problem).spare >= 0
        if is_busy and fits and problem.steps % parts == 0:
            yield replace(bare, stages=stages)


def _cycles(tiling: Tiling, problem: Problem) -> float:
    steps, area = problem.steps // tiling.parts, tiling.rows * tiling.columns
    blocks = tiling.blocks(problem)
    tiles = ceil_div(blocks, _MULTIPROCESSORS)  # of the busiest multiprocessor
    beside = min(tiles, tiling.resident)
    products = tiling.rows // 64 * (6 if problem.is_split else 4)
    multiplying = products * max(tiling.columns / 2, 16 + tiling.columns / 4)
    if problem.is_split and tiling.groups * beside == 1:
        multiplying += 200
    read = (tiling.rows + tiling.columns) * 128
    rate = 56 - 12 * min(blocks / _MULTIPROCESSORS, 1)
    ring = 1 if tiling.stages >= steps * tiles else 900 / max(tiling.stages - 1, 1) / beside
    step = max(multiplying, read / rate, ring) * (1.05 if tiling.copier == "gather" else 1)
    finishing = area * (4 if problem.is_split else 2) / 20
    multiplying = steps * step
    if tiling.teams * beside > 1:
        total = tiles * max(multiplying, finishing) + min(multiplying, finishing)
    else:
        total = tiles * (multiplying + finishing)
    return total + 2000 + 500 * (tiling.parts > 1) + 100 * (tiling.resident == 1)


@lru_cache(maxsize=1024)
def likeliest_tilings(problem: Problem) -> list[Tiling]:
    """The model is rough, so a tiling that resembles a chosen one counts as slower."""
    cycles = {tiling: _cycles(tiling, problem) for tiling in _tilings(problem)}
    chosen: list[Tiling] = []
    seen: Counter[object] = Counter()

    def kinds(t: Tiling) -> list[object]:
        return [(t.rows, t.columns, t.parts), (t.rows, t.groups, t.teams, t.copier)]

    while cycles and len(chosen) < _KEPT:
        best = min(cycles, key=lambda t: cycles[t] * 1.04 ** sum(seen[k] for k in kinds(t)))
        del cycles[best]
        chosen.append(best)
        seen.update(kinds(best))
    return chosen
