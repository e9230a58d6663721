"""The bodies of If, Loop and Scan as models of their own, with the samples that reach them.

A body's model takes the body's own inputs, and then the outer values that it reads.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from collage.graph.extract import described, seed_random_ops, whole_model
from collage.graph.graph import Graph, Node, branch_for, names_read, nested_nodes, op_of
from collage.graph.host import literal_session, with_outputs
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.runtime.ort import Feeds

_ATTRIBUTES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}
_OLDEST_OPSET = 9  # Before it, a Scan had batches.


def heavy_bodies(node: Node) -> list[str]:
    """The attributes that hold those of its bodies which multiply."""

    def is_heavy(body: onnx.GraphProto) -> bool:
        ops = (op_of(inner) for outer in body.node for inner in nested_nodes(outer))
        is_plain = len({value.name for value in body.output}) == len(body.output)
        return is_plain and not MULTIPLY_ACCUMULATE_OPS.isdisjoint(ops)

    names = _ATTRIBUTES.get(node.op, ()) if node.opset >= _OLDEST_OPSET else ()
    return [name for name in names if is_heavy(node.attributes[name])]


def body_model(graph: Graph, node: Node, attribute: str) -> onnx.ModelProto:
    versions = {"opset_imports": graph.shell.opset_import, "ir_version": graph.shell.ir_version}
    model = helper.make_model(body := node.attributes[attribute], **versions)
    for position, info in enumerate(model.graph.input):
        for dim in info.type.tensor_type.shape.dim:  # Nothing enforces a body's sizes.
            dim.Clear()
        if proven := _scan_input_type(node, position):
            info.type.CopyFrom(proven)
        elif not info.type.WhichOneof("value"):
            info.type.CopyFrom(_input_type(node, position))
    for info in model.graph.output:  # A Scan needs their ranks, which inference may then find.
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
            info.ClearField("type")
    for value in (graph.values[name] for name in _captured(body)):
        if value.tensor is None:
            model.graph.input.append(described(value))
        else:
            model.graph.initializer.append(value.tensor)
    return model


def _captured(body: onnx.GraphProto) -> list[str]:
    return names_read(helper.make_node("Loop", [], [], body=body))


def _scanned_axes(node: Node) -> dict[int, int]:
    """For the positions of a Scan's inputs that it takes slices of."""
    count = node.attributes["num_scan_inputs"]
    axes = node.attributes.get("scan_input_axes", [0] * count)
    return dict(enumerate(axes, len(node.inputs) - count))


def _scan_input_type(node: Node, position: int) -> onnx.TypeProto | None:
    if node.op != "Scan" or (value := node.inputs[position]) is None or value.dims is None:
        return None
    dims = list(value.dims)
    if (axis := _scanned_axes(node).get(position)) is not None:
        del dims[axis]
    return helper.make_tensor_type_proto(value.type.tensor_type.elem_type, dims)


def _input_type(node: Node, position: int) -> onnx.TypeProto:
    """Without a shape, which may change from one iteration to the next."""
    if node.op == "Loop" and position < 2:
        return helper.make_tensor_type_proto((TensorProto.INT64, TensorProto.BOOL)[position], None)
    value = node.inputs[position]
    assert value is not None
    element = value.type.tensor_type.elem_type
    return helper.make_tensor_type_proto(element, None) if element else value.type


def values_read(
    graph: Graph, nodes: Sequence[Node], samples: Sequence[Feeds], threads: int
) -> list[Mapping[str, Any]]:
    """For each sample, all that these nodes and their bodies read."""
    read = {value.name: value for node in nodes for value in node.reads}
    names = [name for name, value in read.items() if not value.is_constant]
    model = with_outputs(whole_model(graph), names)
    seed_random_ops(model)
    session = literal_session(model, graph.folder, threads)
    constants = {n: value.array() for n, value in read.items() if value.is_constant}
    return [
        constants | dict(zip(names, session.run(names, feeds) if names else (), strict=True))
        for feeds in samples
    ]


def body_sample(node: Node, attribute: str, values: Mapping[str, Any]) -> Feeds | None:
    """The body's inputs in its first iteration, among other values. None if it does not run."""
    given: list[Any] = [values[value.name] if value else None for value in node.inputs]
    if node.op == "If":
        return values if branch_for(given[0]) == attribute else None
    formal = node.attributes[attribute].input
    if node.op == "Loop":
        if not all(np.all(limit > 0) for limit in given[:2] if limit is not None):
            return None
        shapes = ([1] * len(info.type.tensor_type.shape.dim) for info in formal)
        given[:2] = np.zeros(next(shapes), np.int64), np.ones(next(shapes), bool)
    else:
        for i, axis in _scanned_axes(node).items():
            if not np.shape(given[i])[axis]:
                return None
            given[i] = np.asarray(np.take(given[i], 0, axis))
    return {**values, **{info.name: x for info, x in zip(formal, given, strict=True)}}
