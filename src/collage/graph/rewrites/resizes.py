"""Moves a pointwise convolution in front of an upsampling, where it has far fewer pixels.

Each output of a Resize is a mean of pixels, with weights that add up to one, so the two commute.
"""

from collections import Counter
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper

from collage.graph.graph import names_read, op_of
from collage.graph.rewrites.draft import Draft, Nodes


def convolve_before_upsampling(draft: Draft, nodes: Nodes) -> Nodes:
    readers = Counter([*draft.returned, *(name for node in nodes for name in names_read(node))])
    resizes = {n.output[0]: n for n in nodes if op_of(n) == "Resize" and readers[n.output[0]] == 1}
    result: Nodes = []
    for node in nodes:
        resize = resizes.get(node.input[0]) if op_of(node) == "Conv" else None
        if resize is not None and _upsamples(draft, resize) and _narrows(draft, node):
            upsampled = deepcopy(resize)
            node.input[0], upsampled.output[0] = resize.input[0], node.output[0]
            node.output[0] = upsampled.input[0] = f"{node.output[0]}/before_resize"
            result += [node, upsampled]
        else:
            result.append(node)
    return result


def _upsamples(draft: Draft, resize: onnx.NodeProto) -> bool:
    """By constant scales, and only the pixels."""
    attributes = {a.name: helper.get_attribute_value(a) for a in resize.attribute}
    crops = attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if crops or "axes" in attributes or len(resize.input) != 3 or not resize.input[2]:
        return False
    stated = draft.values[resize.input[2]]
    scales = stated.array().tolist() if stated.is_constant else []
    return scales[:2] == [1, 1] and min(scales) >= 1 and max(scales) > 1


def _narrows(draft: Draft, conv: onnx.NodeProto) -> bool:
    """Pointwise, and to no more channels, so that the Resize gets no more work either."""
    attributes = {a.name: helper.get_attribute_value(a) for a in conv.attribute}
    weights = draft.values[conv.input[1]]
    filters, channels, *taps = weights.static_shape or (1, 0)
    keeps_pixels = {*taps, *attributes.get("strides", ())} == {1}
    keeps_pixels &= not any(attributes.get("pads", ()))
    return weights.dtype == np.float32 and keeps_pixels and filters <= channels
