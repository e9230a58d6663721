"""The covers that no other beats in both time and damage.

Each is the cheapest cover when damage is priced at some number of seconds. The slope between two
of them is the price that finds the next one between them, if there is one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from collage.plan.candidate import Candidate
from collage.precision.metrics import WORST
from collage.search.search import Search

_MOST_STEPS, _MOST_POINTS = 12, 8
_VISIBLE = 1.08  # a ratio of times


@dataclass(frozen=True)
class Point:
    cover: list[Candidate]
    cost: float
    damage: float


def _cheapest(search: Search, damages: Mapping[Candidate, float], price: float) -> Point:
    cover = search.cheapest_with({c: price * damage for c, damage in damages.items()})
    return Point(cover, search.known_seconds(cover), math.fsum(damages.get(c, 0) for c in cover))


def _between(
    search: Search, damages: Mapping[Candidate, float], finer: Point, coarser: Point
) -> Point | None:
    slope = max(finer.cost - coarser.cost, 0) / (coarser.damage - finer.damage)
    point = _cheapest(search, damages, slope)
    return point if finer.damage < point.damage < coarser.damage else None


def cheapest_within(search: Search, damages: Mapping[Candidate, float], goal: float) -> Point:
    """Of those whose predicted damage is at most `goal`."""
    usable = {candidate: damage for candidate, damage in damages.items() if damage <= goal}
    if (beyond := _cheapest(search, usable, 0)).damage <= goal:
        return beyond
    within = _cheapest(search, {}, 0)
    for _ in range(_MOST_STEPS):
        if not (point := _between(search, usable, within, beyond)):
            break
        within, beyond = (point, beyond) if point.damage <= goal else (within, point)
    return within


def outline(search: Search, damages: Mapping[Candidate, float], known: Point | None) -> list[Point]:
    """Some points from the exact cover to the fastest, with the widest gaps in time filled."""
    usable = {candidate: damage for candidate, damage in damages.items() if damage < WORST}
    ends = [_cheapest(search, {}, 0), _cheapest(search, usable, 0), *([known] if known else ())]
    points = {point.damage: point for point in ends}
    gaps = list(pairwise(points[damage] for damage in sorted(points)))
    for _ in range(_MOST_STEPS):
        gaps = [gap for gap in gaps if gap[0].cost > _VISIBLE * gap[1].cost]
        if not gaps or len(points) == _MOST_POINTS:
            break
        gaps.sort(key=lambda gap: gap[1].cost / gap[0].cost, reverse=True)
        finer, coarser = gaps.pop()
        if point := _between(search, usable, finer, coarser):
            points[point.damage] = point
            gaps += [(finer, point), (point, coarser)]
    return [points[damage] for damage in sorted(points)]
