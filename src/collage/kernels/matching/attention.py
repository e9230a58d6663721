"""Reads a match of the attention pattern as heads, with the moves that cut them out."""

from dataclasses import replace
from functools import partial

from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.codegen.attention import Factor, Heads
from collage.kernels.codegen.strided import Cut
from collage.kernels.family import Operand, is_one_number, need, only_output, shape_of
from collage.kernels.matching.attention_pattern import (
    is_nan_zeroed,
    parts_of,
    producer_in,
    scoring_nodes,
)
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.strided import dense_axis, move_of
from collage.kernels.matching.translate import Translation
from collage.kernels.matching.view import permutation


def factor_of(region: Region, name: str, value: Value) -> tuple[Factor, dict[str, Value]]:
    """How the region moves and scales a tensor, with that tensor and the other inputs of that."""
    producer = producer_in(region, value)
    if producer is None:
        return Factor(name, len(shape_of(value))), {name: value}
    if producer.op == "Mul":
        scaled, scale = sorted(filter(None, producer.inputs), key=is_one_number)
        need(is_one_number(scale), "it is not attention")
        factor, inputs = factor_of(region, name, scaled)
        own = f"{name}_scale{len(factor.scales)}"
        return replace(factor, scales=(*factor.scales, own)), inputs | {own: scale}
    factor, inputs = factor_of(region, name, producer.reads[0])
    move = move_of(producer, value, f"{name}_shape")
    if isinstance(move, Cut):
        need(move.stated not in inputs, "it is not attention")
        inputs[move.stated] = producer.reads[1]
    return replace(factor, moves=(*factor.moves, move)), inputs


def attention_of(region: Region) -> tuple[Heads, dict[str, Operand], int]:
    """Also gives the inputs, and the most keys in the samples."""
    (scores, softmax, weighing), rank = parts_of(region), len(shape_of(only_output(region)))
    multiplied = [value for value in (*scores.inputs, weighing.inputs[1]) if value]
    shapes = [shape_of(value) for value in multiplied]
    need({len(shape) for shape in shapes} == {rank}, "its tensors differ in rank")
    need(shapes[0][:-2] == shape_of(weighing.outputs[0])[:-2], "its queries are shared")
    need(shapes[0][-1] and shapes[2][-1], "its heads are empty")
    names = "queries", "keys", "values"
    (q, k, v), inputs = zip(*map(partial(factor_of, region), names, multiplied), strict=True)
    last, order = region.nodes[-1], tuple(range(rank))
    if last is not weighing:
        need(last.op == "Transpose" and last.reads == weighing.outputs, "it is not attention")
        order = permutation(last)
    dense = [dense_axis(factor.rank, factor.moves) for factor in (q, k, v)]
    is_contiguous = dense[0] == dense[2] == order[-1] == rank - 1 and dense[1] in (
        rank - 2,
        rank - 1,
    )
    need(is_contiguous, "a head's elements are not side by side")
    translation, between = Translation(scores.outputs[0]), scoring_nodes(region, scores, softmax)
    scoring = epilogue_of(translation, between, scores.outputs[0], softmax.reads[0])
    sizes, zeroes_nan = (shapes[0][-1], shapes[2][-1]), is_nan_zeroed(region, softmax, weighing)
    heads = Heads(q, k, v, order, *sizes, dense[1] == rank - 1, scoring, zeroes_nan)
    return heads, inputs[0] | inputs[1] | inputs[2] | translation.operands, shapes[1][-1]
