"""Reads the nodes that cut a tensor into heads, or pick a part of it, as strided moves."""

from math import prod

import numpy as np

from collage.graph.graph import Node, Value
from collage.kernels.codegen.strided import Cut, Move, Part, Transposed
from collage.kernels.codegen.view import AxisSlice
from collage.kernels.family import Unsupported, need, shape_of
from collage.kernels.matching.view import permutation, view_of


def move_of(node: Node, result: Value, stated: str) -> Move:
    """The move that gives one of a node's outputs. A Reshape's shape is named `stated`."""
    before, after = shape_of(node.input(0)), shape_of(result)
    if node.op == "Transpose":
        return Transposed(permutation(node))
    if node.op == "Reshape":
        kept = len(before) - 1
        is_cut = after[:kept] == before[:-1] and prod(after[kept:]) == before[-1] > 0
        need(len(node.inputs) == 2 and is_cut, "its Reshape does not cut out heads")
        return Cut(after[kept:], stated, not node.attributes.get("allowzero"))
    need(all(value.is_constant for value in node.reads[1:]), "its parameters are not constant")
    numbers = node.reads[1].array() if node.reads[1:] else np.array(node.attributes.get("axes", ()))
    if node.op == "Slice":
        (piece,) = view_of("", result, {result.name: node})[0].pieces
        own = [along for along in piece.slices if along != AxisSlice(along.axis)]
        need(len(own) == 1 and own[0].step == 1, "it slices more than one run of one axis")
        axis = own[0].axis
        return Part(axis, before[axis], range(before[axis])[own[0].start :].start, after[axis])
    axis = node.attributes.get("axis", 0) % len(before)
    if node.op == "Split":
        earlier = node.outputs[: node.outputs.index(result)]
        need(all(node.proto.output), "it has an old or rare form")
        return Part(axis, before[axis], sum(shape_of(v)[axis] for v in earlier), after[axis])
    if node.op == "Gather" and numbers.ndim == 0:
        return Part(axis, before[axis], int(numbers) % before[axis], None)
    if node.op == "Squeeze" and numbers.size == 1:
        return Part(numbers.item() % len(before), 1, 0, None)
    raise Unsupported(f"it cannot read through its {node.op}")


def dense_axis(rank: int, moves: tuple[Move, ...]) -> int | None:
    """The axis of the result whose elements lie side by side, if there is one."""
    dense: list[bool] = [axis == rank - 1 for axis in range(rank)]
    for move in moves:
        if isinstance(move, Transposed):
            dense = [dense[axis] for axis in move.order]
        elif isinstance(move, Cut):
            dense[-1:-1] = [False] * (len(move.sizes) - 1)
        elif move.count is None:
            del dense[move.axis]
    return dense.index(True) if any(dense) else None
