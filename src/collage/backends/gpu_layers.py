"""Reads a region as the layer that NVIDIA's libraries would be given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.graph.work import has_float_weights
from collage.kernels.family import need, shape_of
from collage.kernels.matching.anchor import anchor_of, constant_weights
from collage.kernels.matching.post_ops import Op, PostOp, per_channel, tail_of, with_post_ops

LAYERS = ("Conv", "Gemm", "MatMul")
_ACTIVATIONS: dict[PostOp, str] = {
    (Op.RELU, 0, 0): "ReLU",
    (Op.GELU_ERF, 0, 0): "GELU",
    (Op.SWISH, 1, 0): "Swish",
}


@dataclass(frozen=True)
class Window:
    """Of a convolution or a pool. The libraries take one padding for both sides of an axis."""

    taps: Sequence[int] = ()
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    pads: Sequence[int] = ()


def window_of(node: Node, taps: Sequence[int]) -> Window:
    attributes, sizes, rank = node.attributes, shape_of(node.reads[0])[2:], len(taps)
    need(rank in (1, 2), "it is neither 1-D nor 2-D")
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, auto_pad = attributes.get("pads") or [0] * 2 * rank, attributes.get("auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        need(max(dilations) == 1, "its padding has a rare form")
        axes = zip(sizes, taps, strides, strict=True)
        totals = [max(0, count - 1 - (size - 1) % stride) for size, count, stride in axes]
        pads = [(total + side) // 2 for side in (0, 1) for total in totals]
    need(pads[:rank] == pads[rank:], "its padding differs between the sides")
    return Window(taps, strides, dilations, pads[:rank])


@dataclass(frozen=True)
class Layer:
    """activation(convolution or product + residual + bias)"""

    depth: int  # the input's channels
    columns: int
    window: Window  # with no axes, for a product
    groups: int
    activation: str


def is_layer(node: Node) -> bool:
    return node.op in LAYERS and has_float_weights(node)


def layer_of(region: Region) -> Layer:
    before, node, _ = anchor_of(region, LAYERS)
    need(not before, "it has nodes in front of its layer")
    weights, bias, result = shape_of(constant_weights(node)), node.input(2), node.outputs[0]
    axis, window = -1, Window()
    need(bias is None or bias.is_constant, "its bias is not constant")
    if node.op == "Conv":
        axis, window = 1, window_of(node, weights[2:])
    else:
        need(len(weights) == 2, "its weights are not one matrix")
        need(not node.attributes.get("transA"), "its rows are transposed")
        need(bias is None or per_channel(bias, result, -1) is not None, "its bias differs by row")
    post_ops = tail_of(region, node, axis).post_ops
    rest = post_ops[1:] if post_ops and post_ops[0][0] == Op.RESIDUAL else post_ops
    need(
        len(rest) < 2 and _ACTIVATIONS.keys() >= {*rest}, "it does not fuse what follows the layer"
    )
    sides = shape_of(node.reads[0])[axis], shape_of(result)[axis]
    activation = _ACTIVATIONS[rest[0]] if rest else ""
    return Layer(*sides, window, node.attributes.get("group", 1), activation)


def with_tails(*ops: str, where: Callable[[Node], bool] = is_layer) -> rules.Rule:
    anchors = rules.either(*(rules.op(op, where=where) for op in ops))
    return rules.pattern(with_post_ops(anchors), lambda region: len(region.outputs) == 1)
