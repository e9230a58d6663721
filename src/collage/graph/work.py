"""What kind of op a node is, and how much work it does on the samples."""

from enum import IntEnum
from math import prod

import numpy as np

from collage.graph.graph import Node, Value


class Kind(IntEnum):
    """How an op's outputs depend on its inputs, from the easiest to fuse to the hardest."""

    ELEMENTWISE = 0  # each output element on the same element of one input
    BROADCAST = 1  # likewise on several inputs, which may be smaller
    INJECTIVE = 2  # each output element is one input element, moved
    REDUCTION = 3
    ANCHOR = 4  # heavy work, behind which element-wise ops can be fused
    OPAQUE = 5


_CONVOLUTIONS = "Conv ConvInteger QLinearConv ConvTranspose"
_PRODUCTS = "Gemm MatMul MatMulInteger QLinearMatMul com.microsoft.FusedMatMul"
_PRODUCTS += " com.microsoft.MatMulNBits"
_OTHER_MULTIPLYING = "Attention DeformConv Einsum GRU LSTM RNN com.microsoft.GroupQueryAttention"
MULTIPLY_ACCUMULATE_OPS = frozenset(f"{_CONVOLUTIONS} {_PRODUCTS} {_OTHER_MULTIPLYING}".split())

_OPS_BY_KIND = {
    Kind.ELEMENTWISE: """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos
        Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish
        Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan
        Swish Tanh ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu""",
    Kind.BROADCAST: """Add And BatchNormalization BitShift BitwiseAnd BitwiseOr BitwiseXor
        DequantizeLinear Div Equal Expand Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
        Mul Or Pow PRelu QuantizeLinear Sub Sum Where Xor com.microsoft.BiasGelu
        com.microsoft.FastGelu""",
    Kind.INJECTIVE: """Concat DepthToSpace Flatten Gather GatherElements GatherND Pad Reshape Slice
        SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""",
    Kind.REDUCTION: """ArgMax ArgMin GlobalAveragePool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
    Kind.ANCHOR: f"""{_CONVOLUTIONS} {_PRODUCTS} AveragePool InstanceNormalization
        LayerNormalization LogSoftmax LpPool MaxPool RMSNormalization SimplifiedLayerNormalization
        Softmax""",
}
_KINDS = {op: kind for kind, ops in _OPS_BY_KIND.items() for op in ops.split()}
_STEP_OPS = frozenset({"Ceil", "Floor", "Mod", "Round", "Sign", "TopK"})
_FREE_OPS = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})


def kind_of(node: Node) -> Kind:
    return _KINDS.get(node.op, Kind.OPAQUE)


def is_discontinuous(node: Node) -> bool:
    """Whether a rounding error in a float that it reads can change its result outright."""
    reads_floats = any(v.dtype is not None and v.dtype.kind == "f" for v in node.reads[:1])
    result = node.outputs[0].dtype
    gives_floats = result is not None and result.kind == "f"
    return reads_floats and (node.op in _STEP_OPS or not (gives_floats or node.op in _FREE_OPS))


def has_float_weights(node: Node) -> bool:
    weights = node.input(1)
    return weights is not None and weights.is_constant and weights.dtype == np.float32


def elements(value: Value | None) -> int:
    """Summed over the samples."""
    return sum(map(prod, value.observed)) if value else 0


def size_in_bytes(value: Value) -> int:
    return elements(value) * (value.dtype.itemsize if value.dtype else 0)


def operations(node: Node) -> int:
    """Floating-point operations on all samples, a multiply-add counting as two."""
    if node.op in _FREE_OPS:
        return 0
    first, made = node.input(0), elements(node.outputs[0])
    weight = node.input(3 if node.op.startswith("QLinear") else 1)
    if not (first and first.shape and weight and weight.shape):
        return max(made, elements(first)) if kind_of(node) is Kind.REDUCTION else made
    if node.op in _CONVOLUTIONS.split():
        return (
            2 * prod(weight.shape[1:]) * (elements(first) if node.op == "ConvTranspose" else made)
        )
    if node.op in _PRODUCTS.split():
        return 2 * made * first.shape[-2 if node.attributes.get("transA") else -1]
    if node.op in ("GRU", "LSTM", "RNN"):
        hidden = node.input(2)
        width = hidden.shape[-1] if hidden and hidden.shape else 1
        return 2 * made * weight.shape[1] * (1 + weight.shape[2] // width)
    return made
