"""Rewrites products that share their input, such as attention's Q, K and V, as one and a Split.

The rows are then packed once, and the threads meet once. The rewrite is a graph of its own, which
only the kernel sees, so the search prices it against the products as they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from collage import rules
from collage.graph.graph import Graph, Node, Value
from collage.graph.merge import united
from collage.graph.region import Region
from collage.graph.work import has_float_weights
from collage.kernels.family import need, shape_of
from collage.kernels.sizes import LINE
from collage.plan.plan import Shape
from collage.runtime.manifest import Argument

_MOST_SIBLINGS = 4


@dataclass(frozen=True, eq=False)
class _Joined(Value):
    """Constants side by side, which are read only when needed. A number is so many zeros."""

    parts: tuple[Value | int, ...] = ()

    def array(self) -> NDArray[Any]:
        arrays = [np.zeros(x, np.float32) if isinstance(x, int) else x.array() for x in self.parts]
        return np.concatenate(arrays, axis=-1)


def _joined(name: str, parts: Sequence[Value | int], shape: Shape) -> Value:
    stub = TensorProto(data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
    kind = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
    return _Joined(name, kind, (shape,), stub, parts=tuple(parts))


def _listed(name: str, numbers: Sequence[int]) -> Value:
    tensor = numpy_helper.from_array(np.array(numbers), name)
    kind = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return Value(name, kind, ((len(numbers),),), tensor)


def _bias_of(graph: Graph, product: Node) -> tuple[Node, Value] | None:
    """The Add behind a product, and its constant row."""
    readers, result = graph.successors[product.index], product.outputs[0]
    node = graph.nodes[readers[0]] if len(readers) == 1 else None
    if node is None or node.op != "Add" or result.name in graph.output_names:
        return None
    rows = (v for v in node.reads if v.is_constant and v.shape == shape_of(product.reads[1])[1:])
    return next(((node, row) for row in rows), None)


def sibling_offers(scope: Region) -> Iterator[rules.Offer]:
    graph, groups = scope.graph, defaultdict(list)
    for node in scope.nodes:
        is_layer = node.op == "MatMul" and has_float_weights(node) and not node.reads[0].is_constant
        if is_layer and len(shape_of(node.reads[1])) == 2:
            bias = _bias_of(graph, node)
            layer = Region.of(graph, [node.index, *([bias[0].index] if bias else [])])
            if layer.members <= scope.members:
                columns = shape_of(node.reads[1])[1]  # A ragged width must not spoil the others.
                groups[node.reads[0], columns if columns % LINE else 0].append(layer)
    for layers in groups.values():
        for first in range(0, len(layers) - 1, _MOST_SIBLINGS):
            yield rules.Offer(united(layers[first : first + _MOST_SIBLINGS]))


@lru_cache(256)  # What is found out about the joined weights is kept with them.
def as_one_product(region: Region) -> Region:
    """What is in front, a MatMul, perhaps an Add, and a Split whose outputs are the region's."""
    before = list(takewhile(lambda node: node.op != "MatMul", region.nodes))
    layers = Region.of(region.graph, region.indices[len(before) :])
    need(rules.Offer(layers) in sibling_offers(layers), "it is not products of one input")
    graph, products = region.graph, [node for node in region.nodes if node.op == "MatMul"]
    first, biases = products[0], [_bias_of(graph, node) for node in products]
    outputs = [(b[0] if b else node).outputs[0] for node, b in zip(products, biases, strict=True)]
    widths = [shape_of(node.reads[1])[1] for node in products]
    nodes = [replace(node, index=index) for index, node in enumerate(before)]
    shape = shape_of(first.reads[1])[0], sum(widths)

    def add(op: str, *inputs: Value, results: Sequence[Value] = (), **attributes: Any) -> Value:
        observed = tuple((*own[:-1], shape[1]) for own in outputs[0].observed)
        kind = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
        results = results or [Value(f"{first.name}/joined {op}", kind, observed)]
        read, made = ([value.name for value in side] for side in (inputs, results))
        proto = helper.make_node(op, read, made, **attributes)
        nodes.append(Node(len(nodes), proto, first.opset, inputs, tuple(results), inputs))
        return results[0]

    weights = _joined(f"{first.name}/weights", [node.reads[1] for node in products], shape)
    result = add("MatMul", first.reads[0], weights)
    if any(biases):
        rows = [bias[1] if bias else width for bias, width in zip(biases, widths, strict=True)]
        result = add("Add", result, _joined(f"{first.name}/bias", rows, shape[1:]))
    axis = len(shape_of(result)) - 1
    if first.opset >= 13:
        add("Split", result, _listed(f"{first.name}/widths", widths), results=outputs, axis=axis)
    else:
        add("Split", result, results=outputs, axis=axis, split=widths)
    channels = graph.calibration.get(first.name)
    rewritten = replace(
        graph,
        nodes=tuple(nodes),
        values={value.name: value for node in nodes for value in (*node.reads, *node.outputs)},
        outputs=[Argument(value.name, "tensor(float)", []) for value in outputs],
        calibration={nodes[len(before)].name: channels} if channels else {},
    )
    return Region.whole(rewritten)
