"""Reads attention, in the forms that exporters write for eager and for scaled dot-product code."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from collage import rules
from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.attention import Factor, Heads
from collage.kernels.codegen.strided import Cut
from collage.kernels.family import Operand, Unsupported, is_one_number, need, only_output, shape_of
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.strided import dense_axis, move_of
from collage.kernels.matching.translate import Translation, is_elementwise, scalar, softmax_axis
from collage.kernels.matching.view import permutation

_COPIES = ("Cast", "Identity")


def _producer(region: Region, value: Value | None) -> Node | None:
    node = region.graph.producers.get(value.name) if value else None
    return node if node is not None and node.index in region.members else None


def _factor(region: Region, name: str, value: Value) -> tuple[Factor, dict[str, Value]]:
    """How the region moves and scales a tensor, with that tensor and the other inputs of that."""
    producer = _producer(region, value)
    if producer is None:
        return Factor(name, len(shape_of(value))), {name: value}
    if producer.op == "Mul":
        scaled, scale = sorted(filter(None, producer.inputs), key=is_one_number)
        need(is_one_number(scale), "it is not attention")
        factor, inputs = _factor(region, name, scaled)
        own = f"{name}_scale{len(factor.scales)}"
        return replace(factor, scales=(*factor.scales, own)), inputs | {own: scale}
    factor, inputs = _factor(region, name, producer.reads[0])
    move = move_of(producer, value, f"{name}_shape")
    if isinstance(move, Cut):
        need(move.stated not in inputs, "it is not attention")
        inputs[move.stated] = producer.reads[1]
    return replace(factor, moves=(*factor.moves, move)), inputs


def _scoring(region: Region, scores: Node, softmax: Node) -> list[Node]:
    """The nodes on the way from the first product to the softmax."""
    reached, nodes = {scores.outputs[0]}, []
    for node in region.nodes:
        if node.index < softmax.index and not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _zeroes_nan(region: Region, softmax: Node, weighing: Node) -> bool:
    """Reads the way from the softmax to the second product."""
    weights = weighing.inputs[0]
    node = _producer(region, weights)
    if test := node and _nan_test(region.graph, node):
        weights = test.input(0)
    while (node := _producer(region, weights)) is not softmax:
        if node is None or node.op not in _COPIES or not is_elementwise(node):
            raise Unsupported("its weights are not its softmax")
        weights = node.input(0)
    return test is not None


def attention_of(region: Region) -> tuple[Heads, dict[str, Operand], int]:
    """Also gives the inputs, and the most keys in the samples."""
    products = [node for node in region.nodes if node.op == "MatMul"]
    softmaxes = [node for node in region.nodes if node.op == "Softmax"]
    need(len(products) == 2 and len(softmaxes) == 1, "it is not attention")
    (scores, weighing), softmax, output = products, softmaxes[0], only_output(region)
    rank = len(shape_of(output))
    need(output.dtype == np.float32 and rank >= 3, "it is not float32 with heads")
    need(softmax_axis(softmax) in (-1, rank - 1), "its softmax is not over the keys")
    multiplied = [value for value in (*scores.inputs, weighing.inputs[1]) if value]
    shapes = [shape_of(value) for value in multiplied]
    need({len(shape) for shape in shapes} == {rank}, "its tensors differ in rank")
    need(shapes[0][:-2] == shape_of(weighing.outputs[0])[:-2], "its queries are shared")
    need(shapes[0][-1] and shapes[2][-1], "its heads are empty")
    names = "queries", "keys", "values"
    (q, k, v), inputs = zip(*map(partial(_factor, region), names, multiplied), strict=True)
    last, order = region.nodes[-1], tuple(range(rank))
    if last is not weighing:
        need(last.op == "Transpose" and last.reads == weighing.outputs, "it is not attention")
        order = permutation(last)
    dense = [dense_axis(factor.rank, factor.moves) for factor in (q, k, v)]
    is_contiguous = dense[0] == dense[2] == order[-1] == rank - 1 and dense[1] in (
        rank - 2,
        rank - 1,
    )
    need(is_contiguous, "a head's elements are not side by side")
    translation, between = Translation(scores.outputs[0]), _scoring(region, scores, softmax)
    scoring = epilogue_of(translation, between, scores.outputs[0], softmax.reads[0])
    sizes, zeroes_nan = (shapes[0][-1], shapes[2][-1]), _zeroes_nan(region, softmax, weighing)
    heads = Heads(q, k, v, order, *sizes, dense[1] == rank - 1, scoring, zeroes_nan)
    return heads, inputs[0] | inputs[1] | inputs[2] | translation.operands, shapes[1][-1]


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
ATTENTION = rules.optional(
    "Transpose", rules.op("MatMul", rules.either(_KEPT, _guarded), _TRANSPOSED)
)
