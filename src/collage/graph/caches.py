"""A decoder's caches: the outputs that its caller feeds back in the next step."""

from collections.abc import Container, Iterator, Mapping

import onnx
from onnx import TensorProto, helper

from collage.graph.graph import op_of, subgraphs
from collage.graph.host import replace_all

# For each op, the position of its past keys. Values follow, and outputs 1 and 2 are the presents.
_PASTS = {
    "Attention": 4,
    "com.microsoft.GroupQueryAttention": 3,
    "com.microsoft.MultiHeadAttention": 6,
}


def caches_of(model: onnx.ModelProto) -> frozenset[str]:
    graph = model.graph
    casts = [(node.input[0], node.output[0]) for node in graph.node if op_of(node) == "Cast"]
    pasts = {value.name for value in graph.input if len(value.type.tensor_type.shape.dim) == 4}
    pasts |= {result for source, result in casts if source in pasts}
    presents = set(_extensions(graph, pasts))
    presents |= {result for source, result in casts if source in presents}
    return frozenset(presents) & {value.name for value in graph.output}


def narrow_caches(graph: onnx.GraphProto, presents: Mapping[str, str]) -> None:
    """Makes these inputs, and the outputs that go with them, float16. It computes as before."""
    wide = {name: f"{name}:float32" for pair in presents.items() for name in pair}
    for names in (names for node in graph.node for names in (node.input, node.output)):
        replace_all(names, (wide.get(name, name) for name in names))
    for value in (value for value in (*graph.input, *graph.output) if value.name in wide):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    replace_all(graph.value_info, (info for info in graph.value_info if info.name not in wide))
    for past, present in presents.items():
        graph.node.insert(0, helper.make_node("Cast", [past], [wide[past]], to=TensorProto.FLOAT))
        graph.node.append(
            helper.make_node("Cast", [wide[present]], [present], to=TensorProto.FLOAT16)
        )


def _extensions(graph: onnx.GraphProto, pasts: Container[str]) -> Iterator[str]:
    attends = any(node.op_type == "Softmax" for node in graph.node)
    for node in graph.node:
        op, inputs = op_of(node), [*node.input, ""]
        if op == "Concat" and attends and inputs[0] in pasts and _joins_rows(node):
            yield node.output[0]
        elif op in _PASTS and inputs[min(_PASTS[op], len(node.input))] in pasts:
            yield from node.output[1:3]
        for branch in subgraphs(node) if op == "If" else ():
            if found := set(_extensions(branch, pasts)):
                # In a merged decoder's steps, constants stand for the encoder's keys and values.
                found.update(own.output[0] for own in branch.node if own.op_type == "Constant")
                found.update(tensor.name for tensor in branch.initializer)
                pairs = zip(node.output, branch.output, strict=False)
                yield from (name for name, own in pairs if own.name in found)


def _joins_rows(concat: onnx.NodeProto) -> bool:
    return any(axis.i in (2, -2) for axis in concat.attribute)
