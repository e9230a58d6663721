"""Regions as ONNX models. Only proven shapes are written: the host folds what it is told."""

from collections.abc import Sequence
from copy import deepcopy

import onnx

from collage.graph.graph import Graph, Value, draws_numbers, nested_nodes
from collage.graph.host import replace_all
from collage.graph.region import Region


def described(value: Value) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=value.name, type=value.type)


def extract(region: Region) -> onnx.ModelProto:
    """A region as a model of its own, whose weights lie in the graph's folder."""
    return model_of(region, region.inputs, region.outputs)


def whole_model(graph: Graph) -> onnx.ModelProto:
    """The prepared model, with all its inputs and outputs in their order."""
    inputs = [graph.values[value.name] for value in graph.shell.graph.input]
    outputs = [graph.values[output.name] for output in graph.outputs]
    return model_of(Region.whole(graph), inputs, outputs)


def source_model(graph: Graph) -> onnx.ModelProto:
    """Likewise, as it was before any rewrite."""
    return whole_model(graph) if graph.source is None else deepcopy(graph.source)


def model_of(region: Region, inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(region.graph.shell)
    graph = model.graph
    declared = {v.name: v for v in region.graph.shell.graph.output if v.type.WhichOneof("value")}
    used = dict.fromkeys((*region.reads, *inputs, *outputs))
    names = {value.name for value in used}
    inner = {v.name for node in region.nodes for v in node.outputs} - names
    graph.node.extend(node.proto for node in region.nodes)
    replace_all(graph.input, map(described, inputs))
    replace_all(graph.output, (declared.get(value.name) or described(value) for value in outputs))
    replace_all(graph.value_info, (info for info in graph.value_info if info.name in inner))
    replace_all(graph.initializer, (tensor for tensor in graph.initializer if tensor.name in names))
    graph.initializer.extend(value.tensor for value in used if value.tensor is not None)
    return model


def seed_random_ops(model: onnx.ModelProto) -> None:
    """Make the first run of every new session draw the same numbers."""
    for node in (inner for outer in model.graph.node for inner in nested_nodes(outer)):
        if draws_numbers(node) and all(attribute.name != "seed" for attribute in node.attribute):
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
