"""Offers the arithmetic that follows a Shape as one node. There are no knobs.

Exporters write a node for each step of it, and the host takes longer to start one than to run it.
The Shape itself stays with the host, which needs no reorder for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.abi import MAX_INPUTS, MAX_OUTPUTS
from collage.kernels.codegen.shape_arithmetic import OPS, ShapeArithmetic
from collage.kernels.family import Call, Family, Knobs, need, shape_of
from collage.kernels.program import Instruction, Program, Slot
from collage.plan.target import Target

Slots = NDArray[np.int64]  # of a tensor's elements

_MOST_SIZES = 16  # elements in a shape, or in the pads for one
_FEWEST_NODES = 3


def _sliced(node: Node, slots: Slots) -> Slots:
    starts, ends = (value.array() for value in node.inputs[1:3] if value)
    axes = stated.array() if (stated := node.input(3)) else range(len(starts))
    steps = stated.array() if (stated := node.input(4)) else [1] * len(starts)
    cuts = [slice(None)] * slots.ndim
    for axis, *numbers in zip(axes, starts, ends, steps, strict=True):
        cuts[axis] = slice(*numbers)
    return slots[tuple(cuts)]


def _reshaped(node: Node, slots: Slots) -> Slots:
    return slots.reshape(shape_of(node.outputs[0]))


# Their other inputs must be constants.
_MOVES: Mapping[str, Callable[[Node, Slots], Any]] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshaped),
    "Gather": lambda node, x: x.take(node.reads[1].array(), node.attributes.get("axis", 0)),
    "Slice": _sliced,
    "Transpose": lambda node, x: x.transpose(node.attributes.get("perm")),
}


def _holds_sizes(value: Value) -> bool:
    is_small = value.static_shape is not None and prod(value.static_shape) <= _MOST_SIZES
    return is_small and value.dtype in (np.int64, np.bool_)


def _is_arithmetic(node: Node) -> bool:
    if node.op in _MOVES:
        is_known = all(value.is_constant for value in node.reads[1:])
        is_known &= node.op != "Slice" or node.opset >= 10
    else:
        is_known = node.op == "Concat" or (node.op in OPS and node.opset >= 7)
        is_known &= node.op not in ("Min", "Max") or len(node.inputs) == 2
    return is_known and all(map(_holds_sizes, (*node.reads, *node.outputs)))


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    need(all(map(_is_arithmetic, region.nodes)), "it is not arithmetic on sizes")
    steps: dict[Instruction, Slot] = {}

    def tensor(like: Value, instructions: Iterator[Instruction]) -> Slots:
        own = [steps.setdefault(step, len(steps)) for step in instructions]
        return np.array(own, np.int64).reshape(shape_of(like))

    slots: dict[Value, Slots] = {}
    for value in region.inputs:
        positions = range(len(steps), len(steps) + prod(shape_of(value)))
        slots[value] = tensor(value, (Instruction("operand", (), i) for i in positions))
    for value in (value for value in region.reads if value.is_constant):
        numbers = value.array().astype(np.int64).ravel().tolist()
        slots[value] = tensor(value, (Instruction("number", (), n) for n in numbers))
    for node in region.nodes:
        result, given = node.outputs[0], [slots[value] for value in node.inputs if value]
        if node.op in OPS:
            each = (tuple(map(int, own)) for own in np.broadcast(*given))
            slots[result] = tensor(result, (Instruction(node.op, own) for own in each))
        elif node.op == "Concat":
            slots[result] = np.concatenate(given, node.attributes["axis"])
        else:
            slots[result] = np.asarray(_MOVES[node.op](node, given[0]))
        need(slots[result].shape == shape_of(result), "it has an old or rare form")
    inputs = {f"input{number}": value for number, value in enumerate(region.inputs)}
    outputs = {f"output{number or ''}": value for number, value in enumerate(region.outputs)}
    kernel = ShapeArithmetic(
        Program(tuple(steps)),
        tuple((name, shape_of(value)) for name, value in inputs.items()),
        tuple((n, shape_of(v), tuple(slots[v].ravel().tolist())) for n, v in outputs.items()),
    )
    return Call(kernel, inputs, outputs)


def _offers(scope: Region) -> Iterator[rules.Offer]:
    """A node goes with the last Shape that it depends on, so no group waits for a later one."""
    graph, groups = scope.graph, defaultdict[int, list[int]](list)
    last_shapes = {node.name: node.index for node in graph.nodes if node.op == "Shape"}
    for node in filter(_is_arithmetic, graph.nodes):
        sources = [last_shapes.get(v.name, -1) for v in node.reads if not v.is_constant]
        if sources and min(sources) >= 0:
            last_shapes[node.name] = max(sources)
            groups[max(sources)] += [node.index] * (node.index in scope.members)
    pending = list(groups.values())
    for indices in (own for own in pending if len(own) >= _FEWEST_NODES):
        region = Region.of(graph, indices)
        if len(region.inputs) > MAX_INPUTS or len(region.outputs) > MAX_OUTPUTS:
            pending += [indices[: len(indices) // 2], indices[len(indices) // 2 :]]
        elif region.is_convex:
            yield rules.Offer(region)


FAMILY = Family("shapes", rules.Rule(_offers), lambda region, target: [{}], _call)
