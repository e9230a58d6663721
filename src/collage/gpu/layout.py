"""How tensors lie in the arena, and the ops that only look at them another way.

A value's usual layout follows from the graph alone, so neighbours agree on it whatever their
backends: images between convolutions are channels-last, and all else is row-major.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.gpu.call import Tensor, Weights
from collage.gpu.codegen.operands import View
from collage.graph.graph import Graph, Node, Value
from collage.graph.work import Kind, kind_of
from collage.kernels.family import need, shape_of

# Stands for a tensor, with a byte for each element, so that NumPy works out the strides of views.
Ghost = NDArray[np.uint8]

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_TYPES = ("bool", "float32", "int32", "int64")
_MOST_ELEMENTS = 2**29  # Kernels count in 32 bits, and CUTLASS counts bytes.


@lru_cache(maxsize=32)
def _images(graph: Graph) -> set[Value]:
    images: set[Value] = set()
    for node in (node for node in graph.nodes if len(node.outputs[0].shape or ()) in (3, 4)):
        keeps_layout = kind_of(node) <= Kind.BROADCAST or node.op == "Concat"
        if node.op in ("Conv", "AveragePool", "MaxPool") or (
            keeps_layout and images & {*node.reads}
        ):
            images.add(node.outputs[0])
    return images


def image_shape(value: Value) -> tuple[int, ...]:
    """As [image][channel][y][x]. A sequence is an image of one row."""
    shape = shape_of(value)
    need(len(shape) in (3, 4), "it is neither 1-D nor 2-D")
    return *shape[:2], *(1,) * (4 - len(shape)), *shape[2:]


def row_major(value: Value, dtype: str | None = None) -> Tensor:
    need(str(value.dtype) in _TYPES, f"the GPU takes no {value.dtype} tensors")
    need(
        0 < math.prod(shape_of(value)) < _MOST_ELEMENTS, "a tensor is empty, or has 2**29 elements"
    )
    return Tensor(value, 0, dtype)


def channels_last(value: Value, dtype: str | None = None, channels: int = 0) -> Tensor:
    """With so many `channels` it is padded with zeros."""
    _, own, *extent = shape_of(value)
    is_row_major = channels in (0, own) and 1 in (own, math.prod(extent))
    return replace(row_major(value, dtype), channels=0 if is_row_major else channels or own)


def usual(graph: Graph, value: Value, dtype: str | None = None) -> Tensor:
    return (channels_last if value in _images(graph) else row_major)(value, dtype)


def operand(tensor: Tensor) -> Tensor | Weights:
    """A constant is laid out as the tensor would be."""
    value = tensor.value
    if not value.is_constant:
        return tensor

    def laid_out() -> NDArray[Any]:
        if not tensor.channels:
            return value.array()
        array = np.moveaxis(value.array(), 1, -1)
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, tensor.channels - array.shape[-1])])

    return Weights(laid_out, tensor.size, tensor.dtype or str(value.dtype))


def ghost_of(tensor: Tensor) -> Ghost:
    shape, untouched = shape_of(tensor.value), np.empty(tensor.size, np.uint8)
    if not tensor.channels:
        return untouched.reshape(shape)
    return np.moveaxis(untouched.reshape(shape[0], *shape[2:], -1), -1, 1)[:, : shape[1]]


def view_of(name: str, ghost: Ghost) -> View:
    whole = ghost if ghost.base is None else ghost.base
    strides = (stride * (size > 1) for size, stride in zip(ghost.shape, ghost.strides, strict=True))
    return View(name, tuple(strides), ghost.ctypes.data - whole.ctypes.data)


def reshaped(ghost: Ghost, shape: tuple[int, ...]) -> Ghost:
    result = ghost.reshape(shape)
    need(result.ctypes.data == ghost.ctypes.data, "it cannot read through its Reshape")
    return result


def is_move(node: Node) -> bool:
    is_fixed = all(value.is_constant for value in node.reads[1:])
    is_pick = node.op != "Gather" or node.reads[-1].shape == ()
    return node.op in _MOVES and is_fixed and is_pick and (node.op != "Slice" or node.opset >= 10)


def looked_through(graph: Graph, value: Value, moves: Mapping[Value, Node]) -> tuple[Tensor, Ghost]:
    """The tensor that these moves make a value from, and where the value's elements lie in it."""
    if (node := moves.get(value)) is None:
        return (tensor := usual(graph, value)), ghost_of(tensor)
    tensor, ghost = looked_through(graph, node.reads[0], moves)
    ghost = _MOVES[node.op](ghost, node, value)
    need(ghost.shape == shape_of(value), f"its {node.op} has a rare form")
    return tensor, ghost


def _along(ghost: Ghost, axis: int, index: int | slice) -> Ghost:
    return ghost[(*[slice(None)] * (axis % ghost.ndim), index, ...)]


def _sliced(ghost: Ghost, node: Node, result: Value) -> Ghost:
    given: list[list[int]] = [
        own.array().tolist() if own else [] for own in map(node.input, range(1, 5))
    ]
    starts, ends, axes, steps = given
    for position, bounds in enumerate(zip(starts, ends, steps or [1] * len(starts), strict=True)):
        ghost = _along(ghost, axes[position] if axes else position, slice(*bounds))
    return ghost


def _split(ghost: Ghost, node: Node, result: Value) -> Ghost:
    need(all(node.proto.output), "its Split has a rare form")
    axis = node.attributes.get("axis", 0)
    start = sum(shape_of(value)[axis] for value in node.outputs[: node.outputs.index(result)])
    return _along(ghost, axis, slice(start, start + shape_of(result)[axis]))


_MOVES: Mapping[str, Callable[[Ghost, Node, Value], Ghost]] = {
    **dict.fromkeys(RESHAPES, lambda ghost, node, result: reshaped(ghost, shape_of(result))),
    "Expand": lambda ghost, node, result: np.broadcast_to(ghost, shape_of(result)),
    "Gather": lambda ghost, node, result: _along(
        ghost, node.attributes.get("axis", 0), int(node.reads[-1].array())
    ),
    "Slice": _sliced,
    "Split": _split,
    "Transpose": lambda ghost, node, result: ghost.transpose(node.attributes.get("perm")),
}
