"""The nodes that MNN computes as the host does.

It holds integers in 32 bits and float64 as float32, skips casts, and ignores attributes that it
does not know. Its layers also turn NaN and infinities into numbers, so it gets nothing that makes
one from ordinary inputs: no root, logarithm or quotient, and no product of two unbounded tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collage.graph.graph import Graph, Node, Value

_MOST_DIMS = 4  # With five, its pools and transposed convolutions go wrong.
_LARGEST_FACTOR = 2.0**24
_SCANNED_SIZE = 4096  # Larger constants are weights, whose faults show on any sample.
_BOUNDED = frozenset({"HardSigmoid", "Sigmoid", "Softmax", "Tanh"})
_FEATURE_AXES = {"Gemm": -1, "MatMul": -1} | dict.fromkeys(
    ("BatchNormalization", "Conv", "ConvTranspose", "PRelu"), 1
)

# Not Tanh, which is off by 1e-7 however small its result is.
_PLAIN = """Abs Flatten GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish Identity
    LeakyRelu MatMul Neg Relu Sigmoid Softmax Transpose"""
_TAKE_INTEGERS = ("ReduceMean", "Reshape", "Squeeze", "Unsqueeze")


def supports(graph: Graph, node: Node) -> bool:
    if node.op not in _FORMS or len(node.outputs) != 1:
        return False
    tensors = node.reads[:1] if node.op in _TAKE_INTEGERS else node.reads
    if not all(map(_is_plain, (*tensors, *node.outputs))) or not _FORMS[node.op](node):
        return False
    axis = _FEATURE_AXES.get(node.op)
    if axis is not None and not _has_fixed_size(node.reads[0], axis):
        return False  # It does not hold that size against its weights'.
    makers = [maker.op for v in node.reads if (maker := graph.producers.get(v.name))]
    constants = [value for value in node.reads if value.is_constant]
    if node.op in ("Mul", "MatMul"):
        return bool(constants) or not _BOUNDED.isdisjoint(makers)
    if node.op == "Add" and constants and makers and makers[0] in _FEATURE_AXES:
        # It takes any constant with as many elements as the layer has outputs for a bias.
        return _lies_along(constants[0], _FEATURE_AXES[makers[0]], node.outputs[0])
    return True


def _is_plain(value: Value) -> bool:
    if value.dtype != np.float32 or value.dims is None or len(value.dims) > _MOST_DIMS:
        return False
    if not value.is_constant:
        return all(map(math.prod, value.observed))
    size = math.prod(value.static_shape or ())
    return size > _SCANNED_SIZE or (size > 0 and np.abs(value.array()).max() < _LARGEST_FACTOR)


def _rank(value: Value) -> int:
    return len(value.dims or ())


def _has_fixed_size(value: Value, axis: int) -> bool:
    return _rank(value) > 1 and isinstance((value.dims or ())[axis], int)


def _lies_along(constant: Value, axis: int, result: Value) -> bool:
    """Whether a constant varies along no other axis of what it is broadcast to."""
    shape = constant.static_shape or ()
    aligned = (1,) * (_rank(result) - len(shape)) + shape
    return math.prod(shape) == 1 or math.prod(shape) == aligned[axis]


def _has_constant_parameters(node: Node) -> bool:
    return all(value is None or value.is_constant for value in node.inputs[1:])


def _keeps_its_layout(node: Node) -> bool:
    """A result takes the layout of the first operand of its rank, and a constant's is wrong."""
    return len(node.inputs) > 1 and not max(node.reads, key=_rank).is_constant


def _divides_by_a_constant(node: Node) -> bool:
    divisor = node.reads[-1]
    if not divisor.is_constant or not _keeps_its_layout(node):
        return False
    return bool(np.abs(divisor.array()).min() > 1 / _LARGEST_FACTOR)


def _has_slopes_by_channel(node: Node) -> bool:
    x, slopes = node.reads[0], node.reads[-1]
    return slopes.is_constant and _rank(x) > 1 and _lies_along(slopes, 1, x)


def _has_plain_windows(node: Node, kernel: Sequence[int]) -> bool:
    """It takes SAME_LOWER for SAME_UPPER, and with a stride finds a window where none fits."""
    attributes, axes = node.attributes, len(kernel)
    pads = attributes.get("pads", [0] * 2 * axes)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    return attributes.get("auto_pad", "NOTSET") == "NOTSET" and all(
        node.op == "ConvTranspose"
        or strides[axis] == 1
        or _has_fixed_size(node.reads[0], 2 + axis)
        or (kernel[axis] - 1) * dilations[axis] <= pads[axis] + pads[axes + axis]
        for axis in range(axes)
    )


def _is_plain_convolution(node: Node) -> bool:
    attributes = node.attributes
    if not _has_constant_parameters(node) or "output_shape" in attributes:
        return False
    _, depth, *kernel = node.reads[1].static_shape or ()
    # For these, even its smallest Winograd tile errs by 7e-4.
    is_rough = kernel == [7, 7] and depth > 1 and max(attributes.get("strides", [1])) == 1
    is_grouped_in_1d = len(kernel) == 1 and attributes.get("group", 1) > 1
    return _has_plain_windows(node, kernel) and not is_rough and not is_grouped_in_1d


def _is_plain_pool(node: Node) -> bool:
    attributes = node.attributes
    pads = attributes.get("pads", [0] * 4)
    return (
        _rank(node.reads[0]) == 4
        and "strides" in attributes  # Its default is 0.
        and _has_plain_windows(node, attributes["kernel_shape"])
        and not attributes.get("ceil_mode")
        and max(attributes.get("dilations", [1])) == 1
        and pads[:2] == pads[2:]
    )


# Each op that it takes, with the test for the forms that it takes it in.
_FORMS: Mapping[str, Callable[[Node], bool]] = {
    **dict.fromkeys(_PLAIN.split(), lambda node: True),
    **dict.fromkeys(("Add", "Concat", "Max", "Min", "Mul", "Sub"), _keeps_its_layout),
    **dict.fromkeys(("AveragePool", "MaxPool"), _is_plain_pool),
    **dict.fromkeys(("BatchNormalization", "Clip"), _has_constant_parameters),
    **dict.fromkeys(("Conv", "ConvTranspose"), _is_plain_convolution),
    **dict.fromkeys(_TAKE_INTEGERS, _has_constant_parameters),
    "Div": _divides_by_a_constant,
    "Gemm": lambda node: _has_constant_parameters(node) and not node.attributes.get("transA"),
    "PRelu": _has_slopes_by_channel,
}
