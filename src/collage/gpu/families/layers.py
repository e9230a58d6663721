"""Reads convolutions and products with constant weights, and what libraries fuse behind them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.gpu.call import Tensor, Weights
from collage.gpu.codegen.images import Pair, Window
from collage.gpu.codegen.tiling import Problem
from collage.gpu.layout import channels_last, image_shape, operand, row_major
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.graph.work import has_float_weights
from collage.kernels.family import Unsupported, need, only_output, shape_of
from collage.kernels.matching.anchor import anchor_of, constant_weights
from collage.kernels.matching.post_ops import Op, PostOp, Tail, per_channel, tail_of, with_post_ops
from collage.kernels.sizes import round_up

OPS = ("Conv", "Gemm", "MatMul")
_ACTIVATIONS: dict[PostOp, str] = {
    (Op.RELU, 0, 0): "relu",
    (Op.GELU_ERF, 0, 0): "gelu",
    (Op.SWISH, 1, 0): "swish",
}


def window_of(node: Node, taps: Sequence[int]) -> Window:
    """Of a convolution or a pool."""
    attributes, rank, sizes = node.attributes, len(taps), image_shape(node.reads[0])[2:]

    def pair(given: Sequence[int] | None, neutral: int) -> Pair:
        return (neutral, neutral, *(given or ()))[-2:]

    strides, dilations = (pair(attributes.get(name), 1) for name in ("strides", "dilations"))
    taps, stated = pair(taps, 1), attributes.get("pads") or ()
    pads = [*pair(stated[:rank], 0), *pair(stated[rank:], 0)]
    auto_pad = attributes.get("auto_pad", "NOTSET")
    if auto_pad != "NOTSET":
        need(dilations == (1, 1), "its padding has a rare form")
        axes = zip(sizes, taps, strides, strict=True)
        totals = [max(0, n - 1 - (size - 1) % s) * (auto_pad != "VALID") for size, n, s in axes]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        pads = [*before, *np.subtract(totals, before).tolist()]
    need(min(pads) >= 0, "its padding has a rare form")
    return Window(taps, strides, dilations, tuple(pads[:2]), tuple(pads[2:]))


@dataclass(frozen=True)
class Layer:
    """A product is a convolution with one tap, over images of one pixel."""

    node: Node
    problem: Problem

    @property
    def is_convolution(self) -> bool:
        return self.node.op == "Conv"

    @property
    def groups(self) -> int:
        return int(self.node.attributes.get("group", 1))

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_convolution else -1

    def tensor(self, value: Value, dtype: str | None) -> Tensor:
        """With the channels last."""
        return (channels_last if self.is_convolution else row_major)(value, dtype)

    def input(self, dtype: str) -> Tensor | Weights:
        data = self.node.reads[0]
        padded = self.is_convolution and channels_last(data, dtype, self.problem.image[3])
        return operand(padded or row_major(data, dtype))

    def aligned(self, multiple: int) -> "Layer":
        """With channels of zeros, up to a multiple."""
        *pixels, channels = self.problem.image
        may_pad = self.is_convolution and self.groups == 1
        need(may_pad or not channels % multiple, f"its depth is no multiple of {multiple}")
        image = *pixels, round_up(channels, multiple)
        return replace(self, problem=replace(self.problem, image=image))

    def filters(self) -> NDArray[Any]:
        """As [column][y][x][channel]."""
        weights, attributes = constant_weights(self.node).array(), self.node.attributes
        if not self.is_convolution:
            matrix = weights if attributes.get("transB") else weights.T
            return np.asarray(matrix[:, None, None] * np.float32(attributes.get("alpha", 1)))
        spare = self.problem.image[3] // self.groups - weights.shape[1]
        filters = np.moveaxis(weights, 1, -1).reshape(len(weights), *self.problem.window.taps, -1)
        return np.pad(filters, [(0, 0)] * 3 + [(0, spare)])

    def bias(self) -> NDArray[Any]:
        own, beta = self.node.input(2), self.node.attributes.get("beta", 1)
        given = own.array().ravel() * beta if own and beta else 0.0
        return np.broadcast_to(given, self.problem.columns)


def layer_of(node: Node) -> Layer:
    weights, result = shape_of(constant_weights(node)), node.outputs[0]
    data, bias = shape_of(node.input(0)), node.input(2)
    need(bias is None or bias.is_constant, "its bias is not constant")
    if node.op == "Conv":
        (images, channels, *sizes), (_, columns, *extent) = map(
            image_shape, (node.reads[0], result)
        )
        window = window_of(node, weights[2:])
        return Layer(node, Problem((images, *sizes, channels), window, tuple(extent), columns))
    need(len(weights) == 2, "its weights are not one matrix")
    need(not node.attributes.get("transA"), "its rows are transposed")
    need(bias is None or per_channel(bias, result, -1) is not None, "its bias differs by row")
    image = math.prod(data[:-1]), 1, 1, data[-1]
    return Layer(node, Problem(image, Window((1, 1)), (1, 1), shape_of(result)[-1]))


def is_layer(node: Node) -> bool:
    return node.op in OPS and has_float_weights(node)


def anchored(region: Region) -> tuple[Layer, Sequence[Node]]:
    """Its layer, and the nodes behind that."""
    before, anchor, after = anchor_of(region, OPS)
    need(not before, "it has nodes in front of its layer")
    return layer_of(anchor), after


@dataclass(frozen=True)
class Fused:
    """activation(layer + residual + bias), or a stack of layers on one input with their biases."""

    layers: Sequence[Layer]
    tails: Sequence[Tail]
    results: Sequence[Value]
    activation: str

    @property
    def problem(self) -> Problem:
        return replace(self.layers[0].problem, stack=len(self.layers))

    @property
    def residual(self) -> Value | None:
        return self.tails[0].residual

    def aligned(self, multiple: int) -> "Fused":
        return replace(self, layers=[layer.aligned(multiple) for layer in self.layers])

    def filters(self) -> NDArray[Any]:
        """As [stack][column][y][x][channel]."""
        scales = (tail.scale.astype(np.float32).reshape(-1, 1, 1, 1) for tail in self.tails)
        return np.stack([own.filters() * s for own, s in zip(self.layers, scales, strict=True)])

    def bias(self, dtype: str) -> Weights:
        def shifts() -> NDArray[Any]:
            pairs = zip(self.layers, self.tails, strict=True)
            return np.stack([layer.bias() * tail.scale + tail.shift for layer, tail in pairs])

        return Weights(shifts, self.problem.stack * self.problem.columns, dtype)

    def output(self, dtype: str) -> Tensor:
        first, *others = self.results
        return replace(self.layers[0].tensor(first, dtype), stacked=tuple(others))

    def inputs(self, dtype: str) -> dict[str, Tensor | Weights]:
        """As libraries take them."""
        layer, problem = self.layers[0], self.problem
        size = problem.stack * problem.columns * problem.depth // layer.groups
        inputs = {"input": layer.input(dtype), "weights": Weights(self.filters, size, dtype)}
        if self.residual:
            inputs["residual"] = operand(layer.tensor(self.residual, dtype))
        return inputs | {"bias": self.bias(dtype)}


def fused_of(region: Region) -> Fused:
    graph, anchors = region.graph, list(filter(is_layer, region.nodes))
    parts = [region]
    if len(anchors) > 1:
        members = ({node.index, *graph.successors[node.index]} & region.members for node in anchors)
        parts = [Region.of(graph, own) for own in members]
        need(sum(map(len, parts)) == len(region), "it is not a stack of layers")
    layers = [anchored(part)[0] for part in parts]
    tails = [
        tail_of(part, own.node, own.channel_axis) for part, own in zip(parts, layers, strict=True)
    ]
    if len(anchors) > 1:
        is_alike = len({(layer.node.reads[0], layer.problem) for layer in layers}) == 1
        need(is_alike and not any(tail.post_ops for tail in tails), "it is not a stack of layers")
        need(layers[0].problem.columns % 8 == 0, "its columns are no multiple of 8")
    post_ops = tails[0].post_ops
    rest = post_ops[1:] if post_ops and post_ops[0][0] == Op.RESIDUAL else post_ops
    if rest[1:] or (rest and rest[0] not in _ACTIVATIONS):
        raise Unsupported("it does not fuse what follows the layer")
    activation = _ACTIVATIONS[rest[0]] if rest else ""
    return Fused(layers, tails, list(map(only_output, parts)), activation)


def with_tails(*ops: str, where: Callable[[Node], bool] = is_layer) -> rules.Rule:
    anchors = rules.either(*(rules.op(op, where=where) for op in ops))
    return rules.pattern(with_post_ops(anchors), lambda region: len(region.outputs) == 1)


def _stacks(scope: Region) -> Iterator[rules.Offer]:
    """Such as the products for queries, keys and values."""
    graph, groups = scope.graph, defaultdict(list)
    for node in (node for node in scope.nodes if node.op == "MatMul" and is_layer(node)):
        readers = [graph.nodes[index] for index in graph.successors[node.index]]
        is_biased = (
            [reader.op for reader in readers] == ["Add"]
            and readers[0].index in scope.members
            and any(value.is_constant for value in readers[0].reads)
        )
        groups[node.reads[0], node.reads[1].shape].append([node, *readers * is_biased])
    for group in groups.values():
        if len(group) > 1:
            yield rules.Offer(Region.of(graph, (node.index for nodes in group for node in nodes)))


STACKS = rules.Rule(_stacks)
