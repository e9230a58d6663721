"""Puts a fused op together again wherever the host is left with all of its parts.

`rewrites/expansions.py` takes such ops apart, so that kernels can have the pieces. The host's own
kernel for the whole is faster than its pieces.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import onnx

from collage.graph.graph import in_order, names_read

_MARK = "collage/part"


def mark(parts: Sequence[onnx.NodeProto], whole: Sequence[onnx.NodeProto]) -> None:
    """`whole` is the op, behind a Constant for each of its inputs that no part reads."""
    for part in parts:
        text = onnx.GraphProto(node=whole).SerializeToString().hex()
        part.doc_string = f"{_MARK} {len(parts)} {text}"


def _is_part(node: onnx.NodeProto) -> bool:
    return bool(node.doc_string.startswith(f"{_MARK} "))


def with_layers_apart(model: onnx.ModelProto) -> onnx.ModelProto:
    """Edits it, so that the host leaves the ops apart that hold several products.

    Each product is a candidate of its own, and taking one leaves the others to the slower parts.
    Priced from the fused op, that loss would count against each of them.
    """
    products = Counter(n.doc_string for n in model.graph.node if n.op_type == "MatMul")
    for node in filter(_is_part, model.graph.node):
        if products[node.doc_string] > 1:
            node.ClearField("doc_string")
    return model


def fused_again(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, if the model has any parts."""
    groups = defaultdict(list)
    for node in filter(_is_part, model.graph.node):
        groups[node.doc_string].append(node)
    if not groups:
        return model
    readers: dict[str, set[str]] = defaultdict(set, {v.name: {""} for v in model.graph.output})
    for node in model.graph.node:
        for name in names_read(node):
            readers[name].add(node.doc_string)
    nodes = [node for node in model.graph.node if not _is_part(node)]
    for text, parts in groups.items():
        _, count, serialized = text.split()
        *constants, whole = onnx.GraphProto.FromString(bytes.fromhex(serialized)).node
        made, given = {n: part for part in parts for n in part.output}, set(whole.output) - {""}
        is_closed = all(readers[name] <= {text} for name in made.keys() - given)
        needed = set(whole.input) - {"", *(constant.output[0] for constant in constants)}
        has_inputs = all(text in readers[name] for name in needed)
        if len(parts) == int(count) and is_closed and has_inputs and given <= made.keys():
            whole.name = made[whole.output[0]].name
            nodes += [*constants, whole]
        else:
            nodes += parts
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    copy.graph.node.extend(in_order(nodes))
    return copy
