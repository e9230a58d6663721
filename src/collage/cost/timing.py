"""Timing on a noisy machine: paired rounds in shuffled order, compared round by round."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from collage.graph.graph import Graph
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run

_TURN_SECONDS = 0.06
_MOST_ROUNDS = 61
_MOST_SAMPLES, _REPEATS = 4, 4


@dataclass(frozen=True)
class Ratio:
    """A median of paired ratios, with its 95% interval."""

    value: float
    low: float
    high: float


class Weighted(dict[str, Any]):
    """A sample whose time counts so many times. The weights of all samples have a mean of 1."""

    def __init__(self, feeds: Feeds, weight: float) -> None:
        super().__init__(feeds)
        self.weight = weight


def weight_of(feeds: Feeds) -> float:
    return feeds.weight if isinstance(feeds, Weighted) else 1.0


def representatives(graph: Graph, samples: Sequence[Feeds]) -> list[Feeds]:
    """The few samples that are timed. Each stands for an equal part of all, ordered by size."""
    if isinstance(samples[0], Weighted):
        return _with_repeats(samples)
    shapes = [v.observed for v in graph.values.values() if len(v.observed) == len(samples)]
    sizes = [sum(math.prod(seen[i]) for seen in shapes) for i in range(len(samples))]
    order = sorted(range(len(samples)), key=sizes.__getitem__)
    count = 1 if len(set(sizes)) == 1 else min(len(samples), _MOST_SAMPLES)
    return [samples[order[(2 * part + 1) * len(order) // (2 * count)]] for part in range(count)]


def _with_repeats(samples: Sequence[Feeds]) -> list[Feeds]:
    """One that weighs much is brief, and runs a few times so that its noise weighs less."""
    counts = [_REPEATS if weight_of(feeds) > 1 else 1 for feeds in samples]
    scale = sum(counts) / len(samples)
    pairs = sorted(zip(samples, counts, strict=True), key=lambda pair: pair[1])
    return [Weighted(x, scale * weight_of(x) / count) for x, count in pairs for _ in range(count)]


def race(
    contenders: Mapping[str, Run], samples: Sequence[Feeds], seconds: float, least_rounds: int = 5
) -> dict[str, list[float]]:
    """For each contender, the seconds of one pass over the samples in each round."""
    end = time.monotonic() + seconds
    first_passes = [one_pass(run, samples) for run in contenders.values()]
    is_brief = min(first_passes) < 4 * _TURN_SECONDS
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for number in range(_MOST_ROUNDS):
        if number >= least_rounds and time.monotonic() > end:
            break
        shuffler.shuffle(order)
        for name in order:
            _wait_for_idle_threads()
            if is_brief:  # Refill the caches that the others have emptied.
                contenders[name](samples[-1])
            passes = [one_pass(contenders[name], samples)]
            while sum(passes) < _TURN_SECONDS and len(passes) < 100:
                passes.append(one_pass(contenders[name], samples))
            times[name].append(median(passes))
    return times


def one_pass(run: Run, samples: Sequence[Feeds]) -> float:
    seconds = 0.0
    for feeds in samples:
        start = time.perf_counter()
        run(feeds)
        seconds += weight_of(feeds) * (time.perf_counter() - start)
    return seconds


def _wait_for_idle_threads() -> None:
    """An engine's threads spin for a while after a call, and would slow the next engine."""
    for _ in range(60):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The interval is the sign test's, which assumes nothing about the noise."""
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=True))
    count, outside = len(ratios), 0
    while 40 * sum(math.comb(count, k) for k in range(outside + 2)) <= 2**count:
        outside += 1
    return Ratio(median(ratios), ratios[outside], ratios[-1 - outside])
