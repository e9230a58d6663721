"""Generated chains of element-wise nodes, softmax and normalisations, and reductions.

They read through the moves in front of them. The knob `lanes` is the threads that share a row.
"""

import math
from dataclasses import replace

import numpy as np

from collage import rules
from collage.gpu.call import Call, Family
from collage.gpu.codegen.chain import Chain, copy
from collage.gpu.families.translate import GpuTranslation, broadcast, is_row_wise
from collage.gpu.layout import (
    RESHAPES,
    ghost_of,
    is_move,
    looked_through,
    operand,
    reshaped,
    row_major,
    usual,
    view_of,
)
from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.graph.work import Kind, kind_of
from collage.kernels.family import Knobs, need, only_output, shape_of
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


def _moved(graph: Graph, result: Value, moves: dict[Value, Node]) -> Call:
    source = result
    while source in moves and moves[source].op in RESHAPES:
        source = moves[source].reads[0]
    if source not in moves and not source.is_constant:
        return Call(None, {"input": row_major(source)}, {"output": row_major(result)})
    (tensor, ghost), output = looked_through(graph, result, moves), usual(graph, result)
    routine = copy(shape_of(result), view_of("input", ghost), view_of("output", ghost_of(output)))
    return Call(routine, {"input": operand(tensor)}, {"output": output})


def _chain(region: Region, knobs: Knobs) -> list[Call]:
    graph, nodes = region.graph, [node for node in region.nodes if not is_move(node)]
    moves = {value: node for node in filter(is_move, region.nodes) for value in node.outputs}
    if not nodes:
        return [_moved(graph, result, moves) for result in region.outputs]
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
    return [
        Call(
            Chain(program, shape, views, written, knobs.get("lanes", 0)), inputs, {"output": output}
        )
    ]


def _reduction(region: Region, knobs: Knobs) -> list[Call]:
    node, result = region.nodes[0], only_output(region)
    data, stated = node.reads[0], node.input(1)
    need(result.dtype == np.float32, "it is not float32")
    need(stated is None or stated.is_constant, "its axes are not constant")
    rank = len(shape_of(data))
    axes = stated.array().tolist() if stated else node.attributes.get("axes", ())
    need(rank and (axes or not node.attributes.get("noop_with_empty_axes")), "it reduces nothing")
    reduced = sorted({axis % rank for axis in axes or range(2 * ("Pool" in node.op), rank)})
    tensor, output = usual(region.graph, data), row_major(result)
    ghost = np.moveaxis(ghost_of(tensor), reduced, range(-len(reduced), 0))
    kept = ghost.shape[: rank - len(reduced)]
    shape = *kept, ghost.size // math.prod(kept)
    program = Program((Instruction("operand"), Instruction(_REDUCTIONS[node.op], (0,))))
    read = view_of("input", reshaped(ghost, shape))
    written = view_of("output", broadcast(ghost_of(output).reshape(*kept, 1), shape))
    routine = Chain(program, shape, [read], written, knobs.get("lanes", 0))
    return [Call(routine, {"input": operand(tensor)}, {"output": output})]


def _with_lanes(family: Family) -> Family:
    def variants(region: Region, rung: str) -> list[Knobs]:
        routine = family.calls(region, {})[0].routine
        if not (isinstance(routine, Chain) and routine.program.reductions):
            return [{}]
        columns = routine.shape[-1]
        need(columns <= _MOST_LANES * max(_ELEMENTS_OF_A_LANE), "its rows are too long")
        lanes = (1 << ((columns - 1) // own).bit_length() for own in _ELEMENTS_OF_A_LANE)
        return [{"lanes": min(own, _MOST_LANES)} for own in lanes]

    return replace(family, variants=variants)


FAMILIES = [
    _with_lanes(Family("chain", rules.cones(is_row_wise, is_move), _chain)),
    _with_lanes(Family("reduction", rules.op_predicate(lambda n: n.op in _REDUCTIONS), _reduction)),
]
