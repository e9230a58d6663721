from itertools import combinations

import pytest
from hypothesis import given

from collage.graph.order import disjoint_and_acyclic, find_cycle
from collage.graph.region import Region
from tests.search import tiny


@pytest.mark.parametrize(
    ("names", "inputs", "outputs", "depth", "taps"),
    [("ab", "x", "ab", 2, True), ("bc", "a", "bc", 1, False), ("abcd", "x", "d", 3, False)],
)
def test_borders(names, inputs, outputs, depth, taps):
    region = tiny.region(tiny.graph(tiny.DIAMOND), names)
    assert [value.name for value in region.inputs] == list(inputs)
    assert sorted(value.name for value in region.outputs) == list(outputs)
    assert (region.depth, region.has_taps) == (depth, taps)


@given(tiny.random_graphs())
def test_a_region_is_convex_when_it_can_run_as_one_call(source):
    graph = tiny.graph(*source)
    indices = range(len(graph.nodes))
    for group in (group for size in (2, 3) for group in combinations(indices, size)):
        parts = [group, *([index] for index in indices if index not in group)]
        assert Region.of(graph, group).is_convex == tiny.can_run(graph, parts)


def test_a_fingerprint_follows_wiring_and_exits_but_not_names():
    def fingerprint(text, outputs=""):
        return Region.whole(tiny.graph(text, outputs)).fingerprint

    plain = fingerprint("a=Relu(x) b=Sub(a,x)")
    assert plain == fingerprint("p=Relu(z) q=Sub(p,z)")
    assert plain != fingerprint("a=Relu(x) b=Sub(x,a)")
    assert plain != fingerprint("a=Relu(x) b=Sub(a,x)", "a")


def test_of_two_regions_in_a_cycle_one_is_left_out():
    graph = tiny.graph(tiny.CROSSED)
    regions = [tiny.region(graph, "ac"), tiny.region(graph, "bd")]
    assert sorted(find_cycle(regions)) == [0, 1]
    assert len(disjoint_and_acyclic(regions)) == 1
