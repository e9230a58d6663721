"""Generated chains of element-wise nodes, softmax and normalisations, and reductions.

They read through the moves in front of them. The knob `lanes` is the threads that share a row.
"""

import math
from dataclasses import replace

import numpy as np

from collage import rules
from collage.gpu.call import Call, Family, Tensor
from collage.gpu.codegen.chain import Chain, copy
from collage.gpu.codegen.operands import View, merged
from collage.gpu.families.translate import GpuTranslation, broadcast, is_row_wise
from collage.gpu.layout import (
    RESHAPES,
    ghost_of,
    is_move,
    looked_through,
    operand,
    row_major,
    usual,
    view_of,
)
from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.graph.work import Kind, kind_of
from collage.kernels.family import Knobs, need, only_output, shape_of
from collage.kernels.matching.translate import is_elementwise, normalized_by_channel
from collage.kernels.program import Instruction, Program

_ELEMENTS_OF_A_LANE = (8, 32, 4, 64)
_MOST_LANES = 1024
_REDUCTIONS = {
    "GlobalAveragePool": "row_mean",
    "GlobalMaxPool": "row_max",
    "ReduceMax": "row_max",
    "ReduceMean": "row_mean",
    "ReduceSum": "row_sum",
}


def _moved(graph: Graph, result: Value, moves: dict[Value, Node]) -> list[Call]:
    source = result
    while source in moves and moves[source].op in RESHAPES:
        source = moves[source].reads[0]
    if source not in moves and not source.is_constant:
        return [Call(None, {"input": row_major(source)}, {"output": row_major(result)})]
    (tensor, ghost), output = looked_through(graph, result, moves), usual(graph, result)
    routine = copy(shape_of(result), view_of("input", ghost), view_of("output", ghost_of(output)))
    call = Call(routine, {"input": operand(tensor)}, {"output": output})
    return _behind_copies(graph, call, moves)


def _behind_copies(graph: Graph, call: Call, moves: dict[Value, Node]) -> list[Call]:
    """Those of the moved values that it cannot read in place."""
    values = {own.value: None for own in call.inputs.values() if isinstance(own, Tensor)}
    return [*(own for v in values if v in moves for own in _moved(graph, v, moves)), call]


def _chain(region: Region, knobs: Knobs) -> list[Call]:
    graph, nodes = region.graph, [node for node in region.nodes if not is_move(node)]
    moves = {value: node for node in filter(is_move, region.nodes) for value in node.outputs}
    if not nodes:
        return [call for result in region.outputs for call in _moved(graph, result, moves)]
    result, computed = only_output(region), {node.outputs[0] for node in nodes}
    need(all(computed.isdisjoint(n.reads) for n in moves.values()), "it moves what it has computed")
    translation = GpuTranslation()
    translation.add(nodes)
    program, shape = translation.program(result), shape_of(result)
    if program.reductions:
        lengths = {shape_of(n.reads[0])[-1] for n in nodes if kind_of(n) > Kind.BROADCAST}
        need(len(lengths) == 1 and shape[-1] in (1, *lengths), "its rows differ in length")
        shape = *shape[:-1], *lengths
    views, inputs = translation.bound(graph, shape, moves)
    output = usual(graph, result)
    written = view_of("output", broadcast(ghost_of(output), shape))
    routine = Chain(program, shape, views, written, knobs.get("lanes", 0))
    return _behind_copies(graph, Call(routine, inputs, {"output": output}), moves)


def _reduction(region: Region, knobs: Knobs) -> list[Call]:
    node, result = region.nodes[0], only_output(region)
    data, stated = node.reads[0], node.input(1)
    need(result.dtype == np.float32, "it is not float32")
    need(stated is None or stated.is_constant, "its axes are not constant")
    rank = len(shape_of(data))
    axes = stated.array().tolist() if stated else node.attributes.get("axes", ())
    need(rank and (axes or not node.attributes.get("noop_with_empty_axes")), "it reduces nothing")
    tensor, output = usual(region.graph, data), row_major(result)
    stated_axes = {axis % rank for axis in axes or range(2 * ("Pool" in node.op), rank)}
    reduced = sorted(stated_axes, key=lambda axis: -ghost_of(tensor).strides[axis])
    ghost = np.moveaxis(ghost_of(tensor), reduced, range(-len(reduced), 0))
    kept = ghost.shape[: rank - len(reduced)]
    shape = *kept, ghost.size // math.prod(kept)
    program = Program((Instruction("operand"), Instruction(_REDUCTIONS[node.op], (0,))))
    rows = ghost.reshape(shape)
    need(rows.ctypes.data == ghost.ctypes.data, "its axes do not lie together")
    read = view_of("input", rows)
    written = view_of("output", broadcast(ghost_of(output).reshape(*kept, 1), shape))
    routine = Chain(program, shape, [read], written, knobs.get("lanes", 0))
    return [Call(routine, {"input": operand(tensor)}, {"output": output})]


def _normalization(region: Region, knobs: Knobs) -> list[Call]:
    """Of an image, with the element-wise nodes behind. A row is a plane of pixels."""
    (node, *after), output = region.nodes, row_major(only_output(region))
    data, shape, translation = node.reads[0], shape_of(output.value), GpuTranslation()
    is_image = shape == shape_of(data) and len(shape) == 4 and data.dtype == np.float32
    need(node.op == "InstanceNormalization" and is_image, "it does not normalise float32 images")
    translation.redefine(
        node.outputs[0], normalized_by_channel(translation, node, translation.slot(data))
    )
    translation.add(after)
    views, inputs = translation.bound(region.graph, shape, laid_out=row_major)
    pixels = [View(view.name, view.strides[2:]) for view in views]
    need(len(merged(shape[2:], pixels)[0]) == 1, "an operand differs by row or column alone")
    *read, written = (
        replace(view, strides=(*view.strides[:2], view.strides[3 if shape[3] > 1 else 2]))
        for view in (*views, view_of("output", ghost_of(output)))
    )
    rows, program = (*shape[:2], math.prod(shape[2:])), translation.program(output.value)
    routine = Chain(program, rows, read, written, knobs.get("lanes", 0))
    return [Call(routine, inputs, {"output": output})]


def _normalizes_images(node: Node) -> bool:
    return node.op == "InstanceNormalization" and len(node.reads[0].shape or ()) == 4


def _with_lanes(family: Family) -> Family:
    def variants(region: Region, rung: str) -> list[Knobs]:
        routine = family.calls(region, {})[-1].routine
        if not (isinstance(routine, Chain) and routine.program.reductions):
            return [{}]
        columns = routine.shape[-1]
        need(columns <= _MOST_LANES * max(_ELEMENTS_OF_A_LANE), "its rows are too long")
        lanes = (1 << ((columns - 1) // own).bit_length() for own in _ELEMENTS_OF_A_LANE)
        return [{"lanes": min(own, _MOST_LANES)} for own in lanes]

    return replace(family, variants=variants)


_NORMALIZATIONS = rules.fuse(rules.op_predicate(_normalizes_images), is_elementwise)
FAMILIES = [
    _with_lanes(Family("normalization", _NORMALIZATIONS, _normalization)),
    _with_lanes(Family("chain", rules.cones(is_row_wise, is_move), _chain)),
    _with_lanes(Family("reduction", rules.op_predicate(lambda n: n.op in _REDUCTIONS), _reduction)),
]
