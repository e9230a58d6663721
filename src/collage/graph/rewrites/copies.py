"""Drops the nodes that change nothing or repeat another. Exporters leave many."""

from math import prod

import numpy as np
import onnx

from collage.graph.graph import op_of
from collage.graph.rewrites.draft import Draft, Nodes, rename_reads
from collage.graph.rewrites.inference import MOST_SIZES

_ON_SIZES = frozenset(
    {"Add", "Concat", "Div", "Gather", "Mul", "Shape", "Slice", "Squeeze", "Sub", "Unsqueeze"}
    | {"Expand", "NonZero", "Range", "Reshape", "Transpose"}
)


def drop_copies(draft: Draft, nodes: Nodes) -> Nodes:
    originals: dict[str, str] = {}
    sizes: dict[object, str] = {}
    for node in nodes:
        rename_reads(node, originals)
        if op_of(node) in ("Cast", "Identity") or _adds_nothing(draft, node):
            source, result = draft.values[node.input[0]], draft.values[node.output[0]]
            # NumPy takes None for float64, so it is tested first.
            if source.dtype is not None and source.dtype == result.dtype:
                originals[result.name] = source.name
        elif op_of(node) in _ON_SIZES and (work := _work_on_sizes(draft, node)):
            originals[node.output[0]] = sizes.setdefault(work, node.output[0])
    return nodes


def _adds_nothing(draft: Draft, node: onnx.NodeProto) -> bool:
    neutral = {"Pad": 0, "Tile": 1}.get(op_of(node))
    if neutral is None or len(node.input) < 2:
        return op_of(node) == "Concat" and len(node.input) == 1
    counts = draft.values[node.input[1]]
    return counts.is_constant and bool(np.all(counts.array() == neutral))


def _work_on_sizes(draft: Draft, node: onnx.NodeProto) -> object:
    """Equal for nodes that give the same sizes or indices. None for other nodes."""
    if draft.values[node.output[0]].dtype != np.int64:
        return None

    def operand(name: str) -> object:
        tensor = draft.values[name].tensor if name else None
        if tensor is None or prod(tensor.dims) > MOST_SIZES:
            return name
        return tensor.data_type, tuple(tensor.dims), draft.values[name].array().tobytes()

    attributes = frozenset(attribute.SerializeToString() for attribute in node.attribute)
    return node.op_type, attributes, tuple(map(operand, node.input))
