"""Which nodes each version of TensorRT takes.

The facts are from the operator tables of https://github.com/onnx/onnx-tensorrt: `operators.md`,
later `docs/operators.md`, on the branches 6.0, 7.0, 7.1, 7.2.1, 8.0-GA, 8.2-GA, 8.4-GA, 8.5-GA,
8.6-GA, 9.0-GA, 9.1, 9.2, 9.3, 10.0-GA and 10.1-GA. Those on implicit batch are from the importers
of branch 6.0. Left out are control flow, random ops, ops that ONNX has dropped, and DeformConv.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from collage.graph.graph import Node

Version = tuple[int, int]
OLDEST: Version = (6, 0)
EXPLICIT_BATCH: Version = (7, 0)
_INT64: Version = (9, 0)  # Before, it is narrowed to 32 bits.
_STILL: Version = (10**6, 0)
_MOST_DIMS = 8

_REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""
_ADDED: dict[Version, str] = {
    (6, 0): f"""Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool
        BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos Cosh DepthToSpace Div
        Dropout Elu Exp Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool HardSigmoid
        Identity InstanceNormalization LeakyRelu Log LogSoftmax LRN MatMul Max MaxPool Mean Min Mul
        Neg Pad Pow PRelu Reciprocal Relu Reshape Resize Selu Shape Sigmoid Sin Sinh Slice Softmax
        Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu TopK
        Transpose Unsqueeze Upsample {_REDUCTIONS}""",
    (7, 0): """And ConstantOfShape DequantizeLinear Equal Erf Expand Greater GRU Less LSTM Not Or
        QuantizeLinear Range RNN Size Tile Where""",
    (7, 2): """Celu CumSum EyeLike GatherElements GlobalLpPool GreaterOrEqual LessOrEqual
        LpNormalization LpPool ReverseSequence""",
    (8, 0): "NonMaxSuppression",
    (8, 2): "Einsum GatherND IsNaN Round Scatter ScatterElements ScatterND Sign",
    (8, 4): "HardSwish Shrink Xor",
    (8, 5): "GridSample MeanVarianceNormalization Mod NonZero OneHot RoiAlign Trilu",
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (9, 1): "CastLike",
    (9, 2): "Hardmax",
    (10, 0): "Gelu Mish",
}
_SINCE = {op: version for version, ops in _ADDED.items() for op in ops.split()}

# The ops that take more than floats. Tables before 8.0 give no types, so its types stand for them.
_MOVING = """Cast CastLike Concat Expand EyeLike Flatten Gather GatherElements GatherND Identity
    OneHot Reshape ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze
    Where"""
_TAKE_BOOLEANS = frozenset(f"{_MOVING} And Not Or Xor".split())
_TAKE_INTEGERS_SINCE = {
    op: version
    for version, ops in {
        OLDEST: f"""{_MOVING} Abs Add DepthToSpace Div Equal Greater GreaterOrEqual Less LessOrEqual
            Max Mean Min Mod Mul Neg Pad Range Scatter ScatterElements ScatterND Shrink Sign
            SpaceToDepth Sub Sum""",
        (8, 6): "ArgMax ArgMin TopK",
        (9, 0): f"Relu {_REDUCTIONS}",
        (10, 1): "ConstantOfShape",
    }.items()
    for op in ops.split()
}

Test = Callable[[Node], bool]


@dataclass(frozen=True)
class _Limit:
    """From `since` and before `until`, these ops are taken only where `holds`."""

    ops: str
    since: Version
    until: Version
    holds: Test


def supports(node: Node, version: Version, *, is_size: bool) -> bool:
    """`is_size` says that the node only works out sizes, which fit 32 bits."""
    return (
        _SINCE.get(node.op, _STILL) <= version
        and all(len(value.dims or ()) <= _MOST_DIMS for value in (*node.reads, *node.outputs))
        and _takes_types(node, version, is_size)
        and all(
            limit.holds(node)
            for limit in _LIMITS
            if limit.since <= version < limit.until and node.op in limit.ops.split()
        )
    )


def _takes_types(node: Node, version: Version, is_size: bool) -> bool:
    if any(value.dtype == np.float64 for value in (*node.reads, *node.outputs)):
        return False  # It would compute them as float32.
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        return np.int8 in (node.reads[0].dtype, node.outputs[0].dtype)
    data = {
        "Cast": (node.reads[0], node.outputs[0]),
        "CastLike": node.reads,
        "ConstantOfShape": node.outputs,
        "Where": node.outputs,
    }.get(node.op, node.reads[:1])
    takes_integers = _TAKE_INTEGERS_SINCE.get(node.op, _STILL) <= version
    types = {
        "float32": True,
        "float16": True,
        "bool": node.op in _TAKE_BOOLEANS and version >= (7, 0),
        "int32": takes_integers,
        "int64": takes_integers and (is_size or version >= _INT64),
        "uint8": node.op == "Cast" and version >= (8, 6),
    }
    return all(types.get(str(value.dtype), False) for value in data)


def _never(node: Node) -> bool:
    return False


def _constant(*positions: int) -> Test:
    """These inputs are constants, or left out."""
    return lambda node: all(value.is_constant for value in map(node.input, positions) if value)


def _rank(*ranks: int) -> Test:
    return lambda node: len(node.reads[0].dims or ()) in ranks


def _attribute(name: str, default: object, *others: object) -> Test:
    return lambda node: node.attributes.get(name, default) in (default, *others)


def _one_output(node: Node) -> bool:
    return len(node.outputs) == 1


def _widens_float16(node: Node) -> bool:
    return bool(node.reads[0].dtype == np.float16 and node.outputs[0].dtype == np.float32)


def _undilated(node: Node) -> bool:
    return set(node.attributes.get("dilations", [])) <= {1}


def _integers(node: Node, attribute: str, position: int) -> list[int] | None:
    """What newer opsets give as an input and older ones as an attribute, if it is known."""
    if attribute in node.attributes:
        return [int(n) for n in np.ravel(node.attributes[attribute])]
    value = node.input(position)
    return [int(n) for n in value.array().ravel()] if value and value.is_constant else None


def _is_zero(node: Node, position: int) -> bool:
    value = node.input(position)
    return value is None or (value.is_constant and not value.array().any())


def _pads_with_zeros(node: Node) -> bool:
    attributes = node.attributes
    is_constant = attributes.get("mode", "constant") == "constant"
    return is_constant and not attributes.get("value") and _is_zero(node, 2)


def _pads_last_two(node: Node) -> bool:
    pads = _integers(node, "pads", 1)
    return pads is not None and not node.input(3) and not np.reshape(pads, (2, -1))[:, :-2].any()


def _has_no_negative_index(node: Node) -> bool:
    return min(_integers(node, "indices", 1) or [-1]) >= 0


def _resizes_asymmetrically(node: Node) -> bool:
    attributes = node.attributes
    floors = attributes.get("mode") == "linear" or attributes.get("nearest_mode") == "floor"
    return node.opset < 11 or (
        attributes.get("coordinate_transformation_mode") == "asymmetric" and floors
    )


def _is_plain_einsum(node: Node) -> bool:
    """No ellipsis, and no diagonal."""
    terms = node.attributes["equation"].replace(" ", "").split("->")[0].split(",")
    return all(len(set(term)) == len(term) for term in terms)


def _has_like_directions(node: Node) -> bool:
    names = node.attributes.get("activations", [])
    is_two_way = node.attributes.get("direction") == "bidirectional"
    return not is_two_way or names[: len(names) // 2] == names[len(names) // 2 :]


def _has_small_k(node: Node) -> bool:
    return max(_integers(node, "k", 1) or [0]) < 3840


def _spares_batch(attribute: str, position: int, default: int) -> Test:
    def holds(node: Node) -> bool:
        axes = _integers(node, attribute, position) or [default]
        rank = max(len(value.dims or ()) for value in (node.reads[0], node.outputs[0]))
        return 0 not in axes and -rank not in axes

    return holds


def _spares_batch_axis(default: int) -> Test:
    return lambda node: (
        node.attributes.get("axis", default) not in (0, -len(node.reads[0].dims or ()))
    )


_COORDINATES = ("pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_POOLS = "AveragePool MaxPool"
_LIMITS = (
    # With implicit batch, the first dimension is out of every op's reach.
    _Limit("ArgMax ArgMin Concat Gather Split", OLDEST, EXPLICIT_BATCH, _spares_batch_axis(0)),
    _Limit("LogSoftmax Softmax TopK", OLDEST, EXPLICIT_BATCH, _spares_batch_axis(1)),
    _Limit(f"Squeeze Unsqueeze {_REDUCTIONS}", OLDEST, EXPLICIT_BATCH, _spares_batch("axes", 1, 0)),
    _Limit("Slice", OLDEST, EXPLICIT_BATCH, _spares_batch("axes", 3, 0)),
    _Limit("Flatten", OLDEST, EXPLICIT_BATCH, _attribute("axis", 1)),
    _Limit("Transpose", OLDEST, EXPLICIT_BATCH, lambda n: n.attributes.get("perm", [1])[0] == 0),
    _Limit(
        "BatchNormalization Reshape Resize Slice Upsample",
        OLDEST,
        EXPLICIT_BATCH,
        _constant(1, 2, 3, 4),
    ),
    # The tables' restrictions. Most that a later table first mentions count from the start.
    _Limit("Cast", OLDEST, (7, 0), _widens_float16),
    _Limit("Dropout", (7, 0), (8, 0), _never),
    _Limit("Reciprocal", (7, 0), (8, 4), _never),
    _Limit("NonMaxSuppression", OLDEST, (8, 5), _never),  # Its output is padded to a fixed shape.
    _Limit("Conv ConvTranspose", OLDEST, (8, 5), _rank(4, 5)),
    _Limit("Conv ConvTranspose", OLDEST, (8, 5), _constant(1)),
    _Limit("GlobalAveragePool GlobalMaxPool", OLDEST, (7, 0), _rank(4, 5)),
    _Limit(_POOLS, OLDEST, _STILL, _rank(4, 5)),
    _Limit(f"{_POOLS} LpPool", OLDEST, _STILL, _undilated),
    _Limit("MaxPool LayerNormalization", OLDEST, _STILL, _one_output),
    _Limit("Clip", OLDEST, (8, 2), _constant(1, 2)),
    _Limit("Split", OLDEST, (8, 2), _constant(1)),
    _Limit("Gather GatherElements", (7, 2), (8, 2), _has_no_negative_index),
    _Limit("Pad", OLDEST, (8, 2), _pads_with_zeros),
    _Limit("Pad", OLDEST, (8, 2), _pads_last_two),
    _Limit("Pad Slice", OLDEST, _STILL, _constant(3)),
    _Limit("Range", OLDEST, (8, 4), lambda node: str(node.reads[0].dtype).startswith("int")),
    _Limit("InstanceNormalization", OLDEST, (8, 6), _constant(1, 2)),
    _Limit("InstanceNormalization", OLDEST, (8, 6), _rank(3, 4, 5)),
    _Limit("ReverseSequence", OLDEST, (8, 6), lambda node: node.reads[0].static_shape is not None),
    _Limit("EyeLike", OLDEST, _STILL, lambda node: node.reads[0].static_shape is not None),
    _Limit("TopK", OLDEST, (8, 6), _constant(1)),
    _Limit("TopK", OLDEST, _STILL, _has_small_k),
    _Limit("TopK", OLDEST, _STILL, _attribute("sorted", 1)),
    _Limit("Einsum", OLDEST, (9, 0), _is_plain_einsum),
    _Limit(f"CumSum OneHot Squeeze Unsqueeze {_REDUCTIONS}", OLDEST, _STILL, _constant(1)),
    _Limit("QuantizeLinear DequantizeLinear", OLDEST, (8, 0), _constant(1, 2)),
    _Limit("QuantizeLinear DequantizeLinear", (8, 0), _STILL, lambda node: _is_zero(node, 2)),
    _Limit("Resize", OLDEST, (8, 0), _resizes_asymmetrically),
    _Limit("Resize", OLDEST, _STILL, _attribute("mode", "nearest", "linear")),
    _Limit("Resize", OLDEST, _STILL, _attribute("antialias", 0)),
    _Limit("Resize", OLDEST, _STILL, _attribute("keep_aspect_ratio_policy", "stretch")),
    _Limit(
        "Resize",
        OLDEST,
        _STILL,
        _attribute("coordinate_transformation_mode", "half_pixel", *_COORDINATES),
    ),
    _Limit("GridSample", OLDEST, _STILL, _rank(4)),
    _Limit("ScatterND", OLDEST, _STILL, _attribute("reduction", "none")),
    _Limit("GRU LSTM RNN", OLDEST, _STILL, _has_like_directions),
    _Limit("LSTM", OLDEST, _STILL, _attribute("input_forget", 0)),
    _Limit("LSTM", OLDEST, _STILL, _attribute("layout", 0)),
)
