"""Offers depthwise Conv, and pools whose channels do not fill blocks, with their epilogues.

The knob `blocked` says whether to work in the host's blocked layout.
"""

from collage import rules
from collage.graph.region import Region
from collage.kernels.codegen.depthwise import BlockedDepthwise, Depthwise, strip_for
from collage.kernels.family import Call, Family, Knobs, interleaved, need, only_output, shape_of
from collage.kernels.matching.anchor import anchor_of
from collage.kernels.matching.blocks import blocked_channels
from collage.kernels.matching.depthwise import DEPTHWISE, MOST_TAPS, blocked_part, is_depthwise
from collage.kernels.matching.epilogue import blocked_epilogue
from collage.kernels.matching.planar import planar_call
from collage.kernels.matching.pools import POOLS, need_unblocked_on_host, pool_of
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.plan.target import Target


def _pool_call(region: Region, target: Target) -> Call:
    (node, *after), isa, output = region.nodes, target.instructions, only_output(region)
    need_unblocked_on_host(region.graph, node, isa)
    pool, windows = pool_of(node)
    need(windows[1].taps <= MOST_TAPS, "its window is too large")
    result, data = node.outputs[0], node.reads[0]
    epilogue, inputs, blocked = blocked_epilogue(Translation(result), after, result, output, isa)
    part = Depthwise(tuple(windows), epilogue, strip_for(shape_of(result)[3]), pool)
    kernel = BlockedDepthwise(blocked_channels(data, isa), part)
    return Call(
        kernel, {"input": data, **inputs}, {"output": output}, blocked | {"input", "output"}
    )


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if region.nodes[0].op in POOLS:
        return _pool_call(region, target)
    node, isa = anchor_of(region, ("Conv",))[1], target.instructions
    need(is_depthwise(node), "it is not depthwise")
    if not knobs["blocked"]:
        return planar_call(region)
    part, inputs, blocked = blocked_part(region.nodes, isa)
    return Call(
        BlockedDepthwise(blocked_channels(node.reads[0], isa), part),
        {"input": node.reads[0], **inputs},
        {"output": only_output(region)},
        blocked | {"input", "output"},
    )


def _variants(region: Region, target: Target) -> list[Knobs]:
    kinds = [[{"blocked": 1}], *[[{"blocked": 0}]] * (region.nodes[0].op not in POOLS)]
    return interleaved(kinds, lambda knobs: _call(region, knobs, target))


_ANCHORS = rules.pattern(rules.either(DEPTHWISE, *map(rules.op, POOLS)))
FAMILY = Family("depthwise", rules.fuse(_ANCHORS, is_elementwise), _variants, _call)
