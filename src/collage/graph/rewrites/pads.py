"""Folds a Pad of zeros into the convolution behind it, as converters from TensorFlow leave them."""

import numpy as np
import onnx
from onnx import helper

from collage.graph.graph import op_of
from collage.graph.host import replace_all
from collage.graph.rewrites.draft import Draft, Nodes

_PADDING = ("auto_pad", "pads")


def fold_pads(draft: Draft, nodes: Nodes) -> Nodes:
    pads = {node.output[0]: node for node in nodes if op_of(node) == "Pad"}
    for node in (node for node in nodes if op_of(node) == "Conv" and node.input[0] in pads):
        own = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        added, mode = _zeros_added(draft, pads[node.input[0]]), own.get("auto_pad", b"NOTSET")
        if added and mode in (b"NOTSET", b"VALID"):
            total = np.add(added, own.get("pads", 0) if mode == b"NOTSET" else 0).tolist()
            node.input[0] = pads[node.input[0]].input[0]
            replace_all(node.attribute, (a for a in node.attribute if a.name not in _PADDING))
            node.attribute.append(helper.make_attribute("pads", total))
    return nodes


def _zeros_added(draft: Draft, pad: onnx.NodeProto) -> list[int]:
    """In front of each spatial axis and then behind each. Empty if it does anything else."""
    settings = [draft.values[name] for name in pad.input[1:] if name]
    is_constant = all((a.name, a.s) == ("mode", b"constant") for a in pad.attribute)
    if not (is_constant and settings and all(v.is_constant for v in settings)) or any(
        pad.input[3:]
    ):
        return []
    counts, *fill = (value.array() for value in settings)
    counts = counts.reshape(2, -1)
    is_spatial = not np.any(fill) and not counts[:, :2].any() and counts.min() >= 0
    return counts[:, 2:].ravel().tolist() if is_spatial else []
