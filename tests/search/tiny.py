"""Tiny graphs as text, and backends and estimators made on the spot.

"a=Relu(x) b=Add(a,x)" is two nodes. A name that nothing makes is an input, and a value that
nothing reads is an output.
"""

import re
import tempfile
from pathlib import Path

from hypothesis import strategies as st

from collage.backends import Backend
from collage.backends.registry import backends_of
from collage.cost import MockEstimator
from collage.graph.region import Region
from collage.plan.target import BackendSpec, Target
from collage.search.offers import Offers
from collage.search.pins import pinned_nodes
from collage.search.search import Search
from tests.nets import Net, graph_of, noise

CHAIN = "a=Relu(x) b=Relu(a) c=Relu(b)"
DIAMOND = "a=Abs(x) b=Relu(a) c=Tanh(a) d=Add(b,c)"
# {a, c} and {b, d} are both convex, yet each waits for the other.
CROSSED = "a=Relu(x) b=Abs(x) c=Add(a,b) d=Mul(a,b)"


def model_of(text, outputs=""):
    net, made, read = Net(), [], set()
    for name, op, arguments in re.findall(r"(\w+)=(\w+)\((.*?)\)", text):
        inputs = arguments.split(",")
        for missing in sorted(set(inputs) - {*made, *net.feeds}):
            net.input(missing, noise(10, 10, seed=len(net.feeds)))
        getattr(net, op)(*inputs, out=name, **({"axis": 0} if op == "Concat" else {}))
        made.append(name)
        read.update(inputs)
    return net.model(*(n for n in made if n not in read or n in outputs.split())), net.feeds


def prepared(model, feeds):
    with tempfile.TemporaryDirectory() as folder:  # Tiny graphs never read a weight file.
        return graph_of(model, feeds, Path(folder))


def graph(text, outputs=""):
    return prepared(*model_of(text, outputs))


def region(graph, names):
    return Region.of(graph, (graph.producers[name].index for name in names))


def spelt(region):
    return "".join(sorted(region.names))


def placed(cover):
    return {spelt(candidate.region): candidate.backend for candidate in cover}


def declared(name, ops, **keys):
    return BackendSpec(name, ops=tuple(ops.split()), **keys)


def backend(name, rule, check=lambda offer: None):
    members = {"kind": "kernel", "rule": lambda _: rule, "check": lambda _, offer: check(offer)}
    return type(name, (Backend,), members)(BackendSpec(name), Target())


def search(graph, *backends, estimator=None, verify=lambda _: {}, prune=False, pins=None):
    """`backends` are specs or instances. By default the host costs 10 a node."""
    specs = tuple(b for b in backends if isinstance(b, BackendSpec))
    found = {b.name: b for b in backends if isinstance(b, Backend)}
    found |= backends_of(Target(backends=specs))
    estimator = estimator or MockEstimator({"ort": 10} | {s.name: s.mock_cost for s in specs})
    offers = Offers(graph, found, pinned_nodes(graph, pins or {}, found))
    return Search(offers, estimator, verify, prune=prune)


def best(search):
    return search.cheapest(alternatives=False)[0]


class Priced:
    """An estimator from a function of one candidate."""

    def __init__(self, price):
        self.price, self.asked = price, []

    def estimate(self, candidates):
        self.asked += candidates
        return {candidate: self.price(candidate) for candidate in candidates}


def target_text(*tables):
    def line(key, value):
        return f"{key} = {value!r}\n".replace("True", "true").replace("False", "false")

    return "".join("[[backend]]\n" + "".join(line(*item) for item in t.items()) for t in tables)


_ARITIES = {"Add": 2, "Relu": 1, "Sub": 2, "Tanh": 1}


@st.composite
def random_graphs(draw, most=7):
    """Text and extra outputs."""
    names, nodes = ["x"], []
    for name in "abcdefghijklmnop"[: draw(st.integers(4, most))]:
        op = draw(st.sampled_from(list(_ARITIES)))
        inputs = [draw(st.sampled_from(names[::-1][:4])) for _ in range(_ARITIES[op])]
        nodes.append(f"{name}={op}({','.join(inputs)})")
        names.append(name)
    return " ".join(nodes), draw(st.sampled_from(["", *names[1:]]))


def random_tables():
    """Two declared backends, as tables of a target file."""

    def table(name):
        ops = st.sets(st.sampled_from(list(_ARITIES)), min_size=2).map(sorted)
        given = {"name": st.just(name), "ops": ops, "mock_cost": st.sampled_from([0.5, 0.55, 1.1])}
        limits = {"max_depth": st.integers(1, 4), "max_exits": st.integers(1, 3)}
        return st.fixed_dictionaries(given, optional=limits)

    return st.tuples(table("one"), table("two"))


def can_run(graph, parts):
    """Whether sets of node indices can run one after another, found without Collage's code."""
    done, waiting = set(), [set(part) for part in parts]
    while ready := [
        part for part in waiting if all({*graph.predecessors[i]} <= done | part for i in part)
    ]:
        done = done.union(*ready)
        waiting = [part for part in waiting if part not in ready]
    return not waiting
