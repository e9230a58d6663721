"""A finished search's record: the graph, and for each node and backend its best chance there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from collage.backends.backend import is_exact
from collage.cost.estimator import AnalyticEstimator
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.graph.work import size_in_bytes
from collage.plan.candidate import Candidate
from collage.plan.cost import Seconds, Unknown
from collage.plan.plan import SearchReport
from collage.plan.survey import Alternative, Survey, SurveyedNode, spans_of
from collage.plan.target import HOST
from collage.runtime.manifest import installed_version
from collage.search.search import Search

_PRUNED = "pruned", "its regions were dropped before pricing: --no-prune keeps them"
_PASSED_OVER = "passed over", "greedy gave it to an earlier backend, or to a larger region"


def survey_of(search: Search, report: SearchReport, placement: str) -> Survey:
    graph, backends = search.offers.graph, search.offers.backends
    nodes = tuple(_surveyed(node, search) for node in graph.nodes)
    samples = max((len(value.observed) for value in graph.values.values()), default=1)
    is_greedy = report.strategy == "greedy"
    versions = {"collage": installed_version("collage-onnx")}
    versions |= {name: backend.version for name, backend in backends.items()}
    alternatives: list[Alternative] = []
    for name in backends:
        priced = [] if name == HOST else _priced(search, name, nodes)
        alternatives += [*priced, *_unpriced(search, name, priced, is_greedy)]
    return Survey(
        placement,
        {name: version for name, version in versions.items() if version},
        {name: backend.kind for name, backend in backends.items()},
        _short(AnalyticEstimator.cut_seconds * samples),
        nodes,
        tuple(alternatives),
    )


def _surveyed(node: Node, search: Search) -> SurveyedNode:
    graph = search.offers.graph
    cost = search.seconds([Candidate(Region(graph, node.index, 1), HOST)])
    surveyed = SurveyedNode(
        node.name,
        node.op,
        tuple(graph.predecessors[node.index]),
        None if cost is None else _short(cost),
        int(sum(map(size_in_bytes, node.outputs))),
    )
    is_implied = node.proto.name in (surveyed.name, surveyed.own_name)
    return surveyed if is_implied else surveyed._replace(alias=node.proto.name)


def _priced(search: Search, backend: str, nodes: Sequence[SurveyedNode]) -> list[Alternative]:
    """Those that the search chose, and those that are some node's best against the host."""
    costs = {
        candidate: cost.value
        for candidate, cost in search.costs.items()
        if candidate.backend == backend
        and isinstance(cost, Seconds)
        and candidate not in search.offers.refused
        and (not candidate.rung or candidate in search.chosen)
    }

    def against_host(candidate: Candidate) -> tuple[bool, float]:
        on_host = sum(nodes[index].host_cost or 0 for index in candidate.region.indices)
        ratio = costs[candidate] / (on_host or len(candidate.region))
        return candidate not in search.chosen, ratio

    kept, covered = [], set[int]()
    for candidate in sorted(costs, key=against_host):
        if not covered.issuperset(indices := candidate.region.indices):
            covered.update(indices)
            is_chosen = candidate in search.chosen
            cost = _short(costs[candidate])
            kept.append(Alternative(backend, spans_of(indices), cost, chosen=is_chosen))
    return kept


def _unpriced(
    search: Search, backend: str, priced: Sequence[Alternative], is_greedy: bool
) -> Iterator[Alternative]:
    """Nodes that are not offered need no entry, and the plan lists the refused ones."""
    offers = search.offers
    reasons = {}
    if backend != HOST and is_exact(offers.backends[backend]):
        offered = {index for offer in offers.of(backend) for index in offer.region.indices}
        offered -= {i for c in offers.refused if c.backend == backend for i in c.region.indices}
        reasons = dict.fromkeys(offered, _PASSED_OVER if is_greedy else _PRUNED)
    unknown = [
        (cost, candidate.region)
        for candidate, cost in search.costs.items()
        if candidate.backend == backend and isinstance(cost, Unknown) and not candidate.rung
    ]
    # Of a node's regions, one that another search may yet measure has the last word.
    for cost, region in sorted(unknown, key=lambda pair: not pair[0].settled):
        reasons |= dict.fromkeys(region.indices, ("not measured", cost.reason))
    for index in range(len(offers.graph.nodes)):
        if reason := offers.why_barred(backend, index):
            reasons[index] = "pinned" if index in offers.pinned else "not offered", reason
    groups = defaultdict(list)
    for index in sorted(reasons.keys() - {i for other in priced for i in other.indices}):
        groups[reasons[index]].append(index)
    for (verdict, reason), indices in groups.items():
        yield Alternative(backend, spans_of(indices), verdict=verdict, reason=reason)


def _short(cost: float) -> float:
    return float(f"{cost:.6g}")
