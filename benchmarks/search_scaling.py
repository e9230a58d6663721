"""Times the search on Kokoro, and on ten copies of it in a row.

    python -m benchmarks.search_scaling

Times are CPU seconds of this process. `propose` lists, checks and prices the candidates with the
analytic estimator; `search` then goes from those known costs to a finished plan.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks import menagerie
from collage.backends.registry import backends_of, with_backends
from collage.cost import AnalyticEstimator, Candidate, Cost
from collage.graph.graph import Graph, Node, Value
from collage.graph.prepare import open_model, prepare
from collage.pipeline.plans import plan_of
from collage.plan.target import Target
from collage.search.offers import Offers
from collage.search.search import Search

COPIES = 10
MOST_SECONDS = 10
MOST_GROWTH = 15


@dataclass(frozen=True)
class Known:
    costs: Mapping[Candidate, Cost]

    def estimate(self, candidates: Sequence[Candidate]) -> Mapping[Candidate, Cost]:
        return {candidate: self.costs[candidate] for candidate in candidates}


def in_a_row(graph: Graph, copies: int) -> Graph:
    """Copies that share their weights. One opaque node turns each one's outputs into inputs."""
    nodes, values, last = list(graph.nodes), dict(graph.values), graph.values
    link = onnx.NodeProto(op_type="Link", domain="benchmark")
    for copy in range(1, copies):
        own: dict[str, Value] = {
            name: value if value.is_constant else replace(value, name=f"{copy}/{name}")
            for name, value in graph.values.items()
        }
        results = tuple(last[output.name] for output in graph.outputs)
        fed = tuple(own[argument.name] for argument in graph.inputs)
        nodes.append(Node(len(nodes), link, 1, results, fed, results))
        for node in graph.nodes:
            inputs = tuple(value and own[value.name] for value in node.inputs)
            outputs, reads = (tuple(own[v.name] for v in vs) for vs in (node.outputs, node.reads))
            nodes.append(Node(len(nodes), node.proto, node.opset, inputs, outputs, reads))
        values |= {value.name: value for value in own.values()}
        last = own
    returned = [replace(output, name=last[output.name].name) for output in graph.outputs]
    return replace(graph, nodes=tuple(nodes), values=values, outputs=returned)


def search_seconds(graph: Graph) -> float:
    target = with_backends(Target(), None)
    backends = backends_of(target)
    kernels = frozenset(name for name, backend in backends.items() if backend.kind == "kernel")
    start = time.process_time()
    offers = Offers(graph, backends, {})
    first = Search(offers, AnalyticEstimator(target, kernels), lambda _: {}, prune=True)
    first.cheapest(alternatives=False)
    first.report()
    proposing = time.process_time() - start
    runs = []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        search = Search(offers, Known(first.costs), lambda _: {}, prune=True)
        placement = search.cheapest(alternatives=False)[0]
        plan = plan_of(placement, search, search.report(), frozen=False)
        runs.append(time.process_time() - start)
    print(
        f"{len(graph.nodes):6} nodes: propose {proposing:5.2f} s, search {min(runs):5.2f} s, "
        f"{plan.search.kept} of {plan.search.offered} candidates kept, "
        f"{'exact' if plan.search.exact else 'beam'}",
        flush=True,
    )
    return min(runs)


def main() -> int:
    entry = menagerie.build("kokoro")
    with tempfile.TemporaryDirectory() as folder:
        model = open_model(entry.model, Path(folder))
        graph = prepare(model, [dict(np.load(entry.tune))], threads=1, freeze=False)
        small, large = (search_seconds(in_a_row(graph, copies)) for copies in (1, COPIES))
    print(f"{COPIES} times the nodes take {large / small:.1f} times as long")
    return 0 if small < MOST_SECONDS and large < MOST_GROWTH * small else 1


if __name__ == "__main__":
    sys.exit(main())
