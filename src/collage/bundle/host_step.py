"""Puts kernels into a model for the host, and lets the host optimise around them.

The host keeps 2-D convolutions in a channel-blocked layout. A kernel that works in it goes in
between explicit reorders, and is followed by a marker: a 1x1 MaxPool, which changes nothing but
which the host blocks. So the host sees a blocked tensor, and goes on fusing. Afterwards the
markers and the reorders that undo each other are taken out.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from collage.graph.extract import described
from collage.graph.graph import Value, names_read, op_of
from collage.graph.host import host_session, replace_all
from collage.graph.region import Region
from collage.graph.simplify import drop_unused, post_order
from collage.graph.weights import WeightFile, save_with_weights
from collage.runtime import ort

if TYPE_CHECKING:
    from collage.kernels.family import Call
    from collage.kernels.library import Library

NAME_END = "@collage"
_BLOCKED = "com.microsoft.nchwc"


class _PackedWeights:
    """Layers that share their weights go on sharing them."""

    def __init__(self, path: Path) -> None:
        self._file = WeightFile(path)
        self.tensors: dict[object, onnx.TensorProto] = {}

    def add(self, name: str, array: NDArray[Any]) -> str:
        key = array.dtype, array.shape, hashlib.sha256(array.ravel().data).digest()
        if key not in self.tensors:
            self.tensors[key] = self._file.add(name, array)
        return self.tensors[key].name


def kernel_name(region: Region) -> str:
    return f"collage/{region.first}"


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
    kernels: Sequence[tuple[Region, Call, str]],
    library: Library,
    path: Path,
    *,
    optimize: bool,
) -> None:
    """Write `model` with each region replaced by its call of the kernel with that symbol.

    The host optimises only for this CPU. Without `optimize`, that is left to whoever loads it.
    """
    graph = model.graph
    replaced = {node.name for region, _, _ in kernels for node in region.nodes}
    replace_all(graph.node, (node for node in graph.node if replaced.isdisjoint(node.output)))
    replace_all(graph.value_info, (info for info in graph.value_info if info.name not in replaced))
    weights = _PackedWeights(path.with_name(f"{path.name}.kernels"))
    for region, call, symbol in kernels:
        _add_kernel(graph, region, call, library, library.positions[symbol], weights)
    packed = list(weights.tensors.values())
    # Packed weights pass the optimiser as inputs, so that it neither copies nor misaligns them.
    graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in packed)
    drop_unused(graph)
    domains = {library.domain, _BLOCKED} - {opset.domain for opset in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))

    folder = kernels[0][0].graph.folder
    if optimize:
        model = write_optimized(model, folder, path, library)
    else:
        replace_all(graph.node, _sorted(graph.node))
        save_with_weights(model, folder, path)
    graph, names = model.graph, {tensor.name for tensor in packed}
    replace_all(graph.input, (value for value in graph.input if value.name not in names))
    graph.initializer.extend(packed)
    _remove_reorders(graph)
    path.write_bytes(model.SerializeToString())


def _sorted(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = ([producers[name] for name in names_read(n) if name in producers] for n in nodes)
    return [nodes[index] for index in TopologicalSorter(dict(enumerate(sources))).static_order()]


def _add_kernel(
    graph: onnx.GraphProto,
    region: Region,
    call: Call,
    library: Library,
    position: int,
    weights: _PackedWeights,
) -> None:
    name, output = kernel_name(region), region.outputs[0]
    inputs = []
    for number, operand in enumerate(call.operands):
        own_name = f"{name}/operand{number}"
        if not isinstance(operand, Value):
            own_name = weights.add(own_name, np.asarray(operand(), order="C"))
        elif number in call.blocked_operands:
            reorder = helper.make_node("ReorderInput", [operand.name], [own_name], domain=_BLOCKED)
            graph.node.append(reorder)
        elif call.channels_last:
            graph.node.append(
                helper.make_node("Transpose", [operand.name], [own_name], perm=[0, 2, 3, 1])
            )
        else:
            own_name = operand.name
        inputs.append(own_name)
    result = f"{name}/result" if call.blocked_output or call.channels_last else output.name
    graph.node.append(
        helper.make_node("Kernel", inputs, [result], name, domain=library.domain, kernel=position)
    )
    # Without the type of a custom op's output, the host loses the fusions behind it.
    if all(value.name != output.name for value in graph.output):
        graph.value_info.append(described(output))
    if result != output.name:
        _restore_layout(graph, result, output, library.block if call.blocked_output else 0)


def _restore_layout(graph: onnx.GraphProto, result: str, output: Value, block: int) -> None:
    """From blocks of channels, or without a `block` from channels last."""
    batch, _, height, width = output.dims or [None] * 4
    channels = output.observed[0][1]

    def declare(name: str, *shape: int | str | None) -> None:
        element = output.type.tensor_type.elem_type
        graph.value_info.append(helper.make_tensor_value_info(name, element, shape))

    if not block:  # The host itself cancels transposes between quantised ops.
        declare(result, batch, height, width, channels)
        graph.node.append(helper.make_node("Transpose", [result], [output.name], perm=[0, 3, 1, 2]))
        return
    spare = -channels % block
    plain = output.name if spare else f"{result}/plain"
    declare(result, batch, channels + spare, height, width)
    graph.node.append(
        helper.make_node("ReorderOutput", [result], [plain], domain=_BLOCKED, channels=channels)
    )
    if not spare:  # The host blocks a pool only if its channels fill the blocks.
        declare(plain, batch, channels, height, width)
        graph.node.append(helper.make_node("MaxPool", [plain], [output.name], kernel_shape=[1, 1]))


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
        elif op_of(node) == f"{_BLOCKED}.MaxPool" and _changes_nothing(node):
            same_as[node.output[0]] = node.input[0]
    kept = {node.output[0] for node in post_order(graph.node, [v.name for v in graph.output])}
    replace_all(graph.node, (node for node in graph.node if node.output[0] in kept))
    drop_unused(graph)


def _is_reorder(node: onnx.NodeProto, direction: str) -> bool:
    is_channels_last = any(a.name == "channels_last" and a.i for a in node.attribute)
    return op_of(node) == f"{_BLOCKED}.Reorder{direction}" and not is_channels_last


def _changes_nothing(pool: onnx.NodeProto) -> bool:
    neutral = {"kernel_shape": 1, "strides": 1, "pads": 0}
    return all(set(a.ints) <= {neutral[a.name]} for a in pool.attribute if a.name in neutral)
