"""A cover as standard ONNX: each region is a local function in its backend's domain."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from collage.files import replacing
from collage.graph.extract import whole_model
from collage.graph.graph import Graph
from collage.graph.host import replace_all
from collage.graph.simplify import drop_unused
from collage.graph.weights import read_tensor, save_with_weights
from collage.plan.candidate import Candidate

_LARGEST_SINGLE_FILE = 1_900_000_000  # bytes; protobuf stops at 2 GiB


def as_functions(graph: Graph, cover: Sequence[Candidate]) -> onnx.ModelProto:
    """`cover` is in an order that can run. The weights stay in the graph's folder."""
    model = whole_model(graph)
    model.ir_version = max(model.ir_version, 10)  # for functions and their metadata
    for output in model.graph.output:  # The host does without types here; the checker does not.
        is_tensor = output.type.WhichOneof("value") in (None, "tensor_type")
        if is_tensor and not output.type.tensor_type.HasField("shape"):
            output.type.CopyFrom(graph.values[output.name].type)
    opsets = list(model.opset_import)
    calls = []
    for number, candidate in enumerate(cover):
        region, domain = candidate.region, f"collage.{candidate.backend}"
        name = f"region_{number}"
        inputs, outputs = ([v.name for v in values] for values in (region.reads, region.outputs))
        nodes = [node.proto for node in region.nodes]
        function = helper.make_function(domain, name, inputs, outputs, nodes, opsets)
        function.metadata_props.add(key="backend", value=candidate.backend)
        if candidate.label:
            function.metadata_props.add(key="composite", value=candidate.label)
        model.functions.append(function)
        calls.append(helper.make_node(name, inputs, outputs, name, domain=domain))
    domains = dict.fromkeys(call.domain for call in calls)
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    replace_all(model.graph.node, calls)
    drop_unused(model.graph)
    return model


def write_rewritten(graph: Graph, cover: Sequence[Candidate], path: Path) -> None:
    """One file, or for a model too large for that, one with a `.data` file beside it."""
    model = as_functions(graph, cover)
    external = [tensor for tensor in model.graph.initializer if tensor.external_data]
    arrays = [read_tensor(tensor, graph.folder) for tensor in external]
    with replacing(path) as partial:
        if sum(array.nbytes for array in arrays) > _LARGEST_SINGLE_FILE:
            data = path.with_name(f"{path.name}.data")
            data.unlink(missing_ok=True)
            save_with_weights(model, graph.folder, partial, data)
            return
        for tensor, array in zip(external, arrays, strict=True):
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        partial.write_bytes(model.SerializeToString())
