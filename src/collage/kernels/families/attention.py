"""Offers attention, and where that does not match, each product of two batches of matrices.

The knobs are `micro_kernel`, and `block`: the queries, or the rows, that a task takes.
"""

import numpy as np

from collage import rules
from collage.graph.region import Region
from collage.kernels.codegen.attention import Attention
from collage.kernels.codegen.batched import BatchedProduct
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.table import FLOAT32, PAIRED, micro_kernels
from collage.kernels.families.tuning import rungs_for, with_other_micro_kernels
from collage.kernels.family import Call, Family, Knobs, need, only_output, shape_of
from collage.kernels.matching.anchor import anchor_of
from collage.kernels.matching.attention import attention_of, factor_of
from collage.kernels.matching.attention_pattern import ATTENTION, BATCHED_PRODUCT
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.strided import dense_axis
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.weights import micro_kernel_for
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa
from collage.plan.target import Target

_DEPTH_TO_PAIR, _LENGTH_TO_PAIR = 64, 256  # Below these, balancing costs what pairing saves.


def _is_one_product(region: Region) -> bool:
    return all(node.op != "Softmax" for node in region.nodes)


def _product_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, ("MatMul",))
    result, output = node.outputs[0], only_output(region)
    rank = len(shape_of(result))
    need(all(own.op == "Transpose" for own in before), "it does not start with the product")
    need(result.dtype == np.float32 and rank > 2, "it is not float32 with heads")
    need(all(len(shape_of(value)) == rank for value in node.reads), "its tensors differ in rank")
    left, inputs = factor_of(region, "left", node.reads[0])
    right, others = factor_of(region, "right", node.reads[-1])
    dense = [dense_axis(rank, factor.moves) for factor in (left, right)]
    is_contiguous = dense[0] == rank - 1 and dense[1] in (rank - 2, rank - 1)
    need(is_contiguous, "a head's elements are not side by side")
    translation, tile = Translation(result), FLOAT32.unit.tiles(isa)[0]
    epilogue, block = (
        epilogue_of(translation, after, result, output),
        round_up(knobs["block"], tile.rows),
    )
    kernel = BatchedProduct(left, right, dense[1] == rank - 2, epilogue, tile, block)
    return Call(kernel, {**inputs, **others, **translation.operands}, {"output": output})


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if _is_one_product(region):
        return _product_call(region, knobs, target.instructions)
    heads, inputs, _ = attention_of(region)
    micro_kernel = micro_kernel_for(knobs["micro_kernel"], target.instructions)
    tile = micro_kernel.unit.tiles(target.instructions)[0]
    kernel = Attention(heads, micro_kernel, tile, round_up(knobs["block"], tile.rows))
    return Call(kernel, inputs, {"output": only_output(region)})


def _variant(micro_kernel: MicroKernel, block: int = 48) -> Knobs:
    return {"micro_kernel": micro_kernel.name, "block": block}


def _size(region: Region) -> Size:
    heads, _, keys = attention_of(region)
    queries = shape_of(only_output(region))[heads.output.index(len(heads.output) - 2)]
    return Size(queries, queries, heads.key_size, keys)


def _variants(region: Region, target: Target) -> list[Knobs]:
    if _is_one_product(region):
        return [_variant(FLOAT32)]
    variants = [_variant(FLOAT32), _variant(FLOAT32, 24)]
    size, isa = _size(region), target.instructions
    is_large = size.depth >= _DEPTH_TO_PAIR and min(size.rows, size.columns) >= _LENGTH_TO_PAIR
    if is_large and isa.lanes == 16 and PAIRED.name in micro_kernels(isa):
        variants.insert(1, _variant(PAIRED))
    return with_other_micro_kernels(variants, _variant, size, isa)


def _rungs(region: Region, target: Target) -> list[Knobs]:
    if _is_one_product(region):
        return []
    rungs = rungs_for(_size(region), target.instructions, are_weights_constant=False)
    return [{**_variant(row), "rung": row.rung} for row in rungs]


def _upgrade(knobs: Knobs) -> Knobs:
    return {"micro_kernel": FLOAT32.name, **knobs}


def _has_one_output(region: Region) -> bool:
    return len(region.outputs) == 1


_RULE = rules.union(
    rules.pattern(ATTENTION, _has_one_output),
    rules.fuse(rules.pattern(BATCHED_PRODUCT, _has_one_output), is_elementwise),
)
FAMILY = Family("attention", _RULE, _variants, _call, _upgrade, _rungs)
