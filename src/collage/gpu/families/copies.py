"""Generated kernels that gather and join, and the arithmetic on sizes, which needs none."""

import math

import numpy as np

from collage import rules
from collage.gpu.call import Call, Family
from collage.gpu.codegen.chain import copy
from collage.gpu.codegen.gather import Gather
from collage.gpu.layout import ghost_of, is_move, operand, row_major, usual, view_of
from collage.gpu.shapes import is_folded
from collage.graph.region import Region
from collage.kernels.family import Knobs, only_output, shape_of


def _gather(region: Region, knobs: Knobs) -> list[Call]:
    node = region.nodes[0]
    table, indices = node.reads[0], node.reads[-1]
    shape = shape_of(table)
    axis = node.attributes.get("axis", 0) % len(shape)
    outer, inner, picks = map(math.prod, (shape[:axis], shape[axis + 1 :], shape_of(indices)))
    inputs = {"table": operand(row_major(table)), "indices": operand(row_major(indices))}
    output = row_major(only_output(region))
    return [Call(Gather(outer, shape[axis], inner, picks), inputs, {"output": output})]


def _concat(region: Region, knobs: Knobs) -> list[Call]:
    node, output = region.nodes[0], usual(region.graph, only_output(region))
    pieces, axis = (
        [usual(region.graph, value) for value in node.inputs if value],
        node.attributes["axis"],
    )
    ends = np.cumsum([shape_of(piece.value)[axis] for piece in pieces])
    return [
        Call(
            copy(part.shape, view_of("input", ghost_of(piece)), view_of("output", part)),
            {"input": operand(piece)},
            {"output": output},
        )
        for piece, part in zip(pieces, np.split(ghost_of(output), ends[:-1], axis), strict=True)
    ]


def _nothing(region: Region, knobs: Knobs) -> list[Call]:
    """What it reads and gives must still be able to cross."""
    for value in (*region.inputs, *region.outputs):
        row_major(value)
    return []


SIZES = Family("sizes", rules.op_predicate(is_folded), _nothing)
FAMILIES = [
    SIZES,
    Family("gather", rules.op_predicate(lambda n: n.op == "Gather" and not is_move(n)), _gather),
    Family("concat", rules.op_predicate(lambda node: node.op == "Concat"), _concat),
]
