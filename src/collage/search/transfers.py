"""The cheapest cover where some candidates run on the GPU, and each cut to the host is a copy.

A cut's price depends on both of its sides, and the shortest path sees one candidate at a time. So
each node is presumed to be on the GPU if it can be, and a candidate pays for every value that it
exchanges with the other side. A stretch on the GPU that does not earn its copies is then barred.
"""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from collage.cost.estimator import AnalyticEstimator
from collage.graph.graph import Graph, Value
from collage.graph.merge import merge_neighbours, united
from collage.graph.region import Region
from collage.graph.work import size_in_bytes
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Seconds
from collage.plan.target import HOST
from collage.search.cover import Cover, cheapest_cover
from collage.search.reorders import Reorders

_COPY_SECONDS = 10e-6  # to start one and wait for it
_STEP_SECONDS = 30e-6  # to call the host for what it takes from the GPU


def _seconds(values: Iterable[Value]) -> float:
    rate = AnalyticEstimator.copied_bytes_per_second
    return sum(_COPY_SECONDS * len(v.observed) + size_in_bytes(v) / rate for v in values)


def _crossing(region: Region, is_on_gpu: bool, on_gpu: Container[int]) -> list[Value]:
    graph = region.graph

    def is_read_across(value: Value) -> bool:
        readers = set(graph.readers[value.name]) - region.members
        is_returned = is_on_gpu and value.name in graph.output_names
        return is_returned or any((index in on_gpu) != is_on_gpu for index in readers)

    def is_made_on_gpu(value: Value) -> bool:
        return value.name in graph.producers and graph.producers[value.name].index in on_gpu

    inputs = [value for value in region.inputs if is_made_on_gpu(value) != is_on_gpu]
    return [*inputs, *filter(is_read_across, region.outputs)]


def transfer_seconds(cover: Iterable[Candidate], gpu: Container[str]) -> float:
    """`gpu` names the GPU's backends."""
    regions = [candidate.region for candidate in cover if candidate.backend in gpu]
    return _seconds((*(whole := united(regions)).inputs, *whole.outputs)) if regions else 0.0


def cheapest_with_transfers(
    graph: Graph, costs: Mapping[Candidate, Cost], gpu: Collection[str], reorders: Reorders
) -> Cover | None:
    if not gpu:
        return cheapest_cover(len(graph.nodes), costs, reorders)
    barred: set[int] = set()
    while True:
        left = {
            candidate: cost
            for candidate, cost in costs.items()
            if candidate.backend not in gpu or barred.isdisjoint(candidate.region.indices)
        }
        found = cheapest_cover(len(graph.nodes), _with_presumed_copies(left, gpu), reorders)
        stretches = _stretches([c for c in found.candidates if c.backend in gpu]) if found else []
        if not (losing := [own for own in stretches if _loses(own, costs, gpu)]):
            return found
        barred.update(index for own in losing for c in own for index in c.region.indices)


def _with_presumed_copies(
    costs: Mapping[Candidate, Cost], gpu: Container[str]
) -> Mapping[Candidate, Cost]:
    priced = {c: cost.value for c, cost in costs.items() if isinstance(cost, Seconds)}
    if not (on_gpu := {index for c in priced if c.backend in gpu for index in c.region.indices}):
        return costs
    sides = {(candidate.region, candidate.backend in gpu) for candidate in priced}
    copies = {side: _seconds(_crossing(*side, on_gpu)) for side in sides}
    for region, is_on_gpu in sides:
        if not is_on_gpu and on_gpu.issuperset(region.indices):
            copies[region, False] += _STEP_SECONDS
    return {
        **costs,
        **{c: Seconds(own + copies[c.region, c.backend in gpu]) for c, own in priced.items()},
    }


def _stretches(placed: Sequence[Candidate]) -> list[list[Candidate]]:
    groups = merge_neighbours([c.region for c in placed], lambda producer, consumer: True)
    return [[placed[position] for position in group] for group in groups]


def _loses(
    stretch: Sequence[Candidate], costs: Mapping[Candidate, Cost], gpu: Container[str]
) -> bool:
    """To the host, once its copies are paid."""
    graph = stretch[0].region.graph
    on_host = [Candidate(Region(graph, i, 1), HOST) for c in stretch for i in c.region.indices]
    own, hosts = ([costs.get(candidate) for candidate in side] for side in (stretch, on_host))
    seconds = [cost.value for cost in (*own, *hosts) if isinstance(cost, Seconds)]
    is_known = len(seconds) == len(own) + len(hosts)
    return is_known and sum(seconds[: len(own)]) + transfer_seconds(stretch, gpu) > sum(
        seconds[len(own) :]
    )
