"""GPU code is for fixed shapes, so each distinct set of the samples' shapes gets its own graph.

In such a graph, whatever follows from sizes alone is a constant. A step stays right because it
declines inputs of other shapes, and such constants of other contents.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx
from onnx import numpy_helper

from collage.graph.extract import model_of
from collage.graph.graph import Graph, Node, Value, is_random, subgraphs
from collage.graph.host import literal_session
from collage.graph.region import Region
from collage.kernels.family import need

MOST_SHAPES = 16
_MOST_FOLDED = 1 << 22  # elements of a tensor


def at_each_shape(region: Region) -> dict[Region, int]:
    """The region in each of those graphs, and how many samples have its shapes."""
    need(graphs := _graphs(region.graph), f"the samples have over {MOST_SHAPES} sets of shapes")
    return {replace(region, graph=graph): count for graph, count in graphs.items()}


def is_folded(node: Node) -> bool:
    return node.outputs[0].is_constant


@lru_cache(maxsize=4)
def _graphs(graph: Graph) -> dict[Graph, int]:
    samples = max((len(value.observed) for value in graph.values.values()), default=1)
    seen = [value.observed for value in graph.values.values() if len(value.observed) == samples]
    shapes = list(zip(*seen, strict=True))
    if len(counts := Counter(shapes)) > MOST_SHAPES:
        return {}
    return {_at_sample(graph, shapes.index(own)): count for own, count in counts.items()}


def _at_sample(graph: Graph, sample: int) -> Graph:
    folded = _folded(graph, sample)
    own = {
        value: replace(
            value,
            observed=value.observed[sample : sample + 1],
            tensor=folded.get(value, value.tensor),
        )
        for value in graph.values.values()
    }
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


def _folded(graph: Graph, sample: int) -> Mapping[Value, onnx.TensorProto]:
    def is_small(value: Value) -> bool:
        is_plain = value.observed and value.dtype is not None and value.dtype.kind in "biuf"
        return bool(is_plain) and max(map(math.prod, value.observed)) <= _MOST_FOLDED

    sizes, following = {}, []
    known: set[Value] = set()
    for node in graph.nodes:
        unknown = [value for value in node.reads if not (value.is_constant or value in known)]
        is_simple = not (node.proto.domain or is_random(node.proto) or any(subgraphs(node.proto)))
        if node.op in ("Shape", "Size") and node.reads[0].observed:
            shape = np.array(node.reads[0].observed[sample], np.int64)
            part = shape[node.attributes.get("start") : node.attributes.get("end")]
            sizes[node.outputs[0]] = part if node.op == "Shape" else np.array(shape.prod())
            known.update(node.outputs)
        elif (
            known & {*node.reads} and not unknown and is_simple and all(map(is_small, node.outputs))
        ):
            following.append(node)
            known.update(node.outputs)
    if made := [value for node in following for value in node.outputs]:
        model = model_of(Region.of(graph, (node.index for node in following)), list(sizes), made)
        feeds = {value.name: array for value, array in sizes.items()}
        sizes |= zip(made, literal_session(model, graph.folder).run(None, feeds), strict=True)
    return {value: numpy_helper.from_array(array) for value, array in sizes.items()}
