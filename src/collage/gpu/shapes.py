"""GPU code is for fixed shapes, so each distinct set of the samples' shapes gets its own."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache

from collage.graph.graph import Graph
from collage.graph.region import Region
from collage.kernels.family import need

MOST_SHAPES = 16


def at_each_shape(region: Region) -> dict[Region, int]:
    """The region in graphs that each know one set of shapes, and how many samples have that."""
    need(graphs := _graphs(region.graph), f"the samples have over {MOST_SHAPES} sets of shapes")
    return {replace(region, graph=graph): count for graph, count in graphs.items()}


@lru_cache(maxsize=4)
def _graphs(graph: Graph) -> dict[Graph, int]:
    samples = max((len(value.observed) for value in graph.values.values()), default=1)
    seen = [value.observed for value in graph.values.values() if len(value.observed) == samples]
    shapes = list(zip(*seen, strict=True))
    if len(counts := Counter(shapes)) <= 1:
        return {graph: samples}
    if len(counts) > MOST_SHAPES:
        return {}
    return {_at_sample(graph, shapes.index(own)): count for own, count in counts.items()}


def _at_sample(graph: Graph, sample: int) -> Graph:
    own = {v: replace(v, observed=v.observed[sample : sample + 1]) for v in graph.values.values()}
    nodes = tuple(
        replace(
            node,
            inputs=tuple(value and own[value] for value in node.inputs),
            outputs=tuple(map(own.__getitem__, node.outputs)),
            reads=tuple(map(own.__getitem__, node.reads)),
        )
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes, values={value.name: value for value in own.values()})
