"""Offers a decoder's attention: over its cache, or for a few queries over an encoder's keys.

The knob `block` is the number of a prompt's queries that a task takes.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from collage import rules
from collage.graph.region import Region
from collage.kernels.codegen.cache.kernel import CachedAttention
from collage.kernels.codegen.cache.step import MOST_QUERIES
from collage.kernels.codegen.gemm.table import FLOAT32, micro_kernels
from collage.kernels.family import Call, Family, Knobs, Unsupported, need
from collage.kernels.matching.cached import Match, attention_at
from collage.kernels.matching.group_query import GROUP_QUERY, group_query_of, with_casts
from collage.kernels.sizes import round_up
from collage.plan.target import Target


def _match(region: Region) -> Match:
    if fused := [node for node in region.nodes if node.op == GROUP_QUERY]:
        return group_query_of(region, fused[0])
    softmaxes = [node for node in region.nodes if node.op == "Softmax"]
    need(len(softmaxes) == 1, "it is not attention")
    match = attention_at(region.graph, softmaxes[0], region.members)
    need(match.region == region, "it has nodes that are no part of attention")
    return match


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    match, isa = _match(region), target.instructions
    sizes = match.heads.key_size, match.heads.value_size
    need(all(size and size % isa.lanes == 0 for size in sizes), "its heads do not fill vectors")
    is_narrow = any(value.dtype == np.float16 for value in region.outputs)
    need(not is_narrow or "float16" in micro_kernels(isa), "this CPU cannot convert float16")
    tile = FLOAT32.unit.tiles(isa)[0]
    kernel = CachedAttention(match.heads, tile, round_up(knobs["block"], tile.rows))
    return Call(kernel, match.inputs, match.outputs)


def _offers(scope: Region) -> Iterator[rules.Offer]:
    for node in scope.nodes:
        if node.op == GROUP_QUERY:
            for region in (Region(scope.graph, node.index, 1), with_casts(scope.graph, node)):
                if region.members <= scope.members:
                    yield rules.Offer(region)
        elif node.op == "Softmax":
            with suppress(Unsupported):
                match = attention_at(scope.graph, node, scope.members)
                fewest = min(shape[2] for shape in node.reads[0].observed)
                if match.heads.cache != "none" or fewest <= MOST_QUERIES:
                    yield rules.Offer(match.region)


FAMILY = Family("cached", rules.Rule(_offers), lambda region, target: [{"block": 24}], _call)
