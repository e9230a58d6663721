import math
import random
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.cost import Candidate, Invalid, Seconds, Unknown
from collage.graph.region import Region
from collage.search.cover import cheapest_cover
from tests.search import tiny


def costs_of(graph, prices):
    """Each node costs 10 on the host, beside these regions on a device."""
    alone = {Candidate(Region(graph, node.index, 1), "ort"): Seconds(10) for node in graph.nodes}
    return alone | {Candidate(tiny.region(graph, n), "device"): c for n, c in prices.items()}


def brute_force(graph, costs, chosen=()):
    taken = {index for candidate in chosen for index in candidate.region.indices}
    if len(taken) == len(graph.nodes):
        runs = tiny.can_run(graph, [candidate.region.indices for candidate in chosen])
        return sum(costs[candidate].value for candidate in chosen) if runs else math.inf
    last = max(set(range(len(graph.nodes))) - taken)
    free = (c for c in costs if last in c.region.indices and taken.isdisjoint(c.region.indices))
    return min(brute_force(graph, costs, (*chosen, candidate)) for candidate in free)


@settings(max_examples=80)
@given(tiny.random_graphs(), st.integers(0, 999))
def test_equals_brute_force_on_any_convex_regions(source, seed):
    graph, dice = tiny.graph(*source), random.Random(seed)
    names = [node.name for node in graph.nodes]
    groups = (group for size in (2, 3) for group in combinations(names, size))
    convex = [group for group in groups if tiny.region(graph, group).is_convex]
    costs = costs_of(graph, {group: Seconds(dice.randint(1, 25)) for group in convex})
    cover = cheapest_cover(len(names), costs)
    assert cover.exact
    assert sum(costs[c].value for c in cover.candidates) == brute_force(graph, costs)


def test_two_convex_regions_that_wait_for_each_other_are_not_both_chosen():
    graph = tiny.graph(tiny.CROSSED)
    cover = cheapest_cover(4, costs_of(graph, {"ac": Seconds(2), "bd": Seconds(1)}))
    assert tiny.placed(cover.candidates) == {"a": "ort", "bd": "device", "c": "ort"}
    assert cover.exact


def test_too_many_cycles_still_give_a_cover_that_runs():
    blocks = range(60)
    graph = tiny.graph(
        " ".join(
            f"a{i}=Relu(x) b{i}=Abs(x) c{i}=Add(a{i},b{i}) d{i}=Mul(a{i},b{i})" for i in blocks
        )
    )
    prices = {(f"{p}{i}", f"{q}{i}"): Seconds(1) for i in blocks for p, q in ("ac", "bd")}
    cover = cheapest_cover(240, costs_of(graph, prices))
    assert not cover.exact
    assert tiny.can_run(graph, [c.region.indices for c in cover.candidates])
    assert sum(c.backend == "device" for c in cover.candidates) == len(blocks)


def test_a_wide_graph_becomes_a_beam_and_says_so():
    arms = range(16)
    text = " ".join([*(f"a{i}=Relu(x)" for i in arms), f"s=Sum({','.join(f'a{i}' for i in arms)})"])
    graph = tiny.graph(text + "".join(f" b{i}=Add(s,x)" for i in arms))
    prices = {(f"a{i}", f"a{j}"): Seconds(1) for i, j in combinations(arms, 2)}
    prices |= {tuple(f"a{i}" for i in group): Seconds(9) for group in combinations(arms, 5)}
    costs = costs_of(graph, prices)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("collage.search.cover._MOST_STATES", 100)
        cover = cheapest_cover(33, costs)
    assert not cover.exact
    assert sorted(i for c in cover.candidates for i in c.region.indices) == list(range(33))
    assert sum(c.on_host for c in cover.candidates) <= 18


@pytest.mark.parametrize(
    ("host", "device", "winner"),
    [
        (Seconds(1e6), Unknown(""), "ort"),
        (Unknown(""), Seconds(1e6), "device"),
        (Unknown(""), Unknown(""), "ort"),
        (Invalid(""), Unknown(""), "device"),
        (Invalid(""), Invalid(""), None),
    ],
)
def test_unknown_is_a_last_resort_and_invalid_is_none(host, device, winner):
    region = Region.whole(tiny.graph("a=Relu(x)"))
    cover = cheapest_cover(1, {Candidate(region, "device"): device, Candidate(region, "ort"): host})
    assert (cover and cover.candidates[0].backend) == winner
