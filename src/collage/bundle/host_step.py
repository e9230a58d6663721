"""Puts kernels into a model for the host, and lets the host optimise around them.

The host keeps 2-D convolutions in a channel-blocked layout. A kernel that works in it goes in
between explicit reorders, and is followed by a marker: a 1x1 MaxPool, which changes nothing but
which the host blocks. So the host sees a blocked tensor, and goes on fusing. Afterwards the
markers and the reorders that undo each other are taken out.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper

from collage.bundle.kernel_node import Constants, Linked, add_kernel
from collage.bundle.plain_path import BLOCKED
from collage.graph.extract import whole_model
from collage.graph.fused import fused_again
from collage.graph.graph import in_order, nested_nodes, op_of, subgraphs
from collage.graph.host import host_session, replace_all
from collage.graph.simplify import drop_unused, post_order
from collage.graph.weights import save_with_weights
from collage.kernels.library import Library
from collage.plan.candidate import Candidate
from collage.runtime import ort

NAME_END = "@collage"


def write_optimized(
    model: onnx.ModelProto, folder: Path, path: Path, library: Library | None = None
) -> onnx.ModelProto:
    """Save the graph as the host would run it here, and return it without its weights."""
    for node in model.graph.node:
        if node.op_type != "Kernel":  # The host derives the names of fused nodes from these.
            node.name = next(filter(None, node.output)) + NAME_END
    options = ort.session_options(1, library=library.path if library else None)
    options.optimized_model_filepath = str(path)
    prefix = "session.optimized_model_external_initializers"
    options.add_session_config_entry(f"{prefix}_file_name", f"{path.name}.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    host_session(model, folder, options)
    return onnx.load(path, load_external_data=False)


def write_with_kernels(
    model: onnx.ModelProto,
    kernels: Sequence[Candidate],
    linked: Linked,
    path: Path,
    *,
    optimize: bool,
) -> None:
    """Write `model` with each region replaced by its kernel.

    The host optimises only for this CPU. Without `optimize`, that is left to whoever loads it.
    """
    constants, library = Constants(path.with_name(f"{path.name}.kernels")), linked.library
    model = _with_kernels(model, kernels, linked, constants)
    tensors, folder = constants.tensors, kernels[0].region.graph.folder
    # They pass the optimiser as inputs, so that it neither copies them nor has them packed.
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors.values()
    )
    domains = {library.domain, BLOCKED} - {opset.domain for opset in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
    if optimize:
        model = write_optimized(model, folder, path, library)
    else:
        save_with_weights(model, folder, path)
    top = model.graph
    replace_all(top.input, (value for value in top.input if value.name not in tensors))
    _finish(top, tensors, library.block)
    path.write_bytes(model.SerializeToString())


def _with_kernels(
    model: onnx.ModelProto, kernels: Sequence[Candidate], linked: Linked, constants: Constants
) -> onnx.ModelProto:
    graph = model.graph
    replaced = {v.name for c in kernels if not c.bodies for n in c.region.nodes for v in n.outputs}
    replace_all(graph.node, (node for node in graph.node if replaced.isdisjoint(node.output)))
    replace_all(graph.value_info, (info for info in graph.value_info if info.name not in replaced))
    for candidate in kernels:
        if not candidate.bodies:
            add_kernel(graph, candidate, linked, constants)
        for body in candidate.bodies:
            inner = _with_kernels(whole_model(body.graph), body.placed, linked, constants).graph
            (owner,) = (node for node in graph.node if body.node in node.output)
            (own,) = (field.g for field in owner.attribute if field.name == body.attribute)
            replace_all(inner.input, own.input)
            own.CopyFrom(inner)
    replace_all(graph.node, in_order(graph.node))
    drop_unused(graph)
    return fused_again(model)


def _finish(graph: onnx.GraphProto, tensors: Mapping[str, onnx.TensorProto], block: int) -> None:
    """A kernel can pack only the initializers of its own graph."""
    for body in (body for node in graph.node for body in subgraphs(node)):
        if any(inner.op_type == "Kernel" for node in body.node for inner in nested_nodes(node)):
            _finish(body, tensors, block)
    read = {name for node in graph.node for name in node.input}
    graph.initializer.extend(tensor for name, tensor in tensors.items() if name in read)
    _remove_reorders(graph, block)


def _remove_reorders(graph: onnx.GraphProto, block: int) -> None:
    producers = {name: node for node in graph.node for name in node.output}
    same_as: dict[str, str] = {}
    for node in graph.node:  # The host saves them sorted.
        replace_all(node.input, (same_as.get(name, name) for name in node.input))
        source = producers.get(node.input[0]) if node.input else None
        if source is None:
            continue
        if _is_reorder(node, "Input") and _is_reorder(source, "Output"):
            same_as[node.output[0]] = source.input[0]
        elif op_of(node) == "Shape" and _is_reorder(source, "Output"):
            (channels,) = (a.i for a in source.attribute if a.name == "channels")
            if channels % block == 0:  # The blocked tensor has the same shape.
                node.input[0] = source.input[0]
        elif op_of(node) == f"{BLOCKED}.MaxPool" and _changes_nothing(node):
            same_as[node.output[0]] = node.input[0]
    kept = {tuple(node.output) for node in post_order(graph.node, [v.name for v in graph.output])}
    replace_all(graph.node, (node for node in graph.node if tuple(node.output) in kept))
    drop_unused(graph)


def _is_reorder(node: onnx.NodeProto, direction: str) -> bool:
    is_channels_last = any(a.name == "channels_last" and a.i for a in node.attribute)
    return op_of(node) == f"{BLOCKED}.Reorder{direction}" and not is_channels_last


def _changes_nothing(pool: onnx.NodeProto) -> bool:
    neutral = {"kernel_shape": 1, "strides": 1, "pads": 0}
    return all(set(a.ints) <= {neutral[a.name]} for a in pool.attribute if a.name in neutral)
