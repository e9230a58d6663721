"""Reads the ops that only move elements as a view of their inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collage.graph.graph import Node, Value
from collage.kernels.abi import MAX_RANK
from collage.kernels.codegen.view import FAR, LONGEST_RESIZED, AxisSlice, Piece, View
from collage.kernels.family import Unsupported, need, shape_of

# The ways of stating that output i takes input i // scale.
_PLAIN_RESIZES = {("asymmetric", "floor")} | {
    (centres, f"round_prefer_{tie}")
    for centres in ("half_pixel", "pytorch_half_pixel")
    for tie in ("floor", "ceil")
}


def permutation(node: Node) -> tuple[int, ...]:
    rank = len(shape_of(node.outputs[0]))
    return tuple(node.attributes.get("perm", reversed(range(rank))))


def moves(node: Node) -> bool:
    if node.op not in ("Concat", *_MOVES) or node.outputs[0].dtype != np.float32:
        return False
    try:
        view_of("", node.outputs[0], {node.name: node})
    except Unsupported:
        return False
    return True


def view_of(name: str, value: Value, inside: dict[str, Node]) -> tuple[View, dict[str, Value]]:
    """The operand `name` as a view, and each piece's tensor. `inside` has the region's nodes."""
    rank = len(shape_of(value))
    need(0 < rank <= MAX_RANK, f"a tensor has no axes, or over {MAX_RANK}")
    node = inside.get(value.name)
    concat = node if node and node.op == "Concat" else None
    tensors, pieces = zip(
        *(_piece(part, inside) for part in (concat.inputs if concat else [value]) if part),
        strict=True,
    )
    inputs = {f"{name}.{number}": tensor for number, tensor in enumerate(tensors)}
    axis = concat.attributes["axis"] % rank if concat else 0
    return View(tuple(map(Piece, inputs, pieces)), axis), inputs


def _piece(value: Value, inside: dict[str, Node]) -> tuple[Value, tuple[AxisSlice, ...]]:
    if (node := inside.get(value.name)) is None:
        return value, tuple(map(AxisSlice, range(len(shape_of(value)))))
    need(node.op in _MOVES, "it moves what it has joined")
    tensor, slices = _piece(node.reads[0], inside)
    return tensor, tuple(_MOVES[node.op](node, list(slices)))


def _numbers(node: Node, position: int, default: Sequence[int] = ()) -> list[float]:
    value = node.input(position)
    need(value.is_constant if value else default, "its parameters are not constant")
    return list(value.array().tolist() if value else default)


def _sliced(node: Node, slices: list[AxisSlice]) -> list[AxisSlice]:
    starts, ends = _numbers(node, 1), _numbers(node, 2)
    axes, steps = _numbers(node, 3, range(len(starts))), _numbers(node, 4, [1] * len(starts))
    for axis, *numbers in zip(map(int, axes), starts, ends, steps, strict=True):
        start, end, step = (int(np.clip(float(number), -FAR, FAR)) for number in numbers)
        need(0 < step < LONGEST_RESIZED, "it slices backwards")
        need(slices[axis] == AxisSlice(slices[axis].axis), "it changes an axis twice")
        slices[axis] = AxisSlice(slices[axis].axis, start, end, step)
    return slices


def _resized(node: Node, slices: list[AxisSlice]) -> list[AxisSlice]:
    attributes, scales = node.attributes, _numbers(node, 2)
    centres = attributes.get("coordinate_transformation_mode", "half_pixel")
    is_plain = (centres, attributes.get("nearest_mode", "round_prefer_floor")) in _PLAIN_RESIZES
    need(is_plain and attributes.get("mode", "nearest") == "nearest", "it interpolates")
    need(len(scales) == len(slices) and "axes" not in attributes, "it has a rare form")
    need(all(scale >= 1 and scale % 1 == 0 for scale in scales), "its scales are not whole")
    return [replace(w, repeat=w.repeat * int(n)) for w, n in zip(slices, scales, strict=True)]


_MOVES = {
    "Transpose": lambda node, slices: [slices[axis] for axis in permutation(node)],
    "Slice": _sliced,
    "Resize": _resized,
}
