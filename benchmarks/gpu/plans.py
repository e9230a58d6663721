"""The cheapest cover at one precision, and the cheapest that keeps to each single backend.

A single backend has every convolution and product that it takes, each in its best variant.
Generated kernels do the rest, fused attention too, so that is stronger than the library alone.
"""

from collections.abc import Mapping

from collage.backends.gpu import GENERATED, gpu_names
from collage.cost.cached import CachedEstimator
from collage.cost.measured import MeasuredEstimator
from collage.cost.runner import Runner
from collage.gpu.families.layers import is_layer
from collage.graph.graph import Graph
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Seconds
from collage.runtime.ort import Feeds
from collage.search.offers import Offers
from collage.search.reorders import Reorders
from collage.search.search import Search
from collage.search.transfers import cheapest_with_transfers

MIX = "Collage"


def prices(graph: Graph, feeds: Feeds, runner: Runner) -> Mapping[Candidate, Cost]:
    """Those that a search under an accuracy budget has."""
    estimator = CachedEstimator(
        MeasuredEstimator(graph, [feeds], runner), runner.cache, runner.context
    )
    offers = Offers(graph, runner.backends, {}, frozenset(range(len(graph.nodes))))
    search = Search(offers, estimator, lambda candidates: {}, prune=True)
    search.cheapest(alternatives=False)
    return search.costs


def covers(
    graph: Graph, costs: Mapping[Candidate, Cost], rung: str, runner: Runner
) -> dict[str, list[Candidate]]:
    gpu = gpu_names(runner.backends)

    def has_precision(candidate: Candidate) -> bool:
        multiplies = any(node.op in MULTIPLY_ACCUMULATE_OPS for node in candidate.region.nodes)
        return candidate.rung == rung or not (candidate.rung or multiplies)

    def layers(candidate: Candidate) -> set[int]:
        return {node.index for node in candidate.region.nodes if is_layer(node)}

    usable = [c for c, cost in costs.items() if isinstance(cost, Seconds) and has_precision(c)]
    allowed = {MIX: usable}
    for name in sorted(gpu):
        if taken := {index for c in usable if c.backend == name for index in layers(c)}:
            helps = (c for c in usable if c.backend == GENERATED and taken.isdisjoint(layers(c)))
            allowed[name] = [*(c for c in usable if c.backend == name), *helps]
    reorders = Reorders(graph, (), runner.backends)
    found = (
        cheapest_with_transfers(graph, {c: costs[c] for c in own}, gpu, reorders)
        for own in allowed.values()
    )
    return {name: cover.candidates for name, cover in zip(allowed, found, strict=True) if cover}
