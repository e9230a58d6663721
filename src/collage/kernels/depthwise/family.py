"""Offers depthwise Conv, with the element-wise nodes behind it.

The knob `blocked` says whether to work in the host's blocked layout.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.anchor import add_bias, anchor_of, constant_weights
from collage.kernels.blocks import blocked_channels, blocked_epilogue, padded
from collage.kernels.broadcast import epilogue_of
from collage.kernels.conv.axis import windows_of
from collage.kernels.depthwise.blocked import BlockedDepthwise, Depthwise
from collage.kernels.depthwise.planar import PlanarDepthwise
from collage.kernels.family import (
    Call,
    Family,
    Knobs,
    Operand,
    interleaved,
    need,
    only_output,
    shape_of,
)
from collage.kernels.translate import Translation, is_elementwise
from collage.plan.machine import Isa
from collage.plan.target import Target

_MOST_TAPS = 64  # that are unrolled


def is_depthwise(node: Node) -> bool:
    weights = node.input(1)
    channels = ((weights and weights.shape) or ())[1:2]
    return node.op == "Conv" and channels == (1,) and node.attributes.get("group", 1) > 1


def blocked_part(
    nodes: Sequence[Node], isa: Isa
) -> tuple[Depthwise, list[Operand], frozenset[int]]:
    """A 2-D one and what follows it; the weights and the epilogue's operands; what is blocked."""
    node, *after = nodes
    need(is_depthwise(node), "it is not depthwise")
    weights = constant_weights(node)
    filters, _, *taps = shape_of(weights)
    channels = blocked_channels(node.reads[0], isa)
    need(channels and filters == node.attributes["group"], "it cannot be blocked")
    need(prod(taps) <= _MOST_TAPS, "its depthwise filter is too large")
    translation = Translation(node.outputs[0])
    add_bias(translation, node)
    results = node.outputs[0], nodes[-1].outputs[0]
    epilogue, operands, reordered = blocked_epilogue(translation, after, *results, isa)

    def packed() -> NDArray[Any]:
        blocks = padded(weights.array(), 0, channels).reshape(-1, isa.lanes, prod(taps))
        return blocks.swapaxes(1, 2)

    return Depthwise(tuple(windows_of(node, taps)), epilogue), [packed, *operands], reordered


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    _, node, after = anchor_of(region, ("Conv",))
    need(is_depthwise(node), "it is not depthwise")
    data, weights, output = node.reads[0], constant_weights(node), only_output(region)
    filters, _, *taps = shape_of(weights)
    if knobs["blocked"]:
        part, operands, reordered = blocked_part(region.nodes, target.instructions)
        channels = blocked_channels(data, target.instructions)
        return Call(BlockedDepthwise(channels, part), [data, *operands], reordered, True)
    need(0 < len(taps) <= 3 and all(taps), "it has over three spatial axes, or is empty")
    need(taps[-1] <= _MOST_TAPS, "its depthwise filter is too large")
    translation = Translation(node.outputs[0])
    add_bias(translation, node)
    epilogue = epilogue_of(translation, after, node.outputs[0], output, blocked=False)
    windows = tuple(windows_of(node, taps))
    kernel = PlanarDepthwise(windows, node.attributes["group"], filters, epilogue)
    return Call(kernel, [data, weights.array, *translation.operands])


def _variants(region: Region, target: Target) -> list[Knobs]:
    kinds = [{"blocked": 1}], [{"blocked": 0}]
    return interleaved(kinds, lambda knobs: _call(region, knobs, target))


ANCHOR = rules.op("Conv", rules.anything, rules.constant, where=is_depthwise)
FAMILY = Family("depthwise", rules.fuse(rules.pattern(ANCHOR), is_elementwise), _variants, _call)
