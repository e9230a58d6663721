"""Puts kernels into a model for the host, and lets the host optimise around them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import helper

from collage.bundle.kernel_node import Constants, Linked, add_kernel
from collage.bundle.layouts import (
    BLOCKED,
    CONTRIB,
    drop_idle_reorders,
    pool_channels_last,
    without_repeated_reorders,
)
from collage.bundle.sharing import share_weights
from collage.graph.extract import whole_model
from collage.graph.fused import fused_again
from collage.graph.graph import in_order, nested_nodes, subgraphs
from collage.graph.host import host_session, replace_all
from collage.graph.simplify import drop_unused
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
    optimized = onnx.load(path, load_external_data=False)
    nodes = (inner for node in optimized.graph.node for inner in nested_nodes(node))
    for body in (body for node in list(nodes) for body in subgraphs(node)):
        # Up to version 1.30, the host leaves a stale twin in front of each weight of a body.
        replace_all(body.initializer, {own.name: own for own in body.initializer}.values())
    path.write_bytes(optimized.SerializeToString())
    return optimized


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
    share_weights(model.graph, constants, folder)
    # They pass the optimiser as inputs, so that it neither copies them nor has them packed.
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors.values()
    )
    domains = {library.domain, BLOCKED, CONTRIB} - {opset.domain for opset in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
    if optimize:
        model = write_optimized(model, folder, path, library)
    else:
        save_with_weights(model, folder, path)
    top = model.graph
    replace_all(top.input, (value for value in top.input if value.name not in tensors))
    isa = linked.backends[kernels[0].backend].target.instructions
    _finish(top, tensors, max(isa.block, isa.lanes))
    _drop_unused_opsets(model)
    path.write_bytes(model.SerializeToString())


def _drop_unused_opsets(model: onnx.ModelProto) -> None:
    """The host lists the latest of every domain, which an older host would refuse."""
    nodes = (node for owner in (model.graph, *model.functions) for node in owner.node)
    used = {"", "ai.onnx", *(inner.domain for node in nodes for inner in nested_nodes(node))}
    replace_all(model.opset_import, (own for own in model.opset_import if own.domain in used))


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
    replace_all(graph.node, in_order(without_repeated_reorders(graph.node)))
    drop_unused(graph)
    return fused_again(model)


def _finish(graph: onnx.GraphProto, tensors: Mapping[str, onnx.TensorProto], block: int) -> None:
    """A kernel can pack only the initializers of its own graph."""
    for body in (body for node in graph.node for body in subgraphs(node)):
        if any(inner.op_type == "Kernel" for node in body.node for inner in nested_nodes(node)):
            _finish(body, tensors, block)
    read = {name for node in graph.node for name in node.input}
    graph.initializer.extend(tensor for name, tensor in tensors.items() if name in read)
    pool_channels_last(graph)
    drop_idle_reorders(graph, block)
