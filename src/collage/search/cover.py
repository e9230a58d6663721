"""The cheapest cover: a shortest path over sets of covered nodes.

Each step must cover the first node that is not covered yet, so a set is that node's index and the
bits of the later nodes that are. A state is such a set, with the layouts that its open values have
been used in. Where there are too many states, only the most promising go on.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from collage.graph.order import disjoint_and_acyclic, find_cycle
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds
from collage.search.reorders import Reorders

# Weights are whole numbers, so that sums are exact and ties fall the same way every time.
_PER_SECOND = 10**15
_UNKNOWN_NODE = 10**40
_MOST_STATES = 1_000_000
_MOST_RETRIES = 200  # on a graph of up to 100 nodes, and fewer in proportion on larger ones
_LAST_RETRIES = 4


@dataclass(frozen=True)
class Cover:
    candidates: list[Candidate]
    exact: bool


class _Step(NamedTuple):
    candidate: Candidate
    weight: int
    layouts: int  # that it uses its values in


# By the bits of the covered nodes and of the layouts: the least weight, and the trail to there.
_States = dict[tuple[int, int], tuple[int, Any]]


def weight_of(seconds: float) -> int:
    return round(seconds * _PER_SECOND)


def weight(candidate: Candidate, cost: Cost) -> int:
    """Any priced cover beats one with an unknown cost. Among those the host is preferred."""
    if isinstance(cost, Seconds):
        return weight_of(cost.value)
    return _UNKNOWN_NODE * len(candidate.region) * (1 if candidate.on_host else 2)


def cheapest_cover(
    nodes: int, costs: Mapping[Candidate, Cost], reorders: Reorders | None = None
) -> Cover | None:
    """Of equal covers, one with candidates that come earlier in `costs`."""
    best: dict[tuple[Region, int], _Step] = {}
    for candidate, cost in costs.items():
        if not isinstance(cost, Invalid):
            layouts = reorders.bits(candidate) if reorders else 0
            step, key = (
                _Step(candidate, weight(candidate, cost), layouts),
                (candidate.region, layouts),
            )
            if key not in best or step.weight < best[key].weight:
                best[key] = step
    # Convex regions with several exits can still wait for each other. A cover that can run lacks
    # one region of such a cycle, so each is barred in turn, cheapest outcome first.
    queue: list[tuple[int, int, list[Candidate], frozenset[Region]]] = []
    tried: set[frozenset[Region]] = set()
    exact, retries = True, _MOST_RETRIES * 100 // max(nodes, 100)

    def explore(barred: frozenset[Region]) -> None:
        nonlocal exact
        if barred not in tried:
            tried.add(barred)
            steps = [step for (region, _), step in best.items() if region not in barred]
            path, is_exact = _shortest_path(nodes, steps, reorders)
            exact &= is_exact
            if path is not None:
                heapq.heappush(queue, (path[0], len(tried), path[1], barred))

    explore(frozenset())
    while queue:
        *_, candidates, barred = heapq.heappop(queue)
        regions = [candidate.region for candidate in candidates]
        cycle = [regions[position] for position in find_cycle(regions)]
        if not cycle:
            return Cover(candidates, exact)
        if len(tried) <= retries:
            for region in sorted((region for region in cycle if len(region) > 1), key=len):
                explore(barred | {region})
            continue
        # Break all cycles at once, and in the end keep to single exits, which form none.
        queue, exact = [], False
        if len(tried) <= retries + _LAST_RETRIES:
            runnable = {regions[position] for position in disjoint_and_acyclic(regions)}
            explore(barred | (set(regions) - runnable))
        else:
            explore(barred | {r for r, _ in best if len(r) > 1 and len(r.exits) > 1})
    return None


def _shortest_path(
    nodes: int, steps: Sequence[_Step], reorders: Reorders | None
) -> tuple[tuple[int, list[Candidate]] | None, bool]:
    """Its weight and its candidates, if there is one. Also whether no state was dropped."""
    starting: list[list[tuple[int, _Step]]] = [[] for _ in range(nodes)]
    for step in steps:
        starting[step.candidate.region.first].append((step.candidate.region.bits, step))
    still_open = reorders.still_open() if reorders else [0] * (nodes + 1)
    start = 0, (reorders.at_the_border() if reorders else 0) & still_open[0]
    states: dict[int, _States] = {0: {start: (0, None)}}  # by the first uncovered node
    width = min(4096, max(64, _MOST_STATES // max(nodes, 1)))
    floors: list[float] = []
    for first in range(nodes):
        here = states.pop(first, {})
        if len(here) > width:
            floors = floors or _floors(nodes, steps)
            here = _most_promising(here, floors, first, width)
        for (covered, layouts), (spent, trail) in here.items():
            for bits, step in starting[first]:
                if covered & bits:
                    continue
                grown, used, total = covered | bits, layouts | step.layouts, spent + step.weight
                if reorders and used != layouts:
                    total += weight_of(reorders.seconds(layouts, used))
                advance = (~grown & (grown + 1)).bit_length() - 1
                there = states.setdefault(first + advance, {})
                state = grown >> advance, used & still_open[first + advance]
                if state not in there or total < there[state][0]:
                    there[state] = total, (step.candidate, trail)
    if nodes not in states:
        return None, not floors
    candidates, (total, trail) = [], states[nodes][0, 0]
    while trail:
        candidate, trail = trail
        candidates.append(candidate)
    return (total, candidates[::-1]), not floors


def _floors(nodes: int, steps: Sequence[_Step]) -> list[float]:
    """About what each node costs: alone if it can be, else its least share of a region."""
    floors, alone = [math.inf] * nodes, [math.inf] * nodes
    for candidate, own, _ in steps:
        region = candidate.region
        for index in region.indices:
            floors[index] = min(floors[index], own / len(region))
        if len(region) == 1:
            alone[region.first] = min(alone[region.first], own)
    return [own if own < _UNKNOWN_NODE else floor for own, floor in zip(alone, floors, strict=True)]


def _most_promising(states: _States, floors: list[float], first: int, width: int) -> _States:
    def excess(state: tuple[int, int]) -> float:
        covered, total = state[0], float(states[state][0])
        while covered:
            lowest = covered & -covered
            total -= floors[first + lowest.bit_length() - 1]
            covered ^= lowest
        return total

    return {state: states[state] for state in heapq.nsmallest(width, states, key=excess)}
