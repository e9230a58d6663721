"""The part of the chain family that needs more of an image than one row.

That is a mean over the pixels, and a normalisation or a resize with the element-wise nodes behind.
They work in the host's blocks, and a resize also in the plain layout.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.mean import GlobalMean
from collage.kernels.codegen.normalization import GroupNormalization
from collage.kernels.codegen.resize import COORDINATES, Resize
from collage.kernels.family import Call, Knobs, Operands, interleaved, need, only_output, shape_of
from collage.kernels.matching.blocks import has_proven_blocks
from collage.kernels.matching.epilogue import blocked_epilogue, epilogue_of
from collage.kernels.matching.pools import is_mean_of_pixels, need_blocks_in_front
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.view import moves
from collage.plan.machine import Isa

_NORMALIZATIONS = ("InstanceNormalization", "GroupNormalization")
_IMAGES = frozenset({"input", "output"})


def is_on_images(region: Region) -> bool:
    first = region.nodes[0]
    return is_mean_of_pixels(first) or _interpolates(first) or bool(_normalizing(region.nodes))


def image_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    if _interpolates(region.nodes[0]):
        return _resize_call(region, knobs, isa)
    return (_mean_call if is_mean_of_pixels(region.nodes[0]) else _normalization_call)(region, isa)


def image_variants(region: Region, isa: Isa) -> list[Knobs]:
    kinds = [[{"blocked": 1}], *[[{"blocked": 0}]] * _interpolates(region.nodes[0])]
    return interleaved(kinds, lambda knobs: image_call(region, knobs, isa))


def _mean_call(region: Region, isa: Isa) -> Call:
    node, data = region.nodes[0], region.nodes[0].reads[0]
    need(len(region) == 1, "it is not one mean")
    need_blocks_in_front(region.graph, node, isa)
    kernel = GlobalMean(shape_of(data)[1], bool(node.attributes.get("keepdims", 1)))
    return Call(kernel, {"input": data}, {"output": only_output(region)}, frozenset({"input"}))


def _is_image(value: Value) -> bool:
    return len(value.dims or ()) == 4


def _normalizing(nodes: Sequence[Node]) -> Sequence[Node]:
    """The first nodes, if they normalise an image: one, or one between two Reshapes."""
    ops = [node.op for node in nodes[:3]]
    count = 3 if ops == ["Reshape", _NORMALIZATIONS[0], "Reshape"] else ops[0] in _NORMALIZATIONS
    return nodes[:count] if count and _is_image(nodes[0].reads[0]) else ()


def _normalization_call(region: Region, isa: Isa) -> Call:
    own = _normalizing(region.nodes)
    node, reshapes = own[len(own) // 2], own[::2] if own[1:] else ()
    data, result, output = own[0].reads[0], own[-1].outputs[0], only_output(region)
    need_blocks_in_front(region.graph, own[0], isa)
    need(all(value and value.is_constant for value in node.inputs[1:]), "its factors are computed")
    channels, factors = shape_of(data)[1], [value.array() for value in node.inputs[1:] if value]
    groups = node.attributes.get("num_groups", len(factors[0]))
    need(channels % isa.lanes == channels % groups == 0, "its channels do not fill blocks")
    is_chained = all(first.outputs[0] is then.reads[0] for first, then in pairwise(own))
    need(is_chained and result.observed == data.observed, "its Reshapes do not cut out groups")
    need(not reshapes or len(shape_of(node.reads[0])) == 3, "its Reshapes do not cut out groups")
    need(all(len(reshape.inputs) == 2 for reshape in reshapes), "it has an old or rare form")
    translation = Translation(result)
    scale, bias = (
        translation.constant(np.repeat(x, channels // len(x)).reshape(-1, 1, 1)) for x in factors
    )
    translation.redefine(result, translation("fma", translation.slot(result), scale, bias))
    after = region.nodes[len(own) :]
    epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
    copies = tuple(not reshape.attributes.get("allowzero") for reshape in reshapes)
    kernel = GroupNormalization(
        channels, channels // groups, node.attributes.get("epsilon", 1e-5), epilogue, copies
    )
    stated = {name: r.reads[1] for name, r in zip(("grouped", "whole"), reshapes, strict=False)}
    inputs = {"input": data, **stated, **operands}
    return Call(kernel, inputs, {"output": output}, blocked | _IMAGES)


def _interpolates(node: Node) -> bool:
    """A Resize that no view can stand for."""
    return node.op == "Resize" and _is_image(node.reads[0]) and not moves(node)


def _resize_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    (node, *after), output = region.nodes, only_output(region)
    data, result, attributes = node.reads[0], node.outputs[0], node.attributes
    need(data.dtype == np.float32 and not data.is_constant, "its input is constant or not float32")
    need(has_proven_blocks(data, isa) or not knobs["blocked"], "it cannot be blocked")
    is_linear = attributes.get("mode") == "linear"
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("mode", "nearest"), coordinates, attributes.get("nearest_mode")
    is_known = is_linear or rounding == ("nearest", "asymmetric", "floor")
    is_usual = not attributes.get("antialias") and "axes" not in attributes and node.opset >= 11
    is_usual &= attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    need(is_known and is_usual and coordinates in COORDINATES, "it has an old or rare form")
    need(shape_of(result)[:2] == shape_of(data)[:2], "it resizes more than the pixels")
    stated: Operands = {}
    scales: list[float] = [1, 1]
    if (sizes := node.input(3)) is not None:
        stated = {"sizes": sizes}
    else:
        factors = node.input(2)
        scales = factors.array().tolist() if factors and factors.is_constant else []
        need(scales[:2] == [1, 1], "its scales are computed, or not of the pixels alone")
    translation = Translation(result)
    if knobs["blocked"]:
        epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
        blocked |= _IMAGES
    else:
        epilogue = epilogue_of(translation, after, result, output)
        operands, blocked = dict(translation.operands), frozenset()
    kernel = Resize(shape_of(data)[1], is_linear, coordinates, tuple(scales[2:]), epilogue)
    return Call(kernel, {"input": data, **stated, **operands}, {"output": output}, blocked)


_ANCHORS = rules.either(
    rules.op("Resize"),
    rules.op("Reshape", rules.op(_NORMALIZATIONS[0], rules.op("Reshape"))),
    *map(rules.op, _NORMALIZATIONS),
)
IMAGES = rules.union(
    rules.op_predicate(is_mean_of_pixels),
    rules.fuse(
        rules.pattern(_ANCHORS, lambda region: is_on_images(region) and len(region.outputs) == 1),
        is_elementwise,
    ),
)
