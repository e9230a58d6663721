"""Generated kernels that gather, join and shuffle, and arithmetic on sizes, which needs none."""

import math

import numpy as np

from collage import rules
from collage.gpu.call import Call, Family, Weights
from collage.gpu.codegen.chain import copy
from collage.gpu.codegen.gather import Gather
from collage.gpu.layout import ghost_of, is_move, operand, reshaped, row_major, usual, view_of
from collage.gpu.shapes import is_folded
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output, shape_of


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


def _picks(region: Region, knobs: Knobs) -> list[Call]:
    """Constant indices of any form become places in the flattened table."""
    node, output = region.nodes[0], row_major(only_output(region))
    table, indices = node.reads[0], node.reads[-1]
    need(indices.is_constant, "its indices are not constant")
    need(not node.attributes.get("batch_dims"), "it has batch axes")
    shape, given = shape_of(table), indices.array()
    if node.op == "GatherND":
        places = list(np.moveaxis(given, -1, 0))
    else:
        places = list(np.indices(given.shape, sparse=True))
        places[node.attributes.get("axis", 0)] = given
    sizes = shape[: len(places)]
    is_inside = all(-n <= x.min() and x.max() < n for x, n in zip(places, sizes, strict=True))
    need(is_inside, "an index is out of range")
    inner = math.prod(shape[len(places) :])
    flat = Weights(
        lambda: np.ravel_multi_index(places, sizes, "wrap"), output.size // inner, "int32"
    )
    inputs = {"table": operand(row_major(table)), "indices": flat}
    return [Call(Gather(1, math.prod(sizes), inner, flat.size), inputs, {"output": output})]


def _pixel_shuffle(region: Region, knobs: Knobs) -> list[Call]:
    node = region.nodes[0]
    data, output = (usual(region.graph, value) for value in (node.reads[0], only_output(region)))
    step, side = 1 if node.op == "DepthToSpace" else -1, node.attributes["blocksize"]
    deep, wide = (ghost_of(data), ghost_of(output))[::step]
    images, channels, height, width = *wide.shape[:2], *deep.shape[2:]
    wide = reshaped(wide, (images, channels, height, side, width, side))
    if node.attributes.get("mode") == "CRD":
        deep = reshaped(deep, (images, channels, side, side, height, width))
        deep = deep.transpose(0, 1, 4, 2, 5, 3)
    else:
        deep = reshaped(deep, (images, side, side, channels, height, width))
        deep = deep.transpose(0, 3, 4, 1, 5, 2)
    read, written = (deep, wide)[::step]
    routine = copy(wide.shape, view_of("input", read), view_of("output", written))
    return [Call(routine, {"input": operand(data)}, {"output": output})]


def _any_of(*ops: str) -> rules.Rule:
    return rules.op_predicate(lambda node: node.op in ops)


def _nothing(region: Region, knobs: Knobs) -> list[Call]:
    """What it reads and gives must still be able to cross."""
    need(all(map(is_folded, region.nodes)), "what follows from its sizes is too large")
    for value in (*region.inputs, *region.outputs):
        row_major(value)
    return []


SIZES = Family("sizes", rules.op_predicate(is_folded), _nothing)
FAMILIES = [
    SIZES,
    Family("gather", rules.op_predicate(lambda n: n.op == "Gather" and not is_move(n)), _gather),
    Family("picks", _any_of("GatherElements", "GatherND"), _picks),
    Family("concat", _any_of("Concat"), _concat),
    Family("shuffle", _any_of("DepthToSpace", "SpaceToDepth"), _pixel_shuffle),
]
