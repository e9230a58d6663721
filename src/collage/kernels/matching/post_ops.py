"""What libraries fuse behind a convolution or product: the patterns, and how to read a match."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.family import Unsupported, need, only_output, shape_of
from collage.rules import anything, constant, either, op, optional
from collage.rules.pattern import Pattern

_FLOAT_MAX = float(np.finfo(np.float32).max)


class Op(IntEnum):
    """In the order of `ALGORITHMS` in the dnnl backend's routine.cpp."""

    RESIDUAL = 0
    RELU = 1
    CLIP = 2
    SIGMOID = 3
    TANH = 4
    HARD_SIGMOID = 5
    HARD_SWISH = 6
    SWISH = 7
    GELU_ERF = 8
    GELU_TANH = 9


PostOp = tuple[Op, float, float]  # with oneDNN's alpha and beta

_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu")


def _activated(x: Pattern) -> Pattern:
    """`x`, alone or with an activation in one of the ways that exporters write it."""
    scaled = either(op("Div", anything, constant), op("Mul", anything, constant))
    gate = op("Add", op("Erf", scaled), constant)
    return either(
        x,
        *(op(name, x) for name in _ACTIVATIONS),
        op("Mul", x, either(op("Sigmoid"), op("HardSigmoid"), op("Mul", gate, constant))),
        op("Mul", op("Mul", x, gate), constant),
        op("Mul", op("Mul", x, constant), gate),
    )


def with_post_ops(anchor: Pattern) -> Pattern:
    """Normalisation, bias, activation, residual and activation, each of them optional."""
    activated = _activated(optional("Add", optional("BatchNormalization", anchor), constant))
    return either(activated, _activated(op("Add", activated, anything)))


@dataclass
class Tail:
    """What follows the anchor: a scale and a shift for each channel, and then the post-ops."""

    scale: NDArray[np.float64]
    shift: NDArray[np.float64]
    post_ops: list[PostOp] = field(default_factory=list)
    residual: Value | None = None


def tail_of(region: Region, anchor: Node, channel_axis: int) -> Tail:
    result = anchor.outputs[0]
    channels = shape_of(result)[channel_axis]
    inner = {node.outputs[0]: node for node in region.nodes}
    need(all(node.opset >= 7 for node in region.nodes if node is not anchor), "it has an old form")

    def up_to(value: Value | None) -> Tail:
        if value is result:
            return Tail(np.ones(channels), np.zeros(channels))
        if value is None or value not in inner or value.observed != result.observed:
            raise Unsupported("what follows it is not a chain that keeps its shape")
        node = inner[value]
        if node.op == "BatchNormalization":
            need(channel_axis % len(shape_of(result)) == 1, "it is normalised along another axis")
            return _normalized(up_to(node.input(0)), node)
        if node.op == "Add":
            first, other = sorted(filter(None, node.inputs), key=lambda v: v not in inner)
            need(other not in inner, "it adds two of its own values")
            return _added(up_to(first), other, result, channel_axis)
        x, post_op = _gated(node, inner) if node.op == "Mul" else (node.reads[0], _activation(node))
        tail = up_to(x)
        tail.post_ops.append(post_op)
        return tail

    return up_to(only_output(region))


def per_channel(value: Value, result: Value, axis: int) -> NDArray[Any] | None:
    """A constant's numbers, if it has one for each of the result's channels or one for all."""
    rank, shape = len(shape_of(result)), shape_of(value)
    if not value.is_constant or len(shape) > rank:
        return None
    along = ((1,) * (rank - len(shape)) + shape)[axis]
    return value.array().ravel() if along == math.prod(shape) else None


def _added(tail: Tail, other: Value, result: Value, channel_axis: int) -> Tail:
    if not tail.post_ops and (bias := per_channel(other, result, channel_axis)) is not None:
        tail.shift += bias
        return tail
    need(other.observed == result.observed, "what it adds is neither a bias nor of its shape")
    need(tail.residual is None, "it adds two residuals")
    tail.residual = other
    tail.post_ops.append((Op.RESIDUAL, 0, 0))
    return tail


def _normalized(tail: Tail, node: Node) -> Tail:
    need(not tail.post_ops, "it is normalised behind an activation or a residual")
    is_usual = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    need(is_usual and len(node.outputs) == 1, "its normalisation has a rare form")
    parameters = [value for value in node.inputs[1:] if value and value.is_constant]
    need(len(parameters) == 4, "its normalisation is not constant")
    scale, bias, mean, variance = (value.array().astype(np.float64) for value in parameters)
    factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return Tail(tail.scale * factor, (tail.shift - mean) * factor + bias)


def _activation(node: Node) -> PostOp:
    attributes = node.attributes
    if node.op == "Clip":
        low, high = (
            _number(bound) if (bound := node.input(position)) else attributes.get(name, default)
            for position, name, default in ((1, "min", -_FLOAT_MAX), (2, "max", _FLOAT_MAX))
        )
        need(low is not None and high is not None and low <= high, "its bounds are not a range")
        return Op.CLIP, low or 0, high or 0
    # At minus infinity, oneDNN would give 0 where the host gives NaN.
    need(node.op != "LeakyRelu" or attributes.get("alpha") != 0, "its LeakyRelu has no slope")
    post_ops: dict[str, PostOp] = {
        "Relu": (Op.RELU, 0, 0),
        "LeakyRelu": (Op.RELU, attributes.get("alpha", 0.01), 0),
        "Sigmoid": (Op.SIGMOID, 0, 0),
        "Tanh": (Op.TANH, 0, 0),
        "HardSigmoid": (Op.HARD_SIGMOID, attributes.get("alpha", 0.2), attributes.get("beta", 0.5)),
        "HardSwish": (Op.HARD_SWISH, 1 / 6, 0.5),
        "Gelu": (Op.GELU_TANH if attributes.get("approximate") == "tanh" else Op.GELU_ERF, 0, 0),
    }
    need(node.op in post_ops, f"it does not fuse {node.op}")
    return post_ops[node.op]


def _gated(product: Node, inner: dict[Value, Node]) -> tuple[Value, PostOp]:
    """Reads x * sigmoid(x), x * hard_sigmoid(x) or x * (1 + erf(x / sqrt(2))) / 2."""

    def factors(value: Value) -> list[Value]:
        if value in inner and inner[value].op == "Mul":
            return [factor for part in inner[value].inputs if part for factor in factors(part)]
        return [value]

    def made_by(op: str, value: Value | None) -> Node | None:
        return inner[value] if value in inner and inner[value].op == op else None

    def besides(op: str, value: Value | None, number: float) -> Value | None:
        """The other operand, if the value is made by this op with this number."""
        pair = node.inputs if (node := made_by(op, value)) else (None, None)
        orders = [pair] if op == "Div" else [pair, pair[::-1]]
        return next((x for x, other in orders if _is_about(other, number)), None)

    found = Counter(factors(product.outputs[0]))
    halves = [value for value in found.elements() if _is_about(value, 0.5)][:1]
    for gate in found:
        if (node := made_by("Sigmoid", gate)) and found == Counter([gate, node.reads[0]]):
            return node.reads[0], (Op.SWISH, 1, 0)
        if (node := made_by("HardSigmoid", gate)) and found == Counter([gate, node.reads[0]]):
            return node.reads[0], (Op.HARD_SWISH, *_activation(node)[1:])
        if halves and (node := made_by("Erf", besides("Add", gate, 1))):
            scaled = node.reads[0]
            x = besides("Div", scaled, math.sqrt(2)) or besides("Mul", scaled, math.sqrt(0.5))
            if x and found == Counter([gate, x, *halves]):
                return x, (Op.GELU_ERF, 0, 0)
    raise Unsupported("its product is not an activation that it has")


def _number(value: Value | None) -> float | None:
    is_number = value is not None and value.is_constant and math.prod(shape_of(value)) == 1
    return float(value.array().item()) if value and is_number else None


def _is_about(value: Value | None, number: float) -> bool:
    found = _number(value)
    return found is not None and math.isclose(found, number, rel_tol=2e-7)
