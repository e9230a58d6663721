"""Offers attention. The knobs are `micro_kernel`, and `block`: the queries that a task takes."""

from collage import rules
from collage.graph.region import Region
from collage.kernels.codegen.attention import Attention
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.families.tuning import rungs_for, with_other_micro_kernels
from collage.kernels.family import Call, Family, Knobs, only_output, shape_of
from collage.kernels.matching.attention import attention_of
from collage.kernels.matching.attention_pattern import ATTENTION
from collage.kernels.matching.weights import micro_kernel_for
from collage.kernels.sizes import round_up
from collage.plan.target import Target


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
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
    variants = [_variant(FLOAT32), _variant(FLOAT32, 24)]
    return with_other_micro_kernels(variants, _variant, _size(region), target.instructions)


def _rungs(region: Region, target: Target) -> list[Knobs]:
    rungs = rungs_for(_size(region), target.instructions, are_weights_constant=False)
    return [{**_variant(row), "rung": row.rung} for row in rungs]


def _upgrade(knobs: Knobs) -> Knobs:
    return {"micro_kernel": FLOAT32.name, **knobs}


_RULE = rules.pattern(ATTENTION, lambda region: len(region.outputs) == 1)
FAMILY = Family("attention", _RULE, _variants, _call, _upgrade, _rungs)
