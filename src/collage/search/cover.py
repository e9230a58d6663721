"""The cheapest cover: a shortest path over sets of covered nodes.

Each step must cover the first node that is not covered yet, so a set is that node's index and the
bits of the later nodes that are. Where there are too many sets, only the most promising go on.
"""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from collage.graph.order import disjoint_and_acyclic, find_cycle
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds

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


def weight(candidate: Candidate, cost: Cost) -> int:
    """Any priced cover beats one with an unknown cost. Among those the host is preferred."""
    if isinstance(cost, Seconds):
        return round(cost.value * _PER_SECOND)
    return _UNKNOWN_NODE * len(candidate.region) * (1 if candidate.on_host else 2)


def cheapest_cover(nodes: int, costs: Mapping[Candidate, Cost]) -> Cover | None:
    """Of equal covers, one with candidates that come earlier in `costs`."""
    best: dict[Region, tuple[int, Candidate]] = {}
    for candidate, cost in costs.items():
        if not isinstance(cost, Invalid):
            entry = weight(candidate, cost), candidate
            if candidate.region not in best or entry[0] < best[candidate.region][0]:
                best[candidate.region] = entry
    # Convex regions with several exits can still wait for each other. A cover that can run lacks
    # one region of such a cycle, so each is barred in turn, cheapest outcome first.
    queue: list[tuple[int, int, list[Region], frozenset[Region]]] = []
    tried: set[frozenset[Region]] = set()
    exact, retries = True, _MOST_RETRIES * 100 // max(nodes, 100)

    def explore(barred: frozenset[Region]) -> None:
        nonlocal exact
        if barred not in tried:
            tried.add(barred)
            weights = {region: entry[0] for region, entry in best.items() if region not in barred}
            regions, is_exact = _shortest_path(nodes, weights)
            exact &= is_exact
            if regions is not None:
                heapq.heappush(
                    queue, (sum(weights[r] for r in regions), len(tried), regions, barred)
                )

    explore(frozenset())
    while queue:
        *_, regions, barred = heapq.heappop(queue)
        cycle = [regions[position] for position in find_cycle(regions)]
        if not cycle:
            return Cover([best[region][1] for region in regions], exact)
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
            explore(barred | {r for r in best if len(r) > 1 and len(r.exits) > 1})
    return None


def _shortest_path(nodes: int, weights: Mapping[Region, int]) -> tuple[list[Region] | None, bool]:
    steps: list[list[tuple[int, int, Region]]] = [[] for _ in range(nodes)]
    for region, region_weight in weights.items():
        steps[region.first].append((region.bits, region_weight, region))
    # For each first uncovered node: the weight and the trail of each set of bits.
    states: dict[int, dict[int, tuple[int, Any]]] = {0: {0: (0, None)}}
    width = min(4096, max(64, _MOST_STATES // max(nodes, 1)))
    floors: list[float] = []
    for first in range(nodes):
        here = states.pop(first, {})
        if len(here) > width:
            floors = floors or _floors(nodes, weights)
            here = _most_promising(here, floors, first, width)
        for covered, (spent, trail) in here.items():
            for bits, step_weight, region in steps[first]:
                if covered & bits:
                    continue
                grown = covered | bits
                advance = (~grown & (grown + 1)).bit_length() - 1
                there = states.setdefault(first + advance, {})
                known = there.get(grown := grown >> advance)
                if known is None or spent + step_weight < known[0]:
                    there[grown] = spent + step_weight, (region, trail)
    if nodes not in states:
        return None, not floors
    regions, trail = [], states[nodes][0][1]
    while trail:
        region, trail = trail
        regions.append(region)
    return regions[::-1], not floors


def _floors(nodes: int, weights: Mapping[Region, int]) -> list[float]:
    """About what each node costs: alone if it can be, else its least share of a region."""
    floors = [math.inf] * nodes
    for region, region_weight in weights.items():
        for index in region.indices:
            floors[index] = min(floors[index], region_weight / len(region))
    for region, region_weight in weights.items():
        if len(region) == 1 and region_weight < _UNKNOWN_NODE:
            floors[region.first] = region_weight
    return floors


def _most_promising(
    states: dict[int, tuple[int, Any]], floors: list[float], first: int, width: int
) -> dict[int, tuple[int, Any]]:
    def excess(covered: int) -> float:
        total: float = states[covered][0]
        while covered:
            lowest = covered & -covered
            total -= floors[first + lowest.bit_length() - 1]
            covered ^= lowest
        return total

    return {covered: states[covered] for covered in heapq.nsmallest(width, states, key=excess)}
