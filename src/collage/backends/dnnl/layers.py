"""Offers Conv, MatMul and Gemm with constant weights, and describes them to routine.cpp.

A convolution has one knob. If `blocked`, it works in the host's blocked layout. If not, oneDNN
chooses a layout, and the tensors are reordered in each call.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.abi import Routine
from collage.kernels.family import (
    Call,
    Constant,
    Family,
    Knobs,
    Operand,
    Unsupported,
    need,
    only_output,
    shape_of,
)
from collage.kernels.matching.post_ops import Tail, per_channel, tail_of, with_post_ops
from collage.plan.target import Target

_PADDINGS = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 2}
_ROWS = 3  # of windows and of post-ops in a layer


@dataclass(frozen=True)
class _Layer:
    """`Layer` in routine.cpp, less its post-ops."""

    threads: int
    rank: int
    is_convolution: bool = False
    input_block: int = 0
    output_block: int = 0
    padding: int = 0
    windows: Sequence[tuple[int, int, int, int]] = ()  # stride, dilation and the two pads

    def packed(self, tail: Tail) -> NDArray[np.int32]:
        *numbers, windows = astuple(self)
        data = struct.pack("7i", *numbers, len(tail.post_ops))
        for form, rows in (("4i", windows), ("iff", tail.post_ops)):
            table = b"".join(struct.pack(form, *row) for row in rows)
            data += table.ljust(_ROWS * struct.calcsize(form), b"\0")
        return np.frombuffer(data, np.int32)


def _call(
    region: Region,
    node: Node,
    layer: _Layer,
    tail: Tail,
    weights: Callable[[], NDArray[Any]],
    bias: NDArray[Any],
) -> Call:
    """`weights` has its filters first, after an axis of groups if it is a convolution's."""
    need(all(value.dtype == np.float32 for value in node.reads), "it is not all float32")
    need(not node.reads[0].is_constant and all(shape_of(node.input(1))), "it is constant or empty")
    need(len(tail.post_ops) <= _ROWS, f"it has over {_ROWS} post-ops")

    def scaled() -> NDArray[np.float32]:
        array = weights()
        rows = array.reshape(len(tail.scale), -1) * tail.scale.astype(np.float32)[:, None]
        return np.reshape(rows, array.shape)

    inputs: dict[str, Operand] = {  # in the order in which routine.cpp counts them
        "layer": Constant(lambda: layer.packed(tail), "int32"),
        "input": node.reads[0],
        "weights": Constant(scaled),
        "bias": Constant(lambda: bias * tail.scale + tail.shift),
        **({"residual": tail.residual} if tail.residual else {}),
    }
    blocked = ["input"] * bool(layer.input_block) + ["residual", "output"] * bool(
        layer.output_block
    )
    return Call(Routine(), inputs, {"output": only_output(region)}, frozenset(blocked))


def _anchor(region: Region, *ops: str) -> tuple[Node, Value]:
    nodes = [node for node in region.nodes if node.op in ops]
    weights = nodes[0].input(1) if len(nodes) == 1 else None
    if weights is None or not weights.is_constant:
        raise Unsupported(f"it has not one {' or '.join(ops)} with constant weights")
    return nodes[0], weights


def _convolution(region: Region, knobs: Knobs, target: Target) -> Call:
    node, weights = _anchor(region, "Conv")
    bias, attributes = node.input(2), node.attributes
    filters, channels, *taps = shape_of(weights)
    axes, groups, padding = (
        len(taps),
        attributes.get("group", 1),
        attributes.get("auto_pad", "NOTSET"),
    )
    need(1 <= axes <= _ROWS, "it has over three spatial axes")
    need(bias is None or bias.is_constant, "its bias is not constant")
    strides, dilations = (attributes.get(name) or [1] * axes for name in ("strides", "dilations"))
    pads = (padding == "NOTSET" and attributes.get("pads")) or [0] * 2 * axes
    is_usual = padding in ("NOTSET", "VALID") or (padding in _PADDINGS and set(dilations) == {1})
    need(is_usual and max(*strides, *dilations, *pads) < 2**31, "its window has a rare form")
    block = target.instructions.block if knobs["blocked"] else 0
    layer = _Layer(
        target.threads,
        axes + 2,
        is_convolution=True,
        input_block=block if block and channels * groups % block == 0 else 0,
        output_block=block,
        padding=_PADDINGS[padding],
        windows=list(zip(strides, dilations, pads[:axes], pads[axes:], strict=True)),
    )
    return _call(
        region,
        node,
        layer,
        tail_of(region, node, channel_axis=1),
        lambda: weights.array().reshape(groups, filters // groups, channels, *taps),
        bias.array() if bias else np.zeros(1),
    )


def _convolution_variants(region: Region, target: Target) -> list[Knobs]:
    _convolution(region, {"blocked": 0}, target)
    shape, block = shape_of(region.outputs[0]), target.instructions.block
    fits_blocks = len(shape) == 4 and block and shape[1] % block == 0
    return [{"blocked": 1}, {"blocked": 0}] if fits_blocks else [{"blocked": 0}]


def _product(region: Region, knobs: Knobs, target: Target) -> Call:
    node, weights = _anchor(region, "MatMul", "Gemm")
    term, attributes = node.input(2), node.attributes
    need(len(shape_of(weights)) == 2, "its weights are not one matrix")
    need(not attributes.get("transA"), "its rows are transposed")
    rank = len(shape_of(node.inputs[0]))
    need(rank <= 8, "its input has over 8 axes")
    bias = np.zeros(1)
    if term is not None and (beta := attributes.get("beta", 1.0)):
        numbers = per_channel(term, node.outputs[0], -1)
        if numbers is None:
            raise Unsupported("what it adds is not a constant row")
        bias = numbers * beta

    def matrix() -> NDArray[Any]:
        array: NDArray[Any] = weights.array() * np.float32(attributes.get("alpha", 1.0))
        return array if attributes.get("transB") else array.T

    tail = tail_of(region, node, channel_axis=-1)
    return _call(region, node, _Layer(target.threads, rank), tail, matrix, bias)


def _product_variants(region: Region, target: Target) -> list[Knobs]:
    _product(region, {}, target)
    return [{}]


def _layers(*ops: str) -> rules.Rule:
    anchors = rules.either(*(rules.op(name, rules.anything, rules.constant) for name in ops))
    return rules.pattern(with_post_ops(anchors), lambda region: len(region.outputs) == 1)


FAMILIES = {
    family.label: family
    for family in (
        Family("conv", _layers("Conv"), _convolution_variants, _convolution),
        Family("product", _layers("MatMul", "Gemm"), _product_variants, _product),
    )
}
