"""Generated attention. The knobs are the `warps` of a block, and the `block` of keys."""

from dataclasses import replace

import numpy as np

from collage import rules
from collage.gpu.call import HALVES, Call, Family, Tensor, Weights, storage
from collage.gpu.codegen.attention import Attention
from collage.gpu.codegen.operands import View, is_packet
from collage.gpu.codegen.program import Epilogue
from collage.gpu.families.translate import GpuTranslation, broadcast
from collage.gpu.layout import (
    Ghost,
    ghost_of,
    is_move,
    looked_through,
    operand,
    row_major,
    view_of,
)
from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.family import Knobs, Unsupported, need, only_output, shape_of
from collage.kernels.matching.attention_pattern import (
    ATTENTION,
    is_nan_zeroed,
    parts_of,
    producer_in,
    scoring_nodes,
)
from collage.kernels.matching.translate import scalar

_MOST_HEAD_SIZE = 128
_SHARED_BYTES = 99 << 10  # that every GPU from compute capability 8.0 gives a block
_BLOCKINGS = ((4, 64), (8, 128), (8, 64), (4, 128), (2, 64), (4, 32))


def _factor(region: Region, value: Value) -> tuple[Tensor, Ghost, float]:
    """The tensor behind queries, keys or values, their place in it, and what scales them."""
    if (node := producer_in(region, value)) and node.op == "Mul":
        scaled, scale = sorted(node.reads, key=lambda own: own.is_constant)
        if (number := scalar(scale)) is None:
            raise Unsupported("its scale is not constant")
        tensor, ghost, factor = _factor(region, scaled)
        return tensor, ghost, factor * number
    moves = {own: node for node in filter(is_move, region.nodes) for own in node.outputs}
    tensor, ghost = looked_through(region.graph, value, moves)
    need(not producer_in(region, tensor.value), "it cannot read through its moves")
    return tensor, ghost, 1.0


def _calls(region: Region, knobs: Knobs) -> list[Call]:
    (scores, softmax, weighing), result, dtype = (
        parts_of(region),
        only_output(region),
        storage(knobs),
    )
    accumulator, attended = scores.outputs[0], shape_of(weighing.outputs[0])
    shape = shape_of(accumulator)
    need(shape == shape_of(softmax.outputs[0]), "a mask makes its scores larger")
    need(shape[:-1] == attended[:-1], "its scores are shared")
    factors: dict[View, int] = {}
    inputs: dict[str, Tensor | Weights] = {}
    scale = 1.0
    multiplied = scores.reads[0], scores.reads[-1], weighing.reads[-1]
    for name, value in zip(("queries", "keys", "values"), multiplied, strict=True):
        tensor, ghost, factor = _factor(region, value)
        need(ghost.ndim > 1 and (name != "values" or factor == 1), "it is not attention")
        ghost = ghost.swapaxes(-1, -2) if name == "keys" else ghost
        view, size = (
            view_of(name, broadcast(ghost, (*shape[:-2], *ghost.shape[-2:]))),
            ghost.shape[-1],
        )
        need(is_packet(view, 8), "a head's elements are not side by side")
        need(
            size % 16 == 0 and size <= _MOST_HEAD_SIZE, "its heads are no multiple of 16 up to 128"
        )
        factors[view], inputs[name], scale = (
            size,
            operand(replace(tensor, dtype=dtype)),
            scale * factor,
        )
    translation = GpuTranslation(accumulator)
    translation.redefine(accumulator, translation("mul", translation.slot(accumulator), scale))
    translation.add(scoring_nodes(region, scores, softmax))
    program = translation.program(softmax.reads[0])
    views, operands = translation.bound(region.graph, shape)
    output, last = row_major(result, dtype), region.nodes[-1]
    written = ghost_of(output)
    if last is not weighing:
        need(last.op == "Transpose" and "perm" in last.attributes, "it is not attention")
        written = written.transpose(np.argsort(last.attributes["perm"]))
    routine = Attention(
        *(factors, Epilogue(program, shape, views), view_of("output", written)),
        *(is_nan_zeroed(region, softmax, weighing), knobs["warps"], knobs["block"]),
    )
    need(routine.shared_bytes(dtype) <= _SHARED_BYTES, "its keys do not fit in shared memory")
    return [Call(routine, inputs | operands, {"output": output})]


def _variants(region: Region, rung: str) -> list[Knobs]:
    return [{"warps": warps, "block": block} for warps, block in _BLOCKINGS]


_RULE = rules.pattern(ATTENTION, lambda region: len(region.outputs) == 1)
FAMILY = Family("attention", _RULE, _calls, _variants, HALVES)
