"""Offers a ReduceMean over an image's pixels, for which the host would leave its blocked layout."""

import numpy as np

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.codegen.pool import GlobalMean
from collage.kernels.family import Call, Family, Knobs, need, only_output, shape_of
from collage.kernels.matching.blocks import follows_convolution, has_whole_blocks
from collage.plan.target import Target


def _is_over_pixels(node: Node) -> bool:
    stated = node.input(1)
    axes = stated.array() if stated and stated.is_constant else node.attributes.get("axes", ())
    return sorted(axis % 4 for axis in np.ravel(axes)) == [2, 3]


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    node = region.nodes[0]
    data, keeps_axes = node.reads[0], bool(node.attributes.get("keepdims", 1))
    need(has_whole_blocks(data, target.instructions), "it cannot be blocked")
    need(follows_convolution(region.graph, node), "its input is not in blocks")
    kernel = GlobalMean(shape_of(data)[1], keeps_axes)
    return Call(kernel, {"input": data}, {"output": only_output(region)}, frozenset({"input"}))


def _variants(region: Region, target: Target) -> list[Knobs]:
    _call(region, {}, target)
    return [{}]


FAMILY = Family(
    "pool", rules.pattern(rules.op("ReduceMean", where=_is_over_pixels)), _variants, _call
)
