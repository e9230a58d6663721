import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage import InputError, rules
from collage.cost import Invalid, MockEstimator, Seconds
from collage.plan.cost import Rejected, Wrong
from collage.plan.target import BackendSpec
from tests.nets import Net, graph_of, noise
from tests.search import tiny
from tests.search.tiny import CHAIN, best, declared, placed, spelt

RELUS = rules.op_predicate(lambda node: node.op == "Relu")
JOINING_RELUS = rules.Rule(RELUS.offers, lambda first, second: True)


@settings(max_examples=60)
@given(tiny.random_graphs(12), tiny.random_tables(), st.booleans(), st.integers(0, 99))
def test_covers_run_keep_their_limits_and_never_lose_to_greedy(source, tables, prune, seed):
    def price(candidate):
        dice = random.Random(f"{seed} {spelt(candidate.region)} {candidate.backend}")
        fails = dice.random() < 0.15 and not candidate.on_host
        return Invalid("unlucky") if fails else Seconds(dice.uniform(1, 3) * len(candidate.region))

    graph, specs = tiny.graph(*source), {table["name"]: BackendSpec(**table) for table in tables}
    searched, greedy = (
        run(tiny.search(graph, *specs.values(), estimator=tiny.Priced(price), prune=prune))
        for run in (best, lambda search: search.greedy())
    )
    assert searched.cost <= greedy.cost + 1e-9
    for cover in (searched.candidates, greedy.candidates):
        parts = [candidate.region.indices for candidate in cover]
        assert sorted(i for part in parts for i in part) == list(range(len(graph.nodes)))
        assert tiny.can_run(graph, parts)
        for candidate in (c for c in cover if not c.on_host):
            spec, region = specs[candidate.backend], candidate.region
            assert isinstance(price(candidate), Seconds)
            assert {node.op for node in region.nodes} <= set(spec.ops)
            assert region.depth <= (spec.max_depth or 99)
            assert len(region.exits) <= (spec.max_exits or 99)


@settings(max_examples=60)
@given(tiny.random_graphs(12))
def test_greedy_regions_cannot_grow_without_a_cycle(source):
    graph = tiny.graph(*source)
    cover = tiny.search(graph, declared("accel", "Add Relu Sub")).greedy().candidates
    assert all(c.on_host == (c.region.nodes[0].op == "Tanh") for c in cover)
    for a, b in ((a, b) for a in cover for b in cover if a != b and a.backend == b.backend):
        if not a.on_host and set(a.region.outputs) & set(b.region.inputs):
            others = [c.region.indices for c in cover if c not in (a, b)]
            assert not tiny.can_run(graph, [(a.region | b.region).indices, *others])


@pytest.mark.parametrize(("joined", "expected"), [(2, ["abc"]), (4, ["a", "b", "c"])])
def test_neighbours_are_joined_where_the_new_price_is_lower(joined, expected):
    estimator = tiny.Priced(
        lambda c: Seconds(9 if c.on_host else joined if c.region.bits > 1 else 1)
    )
    search = tiny.search(tiny.graph(CHAIN), tiny.backend("k", JOINING_RELUS), estimator=estimator)
    assert placed(best(search).candidates) == dict.fromkeys(expected, "k")


def test_a_joined_region_is_checked_too():
    picky = tiny.backend("k", JOINING_RELUS, lambda o: "too long" if len(o.region) > 1 else None)
    search = tiny.search(tiny.graph(CHAIN), picky)
    assert placed(best(search).candidates) == dict.fromkeys("abc", "k")
    assert {spelt(c.region): why for c, why in search.offers.refused.items()} == {
        "abc": Rejected("too long")
    }


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize(
    ("by", "kind"), [("check", Rejected), ("estimator", Invalid), ("verify", Wrong)]
)
def test_a_refused_region_goes_to_the_next_best_cover(by, kind, prune):
    def refuses(stage, item):
        return by == stage and "b" in item.region.names and getattr(item, "backend", "k") == "k"

    rule = rules.combine(RELUS, rules.neighbours)
    search = tiny.search(
        tiny.graph(CHAIN),
        tiny.backend("k", rule, lambda offer: "no b" if refuses("check", offer) else None),
        estimator=tiny.Priced(
            lambda c: Invalid("no b") if refuses("estimator", c) else Seconds(1 + 9 * c.on_host)
        ),
        verify=lambda candidates: {c: Wrong("no b") for c in candidates if refuses("verify", c)},
        prune=prune,
    )
    assert placed(best(search).candidates) == {"a": "k", "b": "ort", "c": "k"}
    assert set(search.offers.refused.values()) == {kind("no b")}


def test_pruning_keeps_kernels_inside_a_stretch():
    everything = rules.combine(rules.op_predicate(lambda _: True), rules.neighbours)
    kernel = rules.composite("pair", rules.pattern(rules.op("Tanh", rules.op("Abs"))))
    prices = {"engine": 1, "ort": 1.1}
    search = tiny.search(
        tiny.graph("a=Relu(x) b=Abs(a) c=Tanh(b) d=Relu(c)"),
        tiny.backend("engine", everything),
        tiny.backend("k", rules.union(kernel, rules.composite("all", everything))),
        estimator=tiny.Priced(
            lambda c: Seconds(
                0.1 if c.label == "pair" else prices.get(c.backend, 2) * len(c.region)
            )
        ),
        prune=True,
    )
    assert placed(best(search).candidates) == {"a": "ort", "bc": "k", "d": "ort"}
    assert (search.report().offered, search.report().kept) == (21, 3)


def test_the_whole_diamond_needs_two_estimates_only_with_pruning():
    graph = tiny.graph("a=Relu(x) b=Relu(a) c=Add(a,b) d=Add(b,c)")
    specs = declared("wide", "*", max_exits=1), declared("narrow", "Relu Add", max_exits=1)

    def run(prune):
        limited = MockEstimator({"wide": 2}, max_estimates=2)
        return best(tiny.search(graph, *specs, estimator=limited, prune=prune))

    assert placed(run(prune=True).candidates) == {"abcd": "narrow"}
    with pytest.raises(AssertionError, match="over 2"):
        run(prune=False)


def test_equal_layers_are_one_distinct_candidate():
    search = tiny.search(tiny.graph(CHAIN), tiny.backend("k", RELUS))
    best(search)
    assert (search.report().kept, search.report().distinct) == (3, 1)


def test_a_pinned_node_brings_the_pattern_that_it_needs():
    pair = tiny.backend("k", rules.pattern(rules.op("Tanh", rules.op("Abs"))))
    first = tiny.backend("first", rules.op_predicate(lambda _: True))
    search = tiny.search(tiny.graph("a=Abs(x) b=Tanh(a) c=Relu(b)"), first, pair, pins={"b": "k"})
    assert placed(best(search).candidates) == {"ab": "k", "c": "first"}


def test_a_pin_on_a_refused_region_gives_the_reason():
    picky = tiny.backend("k", RELUS, lambda _: "it is too small")
    with pytest.raises(InputError, match=r"Relu 'b' cannot be placed on k: .* it is too small"):
        best(tiny.search(tiny.graph(CHAIN), picky, pins={"b": "k"}))


def test_a_pin_matches_a_node_by_its_own_name():
    model, feeds = tiny.model_of(CHAIN)
    model.graph.node[1].name = "/block[0]/act"
    search = tiny.search(
        tiny.prepared(model, feeds), declared("k", "*"), pins={"/block[0]/act": "ort"}
    )
    assert placed(best(search).candidates) == {"a": "k", "b": "ort", "c": "k"}


@pytest.mark.parametrize("kernel_cost", [9, 1])
def test_a_cover_that_keeps_kernels_from_a_rounding_races_however_dear(kernel_cost, tmp_path):
    net = Net()
    x = net.input("x", noise(4))
    model = net.model(net.Relu(net.Floor(net.Relu(x, out="a"), out="b"), out="c"))
    estimator = tiny.Priced(lambda c: Seconds(10 if c.on_host else kernel_cost))
    graph = graph_of(model, net.feeds, tmp_path)
    search = tiny.search(graph, tiny.backend("k", RELUS), estimator=estimator)
    first, *others = (placed(p.candidates) for p in search.cheapest(alternatives=True))
    assert first == {"a": "k", "b": "ort", "c": "k"}
    assert others[0] == {"a": "ort", "b": "ort", "c": "k"}
    assert len(others) == (2 if kernel_cost == 9 else 1)  # without kernels, if nearly as cheap


def test_the_cover_without_engines_races_however_cheap_an_engine_seems():
    prices = {"ort": 10, "k": 5, "e": 0.1}
    estimator = tiny.Priced(lambda c: Seconds(prices[c.backend]))
    kernels, engine = (tiny.backend(name, RELUS) for name in "ke")
    type(engine).kind = "engine"
    search = tiny.search(tiny.graph(CHAIN), kernels, engine, estimator=estimator)
    covers = [placement.candidates for placement in search.cheapest(alternatives=True)]
    assert [{c.backend for c in cover} for cover in covers] == [{"e"}, {"k"}]
