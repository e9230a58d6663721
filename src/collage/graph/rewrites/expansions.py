"""Takes fused ops apart into the plain ones that kernels match. `fused.py` undoes that.

Only the usual forms are taken apart: in float32, and ONNX Runtime's without past keys.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from collage.graph.fused import mark
from collage.graph.graph import op_of
from collage.graph.host import literal_session
from collage.graph.rewrites.draft import Draft, Nodes
from collage.runtime import ort

_LONGEST_FRAME = 1024  # Beyond it, a fast Fourier transform beats a product.
_LOWEST = float(np.finfo(np.float32).min)
_OLDEST_OPSET = 11
_ZEROES_MASKED_QUERIES = 1, 28  # The host does from this release on.
_GIVE_LENGTHS = ("com.microsoft.EmbedLayerNormalization", "ReduceSum")  # one for each of the batch


class _RareForm(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _RareForm


class _Expansion:
    """The parts of one node, in the making."""

    def __init__(self, node: onnx.NodeProto, draft: Draft, makers: Mapping[str, str]) -> None:
        self.node, self.draft, self.makers = node, draft, makers
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self.parts: Nodes = []

    def inputs(self, count: int) -> list[str]:
        """Empty for those that are left out. There must be no further ones."""
        _need(not any(self.node.input[count:]))
        return [*self.node.input, *[""] * count][:count]

    def dims(self, name: str) -> Sequence[Any]:
        _need(name and self.draft.values[name].dims)
        return self.draft.values[name].dims or ()

    def size(self, name: str, axis: int) -> int:
        _need(isinstance(size := self.dims(name)[axis], int) and size > 0)
        return int(size)

    def array(self, name: str) -> NDArray[Any]:
        _need(self.draft.values[name].is_constant)
        return self.draft.values[name].array()

    def whole(self) -> Nodes:
        """The node with copies of the constants that only it reads, as those will be dropped."""
        node, constants = onnx.NodeProto(), []
        node.CopyFrom(self.node)
        read = {name for part in self.parts for name in part.input}
        for position, name in enumerate(node.input):
            if name and name not in read:
                node.input[position] = own = f"{node.output[0]}/input{position}"
                tensor = numpy_helper.from_array(self.array(name))
                constants.append(helper.make_node("Constant", [], [own], value=tensor))
        return [*constants, node]

    def __call__(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a part. Inputs that are not names become constants."""
        output = output or f"{self.node.output[0]}/{op}#{len(self.parts)}"
        names = [x if isinstance(x, str) else f"{output}/{i}" for i, x in enumerate(inputs)]
        for name, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                self.draft.constant(name, np.asarray(x, "f4" if isinstance(x, float) else None))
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
    heads = _weighed(e, queries, keys, values, widths[0] // count, biases)
    e("Reshape", e("Transpose", heads, perm=orders[0]), [0, 0, widths[2]], output=e.node.output[0])


def _weighed(
    e: _Expansion, queries: str, keys: str, values: str, size: int, biases: Sequence[str]
) -> str:
    scores = e("Mul", e("MatMul", queries, keys), e.attributes.get("scale") or size**-0.5)
    for bias in filter(None, biases):
        scores = e("Add", scores, bias)
    return e("MatMul", e("Softmax", scores, axis=3), values)


def _standard_attention(e: _Expansion) -> None:
    """Of opset 23. A query whose keys are all masked gives zeros."""
    *tensors, mask, past_keys, past_values = e.inputs(6)
    presents = [name for name in e.node.output[1:] if name]
    _need(len(presents) == bool(past_keys) + bool(past_values) != 1 and not any(e.node.output[3:]))
    _need(not mask or ort.RELEASE >= _ZEROES_MASKED_QUERIES)
    known = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}
    _need(all(name in known or not value for name, value in e.attributes.items()))
    _need({len(e.dims(x)) for x in tensors} in ({3}, {4}))
    if is_flat := len(e.dims(tensors[0])) == 3:
        counts = [e.attributes[f"{kind}_num_heads"] for kind in ("q", "kv", "kv")]
        sizes = [e.size(x, 2) // count for x, count in zip(tensors, counts, strict=True)]
        tensors = [
            _heads(e, *own, (0, 2, 1, 3)) for own in zip(tensors, counts, sizes, strict=True)
        ]
    else:
        counts, sizes = [e.size(x, 1) for x in tensors], [e.size(tensors[0], 3)]
    count, shared, _ = counts
    for position, past, present in zip((1, 2), (past_keys, past_values), presents, strict=False):
        tensors[position] = e("Concat", past, tensors[position], axis=2, output=present)
    if shared < count:  # Neighbouring heads share their keys and values.
        picks = np.arange(count) * shared // count
        tensors[1:] = [e("Gather", x, picks, axis=1) for x in tensors[1:]]
    bias = _bias(e, mask, 1 if is_flat else 2, past_keys)
    keys = e("Transpose", tensors[1], perm=(0, 1, 3, 2))
    result = _weighed(e, tensors[0], keys, tensors[2], sizes[0], [bias])
    if mask:
        result = e("Where", e("Greater", e("ReduceMax", bias, [-1]), _LOWEST), result, 0.0)
    if is_flat:
        e("Reshape", e("Transpose", result, perm=(0, 2, 1, 3)), [0, 0, count * sizes[2]])
    e.parts[-1].output[0] = e.node.output[0]


def _bias(e: _Expansion, mask: str, axis: int, past: str) -> str:
    """For its mask and for causality. `axis` counts the positions of its queries and keys."""
    bias = ""
    if mask:
        dtype = e.draft.values[mask].dtype
        _need(dtype in (np.bool_, np.float32))
        bias = e("Where", mask, 0.0, _LOWEST) if dtype == np.bool_ else e("Max", mask, _LOWEST)
    if e.attributes.get("is_causal"):
        queries, keys = (_positions(e, x, axis) for x in e.node.input[:2])
        if past:  # All of it is seen.
            length = e("Gather", e("Shape", past), 2)
            keys = e("Concat", e("Sub", _positions(e, past, 2), length), keys, axis=0)
        is_future = e("Less", e("Unsqueeze", queries, [1]), keys)
        bias = e("Where", is_future, _LOWEST, bias or 0.0)
    return bias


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


def _short_time_fourier(e: _Expansion) -> None:
    """A convolution with each frequency's windowed cosine and sine."""
    signal, step, window, length = e.inputs(4)
    _need((window or length) and tuple(e.dims(signal)[2:]) in ((), (1,)))
    taper = e.array(window) if window else np.ones(e.array(length).item())
    _need(0 < (size := len(taper)) <= _LONGEST_FRAME)
    responses = _impulse_responses(taper, e.attributes.get("onesided", 1), e.draft.folder)
    filters = responses.reshape(size, 1, -1).T
    spectra = e("Conv", e("Reshape", signal, [0, 1, -1]), filters, strides=[e.array(step).item()])
    frames = e("Transpose", spectra, perm=(0, 2, 1))
    e("Reshape", frames, [0, 0, len(filters) // 2, 2], output=e.node.output[0])


def _impulse_responses(taper: NDArray[Any], onesided: int, folder: Path) -> NDArray[Any]:
    """The host's own. Where a part should be zero, its sign and so a phase follow their errors."""
    arrays = np.eye(len(taper), dtype=np.float32)[..., None], np.array(1), taper.astype(np.float32)
    names = "impulses", "step", "window"
    node = helper.make_node("STFT", names, ["spectra"], onesided=onesided)
    constants = list(map(numpy_helper.from_array, arrays, names))
    graph = helper.make_graph([node], "stft", [], [onnx.ValueInfoProto(name="spectra")], constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return np.asarray(literal_session(model, folder).run(None, {})[0])


_EXPANSIONS: Mapping[str, Callable[[_Expansion], None]] = {
    "Attention": _standard_attention,
    "STFT": _short_time_fourier,
    "Split": _channel_split,
    "com.microsoft.Attention": _projected_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.SkipLayerNormalization": _skip_normalization("LayerNormalization", 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_normalization(
        "SimplifiedLayerNormalization", 1
    ),
}


def expand_fused_ops(draft: Draft, nodes: Nodes) -> Nodes:
    if draft.opsets.get("", 0) < _OLDEST_OPSET:
        return nodes
    makers = {name: op_of(node) for node in nodes for name in node.output}
    makers |= {value.name: "" for value in draft.model.graph.input}
    result: Nodes = []
    for node in nodes:
        try:
            _need(op_of(node) in _EXPANSIONS and draft.values[node.input[0]].dtype == np.float32)
            _EXPANSIONS[op_of(node)](expansion := _Expansion(node, draft, makers))
            mark(expansion.parts, expansion.whole())
        except _RareForm:
            result.append(node)
        else:
            result += expansion.parts
    return result
