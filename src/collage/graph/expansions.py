"""Takes fused ops apart into the plain ones that kernels match. `fused.py` undoes that.

Only the usual forms are taken apart: in float32, and without a cache of past keys.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from collage.graph.declared import without_declared_sizes
from collage.graph.fused import is_part, mark
from collage.graph.graph import Value, op_of
from collage.graph.host import replace_all
from collage.graph.simplify import post_order
from collage.graph.types import inferred_types

_OLDEST_OPSET = 11
_GIVE_LENGTHS = ("com.microsoft.EmbedLayerNormalization", "ReduceSum")  # one for each of the batch


class _RareForm(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _RareForm


class _Expansion:
    """The parts of one node, in the making."""

    def __init__(
        self, node: onnx.NodeProto, values: Mapping[str, Value], makers: Mapping[str, str]
    ) -> None:
        self.node, self.values, self.makers = node, values, makers
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self.parts: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def inputs(self, count: int) -> list[str]:
        """Empty for those that are left out. There must be no further ones."""
        _need(not any(self.node.input[count:]))
        return [*self.node.input, *[""] * count][:count]

    def dims(self, name: str) -> Sequence[Any]:
        _need(name and self.values[name].dims)
        return self.values[name].dims or ()

    def size(self, name: str, axis: int) -> int:
        _need(isinstance(size := self.dims(name)[axis], int) and size > 0)
        return int(size)

    def __call__(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a part. Inputs that are not names become constants."""
        output = output or f"{self.node.output[0]}/{op}#{len(self.parts)}"
        names = [x if isinstance(x, str) else f"{output}/{i}" for i, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                array = np.asarray(x, np.float32 if isinstance(x, float) else None)
                self.constants.append(numpy_helper.from_array(array, name))
        name = self.node.name if output == self.node.output[0] else output
        self.parts.append(helper.make_node(op, names, [output], name, **attributes))
        return output


def _skip_normalization(op: str, parameters: int) -> Callable[[_Expansion], None]:
    def expand(e: _Expansion) -> None:
        x, skip, *factors, bias = e.inputs(3 + parameters)
        result, *statistics, total = [*e.node.output, "", "", ""][:4]
        _need(not any(statistics))
        total = e("Add", e("Add", x, bias) if bias else x, skip, output=total)
        epsilon = e.attributes.get("epsilon", 1e-12)
        e(op, total, *filter(None, factors), output=result, axis=-1, epsilon=epsilon)

    return expand


def _heads(e: _Expansion, x: str, count: int, size: int, order: Sequence[int]) -> str:
    return e("Transpose", e("Reshape", x, [0, 0, count, size]), perm=order)


def _scores(e: _Expansion, queries: str, keys: str, size: int, biases: Sequence[str]) -> str:
    scores = e("Mul", e("MatMul", queries, keys), e.attributes.get("scale") or size**-0.5)
    for bias in filter(None, biases):
        scores = e("Add", scores, bias)
    return scores


def _positions(e: _Expansion, x: str, axis: int) -> str:
    return e("Range", 0, e("Gather", e("Shape", x), axis), 1)


def _padding(e: _Expansion, mask: str, keys: str) -> str:
    """What is added to the scores, for a mask of ones and zeros or for each row's length."""
    if not mask:
        return ""
    if len(e.dims(mask)) == 1:
        _need(e.makers.get(mask) in _GIVE_LENGTHS)
        lengths = e("Reshape", e("Cast", mask, to=onnx.TensorProto.INT64), [0, 1, 1, 1])
        is_kept = e("Less", _positions(e, keys, 1), lengths)
    else:
        _need(len(e.dims(mask)) == 2)
        is_kept = e("Greater", e("Reshape", mask, [0, 1, 1, -1]), np.int32(0))
    return e("Where", is_kept, 0.0, e.attributes.get("mask_filter_value", -10_000.0))


def _attend(
    e: _Expansion, tensors: Sequence[str], widths: Sequence[int], count: int, biases: Sequence[str]
) -> None:
    """For queries, keys and values as [batch][position][all heads]."""
    _need(not any(e.node.output[1:]) and not any(width % count for width in widths))
    _need(not e.attributes.get("unidirectional") and not e.attributes.get("do_rotary"))
    orders = (0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)
    queries, keys, values = (
        _heads(e, x, count, width // count, order)
        for x, width, order in zip(tensors, widths, orders, strict=True)
    )
    weights = e("Softmax", _scores(e, queries, keys, widths[0] // count, biases), axis=3)
    heads = e("Transpose", e("MatMul", weights, values), perm=orders[0])
    e("Reshape", heads, [0, 0, widths[2]], output=e.node.output[0])


def _projected_attention(e: _Expansion) -> None:
    x, weights, bias, mask, past, attention_bias = e.inputs(6)
    _need(bias and not past)
    widths = e.attributes.get("qkv_hidden_sizes") or [e.size(weights, 1) // 3] * 3
    projected, ends = e("Add", e("MatMul", x, weights), bias), np.cumsum(widths)
    tensors = [
        e("Slice", projected, [end - width], [end], [2])
        for end, width in zip(ends, widths, strict=True)
    ]
    _attend(e, tensors, widths, e.attributes["num_heads"], [_padding(e, mask, x), attention_bias])


def _multi_head_attention(e: _Expansion) -> None:
    *tensors, bias, mask, attention_bias = e.inputs(6)
    _need(all(len(e.dims(x)) == 3 for x in tensors))
    widths = [e.size(x, 2) for x in tensors]
    biases = [_padding(e, mask, tensors[1]), attention_bias]
    if bias:
        tensors = [
            e("Add", x, e("Slice", bias, [end - width], [end]))
            for x, end, width in zip(tensors, np.cumsum(widths), widths, strict=True)
        ]
    _attend(e, tensors, widths, e.attributes["num_heads"], biases)


def _channel_split(e: _Expansion) -> None:
    """Slices are views, which a kernel reads without a copy and in the layout that they have."""
    x, stated = e.inputs(2)
    _need(e.makers.get(x) and stated not in e.makers)
    _need(len(e.dims(x)) == 4 and e.attributes.get("axis") in (1, -3) and all(e.node.output))
    widths = [e.size(output, 1) for output in e.node.output]
    for output, end, width in zip(e.node.output, np.cumsum(widths), widths, strict=True):
        e("Slice", x, [end - width], [end], [1], output=output)


_EXPANSIONS: Mapping[str, Callable[[_Expansion], None]] = {
    "Split": _channel_split,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.SkipLayerNormalization": _skip_normalization("LayerNormalization", 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_normalization(
        "SimplifiedLayerNormalization", 1
    ),
}


def expand_fused_ops(model: onnx.ModelProto, folder: Path) -> None:
    graph = model.graph
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset < _OLDEST_OPSET or not any(op_of(node) in _EXPANSIONS for node in graph.node):
        return
    types = inferred_types(without_declared_sizes(model), folder)
    values = {name: Value(name, type_proto) for name, type_proto in types.items()}
    makers = {name: op_of(node) for node in graph.node for name in node.output}
    makers |= {value.name: "" for value in graph.input}
    nodes, constants = [], []
    for node in graph.node:
        try:
            _need(op_of(node) in _EXPANSIONS and values[node.input[0]].dtype == np.float32)
            _EXPANSIONS[op_of(node)](expansion := _Expansion(node, values, makers))
        except _RareForm:
            nodes.append(node)
        else:
            mark(expansion.parts, node)
            nodes += expansion.parts
            constants += expansion.constants
    graph.initializer.extend(constants)
    if any(map(is_part, nodes)):
        replace_all(graph.node, post_order(nodes, [output.name for output in graph.output]))
