"""Finds attention, in the forms that exporters write for eager and for scaled dot-product code."""

from collections.abc import Iterator

import numpy as np

from collage import rules
from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.kernels.family import Unsupported, is_one_number, need, only_output, shape_of
from collage.kernels.matching.translate import is_elementwise, scalar, softmax_axis

_COPIES = ("Cast", "Identity")


def producer_in(region: Region, value: Value | None) -> Node | None:
    node = region.graph.producers.get(value.name) if value else None
    return node if node is not None and node.index in region.members else None


def parts_of(region: Region) -> tuple[Node, Node, Node]:
    """The product of queries and keys, the softmax, and the product with the values."""
    products = [node for node in region.nodes if node.op == "MatMul"]
    softmaxes = [node for node in region.nodes if node.op == "Softmax"]
    need(len(products) == 2 and len(softmaxes) == 1, "it is not attention")
    output = only_output(region)
    rank = len(shape_of(output))
    need(output.dtype == np.float32 and rank >= 3, "it is not float32 with heads")
    need(softmax_axis(softmaxes[0]) in (-1, rank - 1), "its softmax is not over the keys")
    return products[0], softmaxes[0], products[1]


def scoring_nodes(region: Region, scores: Node, softmax: Node) -> list[Node]:
    """The nodes on the way from the first product to the softmax."""
    reached, nodes = {scores.outputs[0]}, []
    for node in region.nodes:
        if node.index < softmax.index and not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def is_nan_zeroed(region: Region, softmax: Node, weighing: Node) -> bool:
    """Reads the way from the softmax to the second product."""
    weights = weighing.inputs[0]
    node = producer_in(region, weights)
    if test := node and _nan_test(region.graph, node):
        weights = test.input(0)
    while (node := producer_in(region, weights)) is not softmax:
        if node is None or node.op not in _COPIES or not is_elementwise(node):
            raise Unsupported("its weights are not its softmax")
        weights = node.input(0)
    return test is not None


def _scores(graph: Graph, value: Value | None, steps: int = 4) -> Iterator[frozenset[int]]:
    """A pattern: the product of queries and keys, and a few element-wise nodes behind it."""
    yield from rules.op("MatMul", _SCALED, _SCALED)(graph, value)
    node = graph.producers.get(value.name) if value else None
    if steps and node is not None and is_elementwise(node):
        for earlier in node.reads:
            for match in _scores(graph, earlier, steps - 1):
                yield match | {node.index}


def _one_number(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
    if value is not None and is_one_number(value):
        yield frozenset()


def _nan_test(graph: Graph, node: Node) -> Node | None:
    """The IsNaN, if the node is Where(IsNaN(weights), 0, weights)."""
    if node.op != "Where" or scalar(node.input(1)) != 0:
        return None
    test = graph.producers.get(node.reads[0].name)
    return test if test and test.op == "IsNaN" and test.reads[0] is node.input(2) else None


def _guarded(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
    """A pattern: weights whose NaN are replaced by zero."""
    node = graph.producers.get(value.name) if value else None
    if node is not None and (test := _nan_test(graph, node)):
        yield from (match | {test.index, node.index} for match in _KEPT(graph, node.input(2)))


def _is_batched(node: Node) -> bool:
    return all(len(value.shape or ()) > 2 for value in node.reads)


# One product may give queries, keys and values. It is divided before the cut into heads, or after.
_DIVIDING = ("Slice", "Split")
_DIVIDED = rules.op("Reshape", rules.either(*map(rules.op, _DIVIDING)))
_ALL_HEADS = rules.optional("Transpose", rules.op("Reshape"))
_PICKED = rules.either(
    rules.op("Gather", _ALL_HEADS, rules.constant),
    *(rules.op("Squeeze", rules.op(op, _ALL_HEADS)) for op in _DIVIDING),
)
_PART = rules.either(rules.op("Transpose", _DIVIDED), _PICKED)
_TRANSPOSED = rules.optional("Transpose", rules.either(rules.anything, _PART))
_SCALED = rules.optional("Mul", _TRANSPOSED, _one_number)
_WEIGHTS = rules.op("Softmax", _scores)
_KEPT = rules.either(_WEIGHTS, *(rules.op(op, _WEIGHTS, where=is_elementwise) for op in _COPIES))
_TRANSPOSABLE = rules.optional("Transpose", rules.anything)
# A relative position's term, or weights that are read twice, leave attention in such parts.
BATCHED_PRODUCT = rules.op("MatMul", _TRANSPOSABLE, _TRANSPOSABLE, where=_is_batched)
ATTENTION = rules.optional(
    "Transpose", rules.op("MatMul", rules.either(_KEPT, _guarded), _TRANSPOSED)
)
