"""The part of the chain family that needs more of an image than one row.

That is a mean over the pixels; and a normalisation, a resize, a pad or a pixel shuffle, with the
element-wise nodes behind. All work in the host's blocks, and some in the plain layout too.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.abi import Kernel
from collage.kernels.codegen.depth_to_space import DepthToSpace
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.mean import GlobalMean
from collage.kernels.codegen.normalization import GroupNormalization
from collage.kernels.codegen.pad import Pad
from collage.kernels.codegen.resize import COORDINATES, Resize
from collage.kernels.family import Call, Knobs, interleaved, need, only_output, shape_of
from collage.kernels.matching.blocks import blocked_channels, has_proven_blocks
from collage.kernels.matching.epilogue import blocked_epilogue, epilogue_of
from collage.kernels.matching.pools import is_mean_of_pixels, need_blocks_in_front
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.view import moves
from collage.plan.machine import Isa

_NORMALIZATIONS = ("InstanceNormalization", "GroupNormalization")
_ALSO_PLAIN = ("DepthToSpace", "Resize")
_LARGEST_SQUARE = 4  # pixels on a side, all of which are unrolled
_IMAGES = frozenset({"input", "output"})


def is_on_images(region: Region) -> bool:
    first = region.nodes[0]
    return is_mean_of_pixels(first) or _moves_pixels(first) or bool(_normalizing(region.nodes))


def image_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    first = region.nodes[0]
    need(knobs["blocked"] or first.op in _ALSO_PLAIN, "it works only in blocks")
    if _moves_pixels(first):
        return _moving_call(region, knobs, isa)
    return (_mean_call if is_mean_of_pixels(first) else _normalization_call)(region, isa)


def image_variants(region: Region, isa: Isa) -> list[Knobs]:
    kinds = [[{"blocked": 1}], *[[{"blocked": 0}]] * (region.nodes[0].op in _ALSO_PLAIN)]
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


def _moves_pixels(node: Node) -> bool:
    """In a way that no view can stand for."""
    is_zeros = node.op == "Pad" and node.attributes.get("mode") not in ("edge", "reflect")
    return node.op in _MOVING and _is_image(node.reads[0]) and not (is_zeros or moves(node))


def _moving_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    (node, *after), output = region.nodes, only_output(region)
    data, translation = node.reads[0], Translation(result := node.outputs[0])
    need(data.dtype == np.float32 and not data.is_constant, "its input is constant or not float32")
    if knobs["blocked"]:
        need(has_proven_blocks(data, isa), "it cannot be blocked")
        epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
        blocked |= _IMAGES
    else:
        epilogue = epilogue_of(translation, after, result, output)
        operands, blocked = dict(translation.operands), frozenset()
    kernel = _MOVING[node.op](node, epilogue, isa)
    stated = {"sizes": sizes} if node.op == "Resize" and (sizes := node.input(3)) else {}
    if node.op == "Pad":
        need_blocks_in_front(region.graph, node, isa)
    return Call(kernel, {"input": data, **stated, **operands}, {"output": output}, blocked)


def _pad(node: Node, epilogue: Epilogue, isa: Isa) -> Kernel:
    stated = node.input(1)
    pads = stated.array().tolist() if stated and stated.is_constant and not node.input(3) else []
    need(pads[:2] == pads[4:6] == [0, 0] and min(pads) >= 0, "it does not just add pixels")
    reflects = node.attributes["mode"] == "reflect"
    return Pad(blocked_channels(node.reads[0], isa), (*pads[2:4], *pads[6:]), reflects, epilogue)


def _depth_to_space(node: Node, epilogue: Epilogue, isa: Isa) -> Kernel:
    channels, side = shape_of(node.outputs[0])[1], node.attributes["blocksize"]
    need(side <= _LARGEST_SQUARE and channels, "its squares are too large, or it is empty")
    need(not epilogue.blocked or channels % isa.lanes == 0, "its channels do not fill blocks")
    return DepthToSpace(channels, side, node.attributes.get("mode") == "CRD", epilogue)


def _resize(node: Node, epilogue: Epilogue, isa: Isa) -> Kernel:
    data, result, attributes = node.reads[0], node.outputs[0], node.attributes
    is_linear = attributes.get("mode") == "linear"
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    rounding = attributes.get("mode", "nearest"), coordinates, attributes.get("nearest_mode")
    is_known = is_linear or rounding == ("nearest", "asymmetric", "floor")
    is_usual = not attributes.get("antialias") and "axes" not in attributes and node.opset >= 11
    is_usual &= attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    need(is_known and is_usual and coordinates in COORDINATES, "it has an old or rare form")
    need(shape_of(result)[:2] == shape_of(data)[:2], "it resizes more than the pixels")
    scales: list[float] = [1, 1]
    if node.input(3) is None:
        factors = node.input(2)
        scales = factors.array().tolist() if factors and factors.is_constant else []
        need(scales[:2] == [1, 1], "its scales are computed, or not of the pixels alone")
    return Resize(shape_of(data)[1], is_linear, coordinates, tuple(scales[2:]), epilogue)


_MOVING = {"DepthToSpace": _depth_to_space, "Pad": _pad, "Resize": _resize}
_ANCHORS = rules.either(
    *map(rules.op, _MOVING),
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
