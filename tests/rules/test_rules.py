from itertools import combinations

import numpy as np
import pytest
from hypothesis import given

from collage import rules
from collage.backends import EngineBackend
from collage.graph.region import Region
from collage.plan.target import BackendSpec, Target
from collage.rules import Kind, anything, constant, either, op, optional
from tests.nets import Net, noise
from tests.search import tiny
from tests.search.tiny import CHAIN, DIAMOND

ALL = rules.op_predicate(lambda _: True)
ANY_REGION = rules.combine(ALL, rules.neighbours)
NO_TANH = rules.op_predicate(lambda node: node.op != "Tanh")
LAYER = "a=Abs(x) m=MatMul(a,y) b=Add(y,m) r=Relu(b) s=ReduceSum(r)"

CASES = {
    "predicate": (DIAMOND, NO_TANH, "a b d"),
    "host": (DIAMOND, rules.host(), "a b c d"),
    "elementwise": (LAYER, rules.op_by_kind(Kind.ELEMENTWISE), "a r"),
    "other_kinds": (LAYER, rules.op_by_kind(Kind.ANCHOR, Kind.BROADCAST, Kind.REDUCTION), "m b s"),
    "moves": ("t=Transpose(x) u=Det(t)", rules.op_by_kind(Kind.INJECTIVE), "t"),
    "opaque": ("t=Transpose(x) u=Det(t)", rules.op_by_kind(Kind.OPAQUE), "u"),
    "overlapping_matches": (CHAIN, rules.pattern(op("Relu", op("Relu"))), "ab bc"),
    "check": (CHAIN, rules.pattern(op("Relu", op("Relu")), lambda r: "a" in r.names), "ab"),
    "where": (CHAIN, rules.pattern(op("Relu", where=lambda node: node.name == "b")), "b"),
    "commutes": (LAYER, rules.pattern(op("Add", op("MatMul"), anything)), "bm"),
    "keeps_order": ("a=Abs(x) b=Sub(x,a)", rules.pattern(op("Sub", op("Abs"))), ""),
    "optional": (LAYER, rules.pattern(optional("Relu", op("Add"))), "b br"),
    "either": (LAYER, rules.pattern(either(op("Abs"), op("Relu"))), "a r"),
    "not_constant": (LAYER, rules.pattern(op("MatMul", anything, constant)), ""),
    "not_convex": (DIAMOND, rules.pattern(op("Add", op("Relu", op("Abs")))), ""),
    "union": (DIAMOND, rules.union(NO_TANH, ALL), "a b c d"),
    "neighbours": (DIAMOND, rules.combine(NO_TANH, rules.neighbours), "a b d ab bd"),
    "maximal": (DIAMOND, rules.maximal(NO_TANH, rules.neighbours), "ab d"),
    "by_kinds": (LAYER, rules.combine(ALL, rules.by_kinds), "a m b r s bm br rs bmr brs"),
    "tuples": (
        "a=Relu(x) m=MatMul(x,x) c=Concat(a,m) d=Relu(c)",
        rules.combine(ALL, rules.tuples),
        "a m c d ac",
    ),
    "max_depth": (CHAIN, rules.only_valid(ANY_REGION, max_depth=2), "a b c ab bc"),
    "max_exits": (DIAMOND, rules.only_valid(ANY_REGION, max_exits=1), "a b c d bd cd bcd abcd"),
    "taps": (DIAMOND, rules.only_valid(ANY_REGION, taps=False), "a b c d bd cd abc bcd abcd"),
    "fuse": (
        LAYER,
        rules.fuse(rules.op_by_kind(Kind.ANCHOR), lambda node: node.op != "ReduceSum"),
        "m bm bmr",
    ),
    "cones": ("a=Abs(x) b=Relu(a) c=Add(a,b)", rules.cones(lambda _: True), "a b c bc abc"),
    "stretches": (
        f"{CHAIN} d=Relu(c)",
        rules.stretches(rules.maximal(ALL, rules.neighbours), 2),
        "ab cd",
    ),
}


def offered(rule, scope):
    return sorted(tiny.spelt(offer.region) for offer in rule.offers(scope))


@pytest.mark.parametrize("case", CASES)
def test_offers(case):
    text, rule, expected = CASES[case]
    graph = tiny.graph(text)
    assert offered(rule, Region.whole(graph)) == sorted(expected.split())
    scope = Region.of(graph, range(1, len(graph.nodes)))
    assert all(offer.region.members <= scope.members for offer in rule.offers(scope))
    assert offered(rule, Region.of(graph, ())) == []


@given(tiny.random_graphs())
def test_neighbours_make_every_connected_convex_region(source):
    graph = tiny.graph(*source)

    def is_connected(group):
        reached = {group[0]}
        for _ in group:
            beside = {j for i in reached for j in (*graph.successors[i], *graph.predecessors[i])}
            reached |= beside.intersection(group)
        return len(reached) == len(group)

    indices = range(len(graph.nodes))
    groups = (group for size in indices for group in combinations(indices, size + 1))
    expected = {g for g in groups if is_connected(g) and Region.of(graph, g).is_convex}
    assert {offer.region.indices for offer in ANY_REGION.offers(Region.whole(graph))} == expected


def test_a_split_takes_its_parts_along():
    net = Net()
    net.Split(net.input("x", noise(4)), out=["s", "t"], num_outputs=2)
    model = net.model(net.Relu("s", out="a"), net.Softmax("t", out="b"))
    whole = Region.whole(tiny.prepared(model, net.feeds))
    assert offered(rules.maximal(ALL, rules.tuples), whole) == ["as", "b"]


def test_composites_are_labelled_and_join_only_their_own():
    whole = Region.whole(tiny.graph(CHAIN))
    library, engine = rules.composite("lib", ALL), rules.composite("graph", ANY_REGION)
    a, b, _ = library.offers(whole)
    assert (a.label, library.joins(a, b), engine.joins(a, b)) == ("lib", False, False)
    assert engine.joins(rules.Offer(a.region, "graph"), rules.Offer(b.region, "graph"))


class Gated(EngineBackend):
    """Takes small float32 Softmax: from version 2 on any axis, and otherwise on the last."""

    default_settings = {"most": 100}  # noqa: RUF012
    compile = None

    def rule(self):
        def supports(node):
            value = node.inputs[0]
            fits = value.dtype == np.float32 and np.prod(value.shape) <= self.settings["most"]
            return fits and (self.version >= "2" or node.attributes["axis"] == -1)

        return rules.op_predicate(supports)


@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [("1", {}, "a"), ("2", {}, "ab"), ("1", {"most": 400}, "ad")],
)
def test_rules_see_version_settings_dtypes_shapes_and_attributes(version, settings, expected):
    net = Net()
    net.Softmax(net.input("x", noise(2, 2)), axis=-1, out="a")
    net.Softmax("x", axis=0, out="b")
    net.Softmax(net.input("y", noise(2, 2).astype(np.float64)), axis=-1, out="c")
    net.Softmax(net.input("z", noise(20, 20)), axis=-1, out="d")
    whole = Region.whole(tiny.prepared(net.model(*"abcd"), net.feeds))
    backend = Gated(BackendSpec("gated", version, settings=settings), Target())
    assert offered(backend.rule(), whole) == list(expected)


@pytest.mark.parametrize("prune", [False, True])
def test_one_backend_takes_a_qdq_group_whole_and_another_leaves_it_alone(prune):
    net = Net()
    x = net.DequantizeLinear(net.input("x", np.ones((2, 2), np.int8)), 0.1, np.int8(0), out="a")
    w = net.DequantizeLinear(np.ones((2, 2), np.int8), 0.1, np.int8(0), out="b")
    net.QuantizeLinear(net.MatMul(x, w, out="c"), 0.1, np.int8(0), out="d")
    net.MatMul(net.input("y", noise(2, 2)), noise(2, 2), out="e")
    graph = tiny.prepared(net.model("d", "e"), net.feeds)
    product = op("MatMul", op("DequantizeLinear"), op("DequantizeLinear", constant))
    int8 = tiny.backend(
        "int8", rules.composite("qdq", rules.pattern(op("QuantizeLinear", product)))
    )
    floats = tiny.backend("floats", rules.pattern(op("MatMul", anything, constant)))
    both, alone = (tiny.best(tiny.search(graph, floats, *b, prune=prune)) for b in ([int8], []))
    assert tiny.placed(both.candidates) == {"abcd": "int8", "e": "floats"}
    assert tiny.placed(alone.candidates) == dict.fromkeys("abcd", "ort") | {"e": "floats"}
