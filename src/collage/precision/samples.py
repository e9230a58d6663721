"""Shares the samples out: a few are timed, more calibrate, and the others are held out to judge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from collage.confirm.regions import hash_of
from collage.errors import InputError
from collage.graph.graph import Graph
from collage.graph.work import operations
from collage.plan.target import HOST, Target
from collage.precision.budget import Budget
from collage.runtime.ort import Feeds

T = TypeVar("T")

FEWEST = 8
_MOST_CALIBRATING, _MOST_HELD_OUT = 16, 1024
_PASS_SECONDS = 2.5  # of the host over either set, where that allows more than the fewest
_EFFICIENCY, _NODE_SECONDS = 0.4, 5e-6


@dataclass(frozen=True)
class Split:
    calibration: Sequence[Feeds]
    held_out: Sequence[Feeds]
    seconds: float  # about what the host takes for one


def distinct(samples: Sequence[Feeds]) -> list[Feeds]:
    """A copy of a calibrating sample would be no test."""
    found = {hash_of([feeds]): feeds for feeds in samples}
    if len(found) < FEWEST:
        raise InputError(
            f"--accuracy needs at least {FEWEST} different samples, and has {len(found)}: pass "
            "--inputs a folder of real ones. Each file is one sample, whatever its batch."
        )
    return list(found.values())


def timed(samples: Sequence[Feeds], *, freeze: bool) -> list[Feeds]:
    """A small and a large one. To freeze sizes, also some that show which ones differ."""
    pool = sorted(samples[::2], key=lambda feeds: sum(map(np.size, feeds.values())))
    chosen = [pool[len(pool) // 4]]
    for feeds in [pool[3 * len(pool) // 4], *(samples if freeze else ())]:
        if _varying([*chosen, feeds]) != _varying(chosen):
            chosen.append(feeds)
    return chosen


def _varying(samples: Sequence[Feeds]) -> set[tuple[str, int]]:
    sizes = [{(n, *pair) for n, x in f.items() for pair in enumerate(np.shape(x))} for f in samples]
    return {(name, axis) for name, axis, _ in set.union(*sizes) - set.intersection(*sizes)}


def split(samples: Sequence[Feeds], graph: Graph, target: Target, budget: Budget) -> Split:
    """Each set is spread evenly over the samples, which may be sorted by kind."""
    tuned = max(len(value.observed) for value in graph.values.values())
    arithmetic = sum(map(operations, graph.nodes)) / tuned / target.flops_per_second(HOST)
    seconds = arithmetic / _EFFICIENCY + len(graph.nodes) * _NODE_SECONDS
    affordable = max(FEWEST, round(_PASS_SECONDS / max(seconds, 1e-6)))
    calibrating = spread(range(0, len(samples), 2), min(affordable, _MOST_CALIBRATING))
    # The timed ones are among the even ones too, which are held out only where decisions are few.
    needed = _for_decisions(graph, budget, len(samples))
    others = [i for i in range(len(samples)) if i % 2 or (needed and i not in calibrating)]
    held_out = spread(others, max(min(affordable, _MOST_HELD_OUT), needed))
    return Split([samples[i] for i in calibrating], [samples[i] for i in held_out], seconds)


def spread(items: Sequence[T], most: int) -> list[T]:
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


def _for_decisions(graph: Graph, budget: Budget, count: int) -> int:
    """The samples in which `top1` would allow one decision to tip."""
    needed = 0
    for rule in (rule for rule in budget.rules if rule.metric == "top1" and rule.limit < 1):
        shapes = graph.values[rule.output].observed
        each = max(sum(math.prod(shape[:-1]) for shape in shapes) / len(shapes), 1)
        needed = max(needed, math.ceil(round(1 / (1 - rule.limit), 6) / each))
        if needed > count:
            raise InputError(
                f"top1={rule.limit:g} cannot be shown on {count} samples, which make about "
                f"{count * each:.0f} decisions: pass at least {needed}, or give a budget in kl."
            )
    return needed
