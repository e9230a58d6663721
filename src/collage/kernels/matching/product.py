"""Reads a MatMul, a Gemm or a pointwise Conv as one matrix of weights, with what surrounds it."""

from collections.abc import Sequence
from itertools import cycle, permutations
from math import prod

from collage.graph.graph import Node, Value
from collage.kernels.codegen.product.prologue import Prologue
from collage.kernels.family import Operand, need, shape_of
from collage.kernels.matching.anchor import constant_weights
from collage.kernels.matching.blocked_view import joined_blocks
from collage.kernels.matching.blocks import blocked_channels
from collage.kernels.matching.depthwise import blocked_part, is_depthwise
from collage.kernels.matching.epilogue import blocked_epilogue
from collage.kernels.matching.translate import Translation
from collage.kernels.matching.view import moves
from collage.kernels.matching.weights import Matrix
from collage.plan.machine import Isa

TRANSPOSED_PRODUCT = "com.microsoft.FusedMatMul"  # It has a Gemm's factor and flags.


def is_pointwise(node: Node) -> bool:
    weights = node.input(1)
    is_one_tap = node.op == "Conv" and weights is not None and set((weights.shape or ())[2:]) == {1}
    unpadded = not any(node.attributes.get("pads", ()))
    return is_one_tap and unpadded and node.attributes.get("group", 1) == 1


def matrix_of(node: Node) -> Matrix:
    weights = constant_weights(node)
    shape = shape_of(weights)
    need(all(shape), "it is empty")
    if node.op == "Conv":
        need(is_pointwise(node), "it is not pointwise")
        return Matrix(weights, 1, 0)
    need(len(shape) == 2, "its weights are not one matrix")
    flags = ("transA", "transBatchA", "transBatchB")
    need(not any(map(node.attributes.get, flags)), "its rows are transposed")
    return Matrix(weights, 1, 0) if node.attributes.get("transB") else Matrix(weights, 0, 1)


def sides_of(node: Node, isa: Isa) -> tuple[int, int]:
    """The depth and the columns, with the spare channels of a convolution's blocks."""
    depth, columns = matrix_of(node).shape
    if node.op != "Conv":
        return depth, columns
    return blocked_channels(node.reads[0], isa), blocked_channels(node.outputs[0], isa)


def add_gemm_terms(translation: Translation, node: Node) -> None:
    """Make a Gemm's factor and addend the first steps of its epilogue."""
    result = node.outputs[0]
    slot = translation.slot(result)
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    if alpha != 1:
        slot = translation("mul", slot, alpha)
    if node.input(2) is not None and beta != 0:
        slot = translation("fma", translation.slot(node.input(2)), beta, slot)
    translation.redefine(result, slot)


def prologue_of(
    before: Sequence[Node], node: Node, isa: Isa
) -> tuple[Prologue, dict[str, Operand]]:
    """For the nodes in front of a blocked pointwise convolution."""
    strides = tuple(node.attributes.get("strides", (1, 1)))
    if not before:
        return Prologue(strides), {"input": node.reads[0]}
    if len(before) == 1 and (gated := data_and_gate(before[0])):
        need(all(blocked_channels(value, isa) for value in gated), "it cannot be blocked")
        return Prologue(strides, is_gated=True), {"input": gated[0], "gate": gated[1]}
    if not any(map(is_depthwise, before)) and before[-1].op != "Concat":
        return _activated(before, node, strides, isa)
    need(strides == (1, 1), "it is strided")
    if before[-1].op == "Concat":
        view, pieces = joined_blocks(before, node.reads[0], isa)
        return Prologue(view=view), pieces
    depthwise, inputs, _ = blocked_part(before, isa)
    is_constant = (not isinstance(operand, Value) for operand in inputs.values())
    need(all(is_constant), "its depthwise part reads other tensors")
    return Prologue(depthwise=depthwise), {"input": before[0].reads[0], **inputs}


def _activated(
    before: Sequence[Node], node: Node, strides: tuple[int, ...], isa: Isa
) -> tuple[Prologue, dict[str, Operand]]:
    """Element-wise nodes with a constant for each channel, perhaps behind a Concat."""
    front, own = [n for n in before if moves(n)], [n for n in before if not moves(n)]
    need(own and all(n.op == "Concat" for n in front[-1:]), "what precedes it is not unary")
    data = own[0].reads[0]
    need(not front or strides == (1, 1), "it is strided")
    view, inputs = joined_blocks(front, data, isa) if front else (None, {"input": data})
    translation = Translation(data, prefix="front")
    activation, operands, blocked = blocked_epilogue(translation, own, data, node.reads[0], isa)
    are_constant = all(not isinstance(x, Value) or x.is_constant for x in operands.values())
    are_flat = all(prod(shapes[0]) == prod(shapes[0][-3:-2]) for shapes in translation.shapes)
    need(are_constant and are_flat and not blocked, "what precedes it is not unary")
    return Prologue(strides, view=view, activation=activation), {**inputs, **operands}


def data_and_gate(node: Node) -> tuple[Value, Value] | None:
    """Of a Mul that scales each channel of its images."""
    for data, gate in permutations(node.reads, 2) if node.op == "Mul" else ():
        gates = [(shape[0], shape[1], 1, 1) for shape in data.observed if len(shape) == 4]
        if gates == list(gate.observed) != list(data.observed):
            return data, gate
    return None


def need_whole_images(translation: Translation, result: Value) -> None:
    """A direct tile runs on from one row of pixels into the next, so its operands must too."""
    for shapes in translation.shapes:
        for own, whole in zip(cycle(shapes), result.observed):
            need(prod(own[-2:]) in (1, prod(whole[-2:])), "an operand spans only some pixels")
