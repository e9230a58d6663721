"""Reads a quantised convolution or product out of a region, in the forms that quantisers write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.family import Operand, Unsupported, is_one_number, need, only_output, shape_of
from collage.kernels.matching.epilogue import accesses, epilogue_of
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.weights import Matrix
from collage.kernels.program import Slot
from collage.plan.plan import Shape
from collage.rules.pattern import Pattern

_MULTIPLYING = ("Conv", "Gemm", "MatMul", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_CODES = (np.uint8, np.int8)
_DEEPEST = 16_000  # products in a sum that cannot overflow 32 bits, even when doubled twice


@dataclass(frozen=True)
class Steps:
    """How codes stand for numbers."""

    scale: np.float32
    zero: int
    dtype: str


@dataclass(frozen=True)
class Residual:
    """Codes that are added to a layer's own."""

    codes: Value
    steps: Steps
    own: Steps
    result: Steps
    is_first: bool  # of the two terms


@dataclass(frozen=True)
class Layer:
    node: Node
    data: Value
    input_zero: int | Value
    weights: Matrix
    bias: NDArray[np.int32]
    # From a sum to the output's steps, for each filter. Without them the sums become floats.
    scales: NDArray[np.float32] | None = None
    output_zero: int = 0
    residual: Residual | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        """Of a convolution."""
        return shape_of(self.weights.value)[2:]

    @property
    def is_depthwise(self) -> bool:
        return bool(self.node.attributes.get("group", 1) > 1)


def layer_of(region: Region) -> Layer:
    node = next((node for node in region.nodes if node.op in _MULTIPLYING), None)
    if node is None:
        raise Unsupported("it has no op that this family computes")
    if node.op == "MatMulInteger":
        _need_match(_DYNAMIC, Region.of(region.graph, region.indices[:2]))
        return _dynamic_layer(node)
    _need_match(_STATIC, region)
    if node.op.startswith("QLinear"):
        return _static_layer(node, [node.input(position) for position in range(9)])
    graph = region.graph
    quantize = graph.nodes[graph.successors[node.index][0]]
    layer = _static_layer(node, _group_operands(region, node, quantize))
    if quantize is region.nodes[-1]:
        return layer
    terms = [graph.producers[value.name] for value in region.nodes[-2].inputs if value]
    own, other = sorted(terms, key=lambda term: term.reads[0] is not quantize.outputs[0])
    theirs, ours, result = (_steps(*each.inputs[1:]) for each in (other, own, region.nodes[-1]))
    need(other.reads[0].observed == own.reads[0].observed, "its residual has another shape")
    need(theirs.dtype == ours.dtype == result.dtype, "its residual has another type")
    need(other.reads[0] in region.inputs, "it adds its result to itself")
    residual = Residual(other.reads[0], theirs, ours, result, is_first=other is terms[0])
    return replace(layer, residual=residual)


def _need_match(pattern: Pattern, region: Region) -> None:
    """A layer is read from where the pattern has its nodes, so any other node would be lost."""
    matches = pattern(region.graph, region.nodes[-1].outputs[0])
    need(region.members in matches, "its nodes are not those of one quantised layer")


def _constant(value: Value | None, *dtypes: type) -> NDArray[Any]:
    if value is None or not value.is_constant or value.dtype not in dtypes:
        raise Unsupported("it is not 8-bit with constant weights, scales and zero points")
    return value.array()


def _steps(scale: Value | None, zero: Value | None = None) -> Steps:
    scales, zeros = _constant(scale, np.float32), _constant(zero, *_CODES)
    need(scales.size == zeros.size == 1, "it is not per tensor")
    return Steps(scales.ravel()[0], int(zeros.item()), str(zeros.dtype))


def _filter_axis(node: Node) -> int:
    return 0 if node.op.endswith("Conv") or node.attributes.get("transB") else 1


def _weights(node: Node, codes: Value | None, zero: Value | None) -> Matrix:
    rank, axis = _constant(codes, *_CODES).ndim, _filter_axis(node)
    assert codes is not None
    need(rank == (4 if node.op.endswith("Conv") else 2), "its weights have another rank")
    groups = node.attributes.get("group", 1)
    is_depthwise = shape_of(codes)[:2] == (groups, 1)
    need(all(shape_of(codes)) and (groups == 1 or is_depthwise), "it is grouped or empty")
    filters = shape_of(codes)[axis]
    zeros = np.zeros(1, np.int8) if zero is None else _constant(zero, *_CODES).ravel()
    need(zeros.size in (1, filters), "it is not per filter")
    weights = Matrix(codes, 1 - axis, axis, np.resize(zeros, filters))
    depth = prod(shape_of(codes)) // filters
    is_shallow = 2 * depth <= _DEEPEST or (depth <= _DEEPEST and weights.passes(_is_8_bit))
    need(is_shallow, "it is too deep")
    return weights


def _is_8_bit(weights: NDArray[Any]) -> bool:
    return bool(np.abs(weights).max() <= 128)


def _dynamic_layer(node: Node) -> Layer:
    data, zero = node.reads[0], node.input(2)
    need(data.dtype in _CODES, "its input is not 8-bit")
    need(zero is None or is_one_number(zero), "it is not per tensor")
    weights = _weights(node, node.input(1), node.input(3))
    return Layer(node, data, zero or 0, weights, np.zeros(weights.shape[1], np.int32))


def _group_operands(region: Region, node: Node, quantize: Node) -> Sequence[Value | None]:
    """A QDQ group's operands, in QLinearConv's order."""
    data, weights, *bias = (region.graph.producers[value.name] for value in node.inputs if value)
    operands = [source.input(position) for source in (data, weights) for position in range(3)]
    scales = [_constant(source.input(1), np.float32) for source in (data, weights, *bias)]
    is_per_filter = scales[1].ndim == 1 and weights.attributes.get("axis", 1) == _filter_axis(node)
    need(scales[1].size == 1 or is_per_filter, "it is not per filter")
    factors = {node.attributes.get(name, 1) for name in ("alpha", "beta")}
    need(factors == {1} and not node.attributes.get("transA"), "it has a rare form")
    for source in bias:
        has_no_zero = source.input(2) is None or not _constant(source.input(2), np.int32).any()
        is_usual = has_no_zero and np.allclose(scales[2], scales[0] * scales[1], rtol=1e-5, atol=0)
        need(is_usual, "its bias has a scale of its own")
    return [*operands, quantize.input(1), quantize.input(2), bias[0].input(0) if bias else None]


def _static_layer(node: Node, operands: Sequence[Value | None]) -> Layer:
    data, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands
    x, y, weights = _steps(x_scale, x_zero), _steps(y_scale, y_zero), _weights(node, w, w_zero)
    scales, filters = _constant(w_scale, np.float32).ravel(), weights.shape[1]
    biases = _constant(bias, np.int32) if bias else np.zeros(filters, np.int32)
    need(scales.size in (1, filters) and biases.shape == (filters,), "it is not per filter")
    assert data is not None
    scales = np.broadcast_to(x.scale * scales / y.scale, filters)
    return Layer(node, data, x.zero, weights, biases, scales, y.zero)


def epilogue_for(region: Region, layer: Layer) -> tuple[Epilogue, dict[str, Operand]]:
    """From a product's sums to floats, or to what the store makes codes of. And its inputs."""
    output = only_output(region)
    if layer.scales is None:
        _, cast, *after = region.nodes
        need(cast.outputs[0].dtype == np.float32, "it is not float32")
        t = Translation(cast.outputs[0])
        return epilogue_of(t, after, cast.outputs[0], output), t.operands
    stored = _channels_last if layer.taps else tuple
    t, zero = Translation(output), float(layer.output_zero)
    codes = t("mul", t.slot(output), t.constant(layer.scales))
    codes = t("round", codes) if zero or layer.residual else codes  # The store rounds too.
    codes = t("add", codes, zero) if zero else codes
    if residual := layer.residual:
        other = t.operand(residual.codes, tuple(map(stored, residual.codes.observed)))
        limits = np.iinfo(residual.own.dtype)
        codes = t("at_most", float(limits.max), t("at_least", float(limits.min), codes))
        codes = _with_residual(t, codes, residual, other)
    t.redefine(output, codes)
    return Epilogue(t.program(output), accesses(t, stored(shape_of(output)), -1)), t.operands


def _channels_last(shape: Shape) -> Shape:
    return (shape[0], *shape[2:], shape[1])


def _with_residual(t: Translation, codes: Slot, residual: Residual, other: Slot) -> Slot:
    """In the order of the host's QLinearAdd, which decides how near-ties are rounded."""
    terms = [(codes, residual.own), (other, residual.steps)][:: -1 if residual.is_first else 1]
    ratios = [steps.scale / residual.result.scale for _, steps in terms]
    zeros = [
        ratio * np.float32(steps.zero) for ratio, (_, steps) in zip(ratios, terms, strict=True)
    ]
    fixed = float(np.float32(residual.result.zero) - (zeros[0] + zeros[1]))
    second = t("fma", terms[1][0], float(ratios[1]), fixed)
    return t("fma", terms[0][0], float(ratios[0]), second)


def _has_one_output(region: Region) -> bool:
    return len(region.outputs) == 1


_DEQUANTIZED = rules.op("DequantizeLinear")
_GROUP = rules.op(
    "QuantizeLinear",
    rules.either(
        *(rules.op(op, *[_DEQUANTIZED] * 3) for op in ("Conv", "Gemm")),
        *(
            rules.op(op, *[_DEQUANTIZED] * 2, where=lambda node: node.input(2) is None)
            for op in ("Conv", "Gemm", "MatMul")
        ),
    ),
)
_WITH_RESIDUAL = rules.op(
    "QuantizeLinear", rules.op("Add", rules.op("DequantizeLinear", _GROUP), _DEQUANTIZED)
)
_STATIC = rules.either(rules.op("QLinearConv"), rules.op("QLinearMatMul"), _GROUP, _WITH_RESIDUAL)
_DYNAMIC = rules.op("Cast", rules.op("MatMulInteger", rules.anything, rules.constant))

RULE = rules.union(
    rules.pattern(_STATIC, _has_one_output),
    rules.fuse(rules.pattern(_DYNAMIC, _has_one_output), is_elementwise),
)
