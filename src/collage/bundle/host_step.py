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

from collage.bundle.kernel_node import BLOCKED, Constants, add_kernel
from collage.graph.fused import fused_again
from collage.graph.graph import in_order, op_of
from collage.graph.host import host_session, replace_all
from collage.graph.region import Region
from collage.graph.simplify import drop_unused, post_order
from collage.graph.weights import save_with_weights
from collage.kernels.abi import Code
from collage.kernels.family import Call
from collage.kernels.library import Library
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
    kernels: Sequence[tuple[Region, Call, Mapping[Code, int]]],
    library: Library,
    path: Path,
    *,
    optimize: bool,
) -> None:
    """Write `model` with each region replaced by its call, whose codes the library lists so.

    The host optimises only for this CPU. Without `optimize`, that is left to whoever loads it.
    """
    graph = model.graph
    replaced = {node.name for region, _, _ in kernels for node in region.nodes}
    replace_all(graph.node, (node for node in graph.node if replaced.isdisjoint(node.output)))
    replace_all(graph.value_info, (info for info in graph.value_info if info.name not in replaced))
    constants = Constants(path.with_name(f"{path.name}.kernels"))
    for region, call, positions in kernels:
        add_kernel(graph, region, call, positions, library, constants)
    tensors = list(constants.tensors.values())
    # They pass the optimiser as inputs, so that it neither copies them nor has them packed.
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors)
    drop_unused(graph)
    domains = {library.domain, BLOCKED} - {opset.domain for opset in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))

    folder = kernels[0][0].graph.folder
    if optimize:
        model = write_optimized(model, folder, path, library)
    else:
        replace_all(graph.node, in_order(graph.node))
        save_with_weights(model := fused_again(model), folder, path)
    graph = model.graph
    replace_all(
        graph.input, (value for value in graph.input if value.name not in constants.tensors)
    )
    graph.initializer.extend(tensors)
    _remove_reorders(graph)
    path.write_bytes(model.SerializeToString())


def _remove_reorders(graph: onnx.GraphProto) -> None:
    producers = {name: node for node in graph.node for name in node.output}
    same_as: dict[str, str] = {}
    for node in graph.node:  # The host saves them sorted.
        replace_all(node.input, (same_as.get(name, name) for name in node.input))
        source = producers.get(node.input[0]) if node.input else None
        if source is None:
            continue
        if _is_reorder(node, "Input") and _is_reorder(source, "Output"):
            same_as[node.output[0]] = source.input[0]
        elif op_of(node) == f"{BLOCKED}.MaxPool" and _changes_nothing(node):
            same_as[node.output[0]] = node.input[0]
    kept = {node.output[0] for node in post_order(graph.node, [v.name for v in graph.output])}
    replace_all(graph.node, (node for node in graph.node if node.output[0] in kept))
    drop_unused(graph)


def _is_reorder(node: onnx.NodeProto, direction: str) -> bool:
    is_channels_last = any(a.name == "channels_last" and a.i for a in node.attribute)
    return op_of(node) == f"{BLOCKED}.Reorder{direction}" and not is_channels_last


def _changes_nothing(pool: onnx.NodeProto) -> bool:
    neutral = {"kernel_shape": 1, "strides": 1, "pads": 0}
    return all(set(a.ints) <= {neutral[a.name]} for a in pool.attribute if a.name in neutral)
