"""Which tilings of a generated product are worth compiling, by a rough model of their cycles."""

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from collage.gpu.codegen.product import SHARED_BYTES, STEP, Problem, Tiling
from collage.gpu.codegen.wgmma import WIDTHS
from collage.kernels.sizes import ceil_div

_KEPT = int(os.environ.get("KEPT", 8))
_MULTIPROCESSORS = 132
_MOST_STAGES = 8
# Of a multiprocessor, in a cycle.
_MULTIPLY_ADDS, _BYTES_READ, _RESULTS = 2048 * 2, 36, 8
_START, _CLUSTER, _LATENCY, _BARRIER = 1500, 900, 800, 120  # cycles


def _tilings(problem: Problem, is_split: bool) -> Iterator[Tiling]:
    for rows, columns, parts in product((64, 128, 192, 256), WIDTHS, (1, 2, 3, 4, 6, 8)):
        steps, stage = problem.steps // parts, Tiling(rows, columns, 1, parts).stage_bytes(is_split)
        # As many as fit, for each number of blocks that share a multiprocessor.
        fitting = {
            min((SHARED_BYTES // share - 1024) // stage, steps, _MOST_STAGES)
            for share in (1, 2, 3, 4)
        }
        for stages in sorted(fitting) if problem.steps % parts == 0 else ():
            tiling = Tiling(rows, columns, stages, parts)
            if stages >= min(steps, 2) and tiling.resident(is_split):
                yield tiling


def _cycles(tiling: Tiling, problem: Problem, is_split: bool) -> float:
    steps, area = problem.steps // tiling.parts, tiling.rows * tiling.columns
    blocks = ceil_div(tiling.blocks(problem), _MULTIPROCESSORS)  # of the busiest multiprocessor
    multiplying = area * STEP * (3 if is_split else 1) / _MULTIPLY_ADDS
    step = max(multiplying, tiling.stage_bytes(is_split) / _BYTES_READ)
    ahead = steps if steps <= tiling.stages else max(tiling.stages - 2 + is_split, 1)
    finishing = area / _RESULTS
    alone = steps * max(step + _BARRIER, _LATENCY / ahead) + finishing + _START
    alone += _CLUSTER * (tiling.parts > 1)
    waves = ceil_div(blocks, tiling.resident(is_split))
    return max(waves * alone, blocks * (steps * step + finishing) + _START) + 0.2 * waves * alone


@lru_cache(maxsize=1024)
def likeliest_tilings(problem: Problem, is_split: bool) -> list[Tiling]:
    return sorted(_tilings(problem, is_split), key=lambda t: _cycles(t, problem, is_split))[:_KEPT]
