"""Puts a model in the form that the rest of Collage assumes: inlined, folded and sorted."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from collage.graph.declared import open_negative_sizes
from collage.graph.graph import is_random, names_read, nested_nodes, op_of, subgraphs
from collage.graph.host import literal_session, replace_all
from collage.graph.weights import WeightFile

# The host needs to see these to run quantised ops as such.
_NEVER_FOLDED = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"})
_HOSTS_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")  # Users' own ops may have state.
_ELEMENTS = "bool string float16 float double int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_NUMPY_TYPES = frozenset(f"tensor({name})" for name in _ELEMENTS.split())


def simplify(
    model: onnx.ModelProto, folder: Path, weights: WeightFile
) -> tuple[onnx.ModelProto, frozenset[str]]:
    """The new model, and the names of the values whose nodes were folded."""
    for owner in (model.graph, *model.functions):
        inner = (g for node in owner.node for n in nested_nodes(node) for g in subgraphs(n))
        for graph in inner:
            _make_dense(graph, numpy_helper.from_array)
    _make_dense(model.graph, lambda array, name: weights.add(name, array))
    inputs = model.graph.input
    ir_model = onnx_ir.from_proto(model)
    if model.functions:
        InlinePass()(ir_model)
    TopologicalSortPass()(ir_model)
    model = onnx_ir.to_proto(ir_model)
    graph = model.graph
    replace_all(graph.input, inputs)  # onnx_ir gives an input that is an output the latter's type.
    if model.ir_version < 4:  # There every initializer is listed as an input, yet is constant.
        constants = {tensor.name for tensor in graph.initializer}
        replace_all(graph.input, (value for value in graph.input if value.name not in constants))
        model.ir_version = 4
    _import_domains(model)
    open_negative_sizes(graph)
    folded = fold_constants(model, folder, weights)
    _unshare_dequantizers(graph)
    replace_all(graph.node, post_order(graph.node, [output.name for output in graph.output]))
    drop_unused(graph)
    return model, folded


def _import_domains(model: onnx.ModelProto) -> None:
    """The host takes a domain that is not imported at its latest version. ONNX's tools fail."""
    used = {inner.domain for node in model.graph.node for inner in nested_nodes(node)}
    for domain in sorted(used - {"", "ai.onnx"} - {opset.domain for opset in model.opset_import}):
        version = onnx.defs.onnx_ml_opset_version() if domain == "ai.onnx.ml" else 1
        model.opset_import.add(domain=domain, version=version)


def _make_dense(
    graph: onnx.GraphProto, store: Callable[[NDArray[Any], str], onnx.TensorProto]
) -> None:
    """The host does the same with sparse initializers, and onnx_ir would drop them."""
    for sparse in graph.sparse_initializer:
        values, places = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        (dense if places.ndim > 1 else dense.reshape(-1))[tuple(np.atleast_2d(places.T))] = values
        graph.initializer.append(store(dense, sparse.values.name))
    del graph.sparse_initializer[:]


def _unshare_dequantizers(graph: onnx.GraphProto) -> None:
    """Give each reader its own DequantizeLinear, so that a backend can take a QDQ group whole."""
    dequantizers = {
        node.output[0]: node for node in graph.node if op_of(node) == "DequantizeLinear"
    }
    readers: Counter[str] = Counter()
    nodes = []
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers[name] += 1
            if name in dequantizers and readers[name] > 1:
                copy = onnx.NodeProto()
                copy.CopyFrom(dequantizers[name])
                copy.name = copy.output[0] = node.input[position] = f"{name}#{readers[name]}"
                nodes.append(copy)
        nodes.append(node)
    replace_all(graph.node, nodes)


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the initializers and declared types that nothing refers to."""
    used = {name for node in graph.node for name in names_read(node)}
    used.update(value.name for value in (*graph.input, *graph.output))
    made = {name for node in graph.node for name in node.output}
    replace_all(graph.initializer, (tensor for tensor in graph.initializer if tensor.name in used))
    replace_all(graph.value_info, (info for info in graph.value_info if info.name in made))


def post_order(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Of sorted nodes, those that the outputs need, each right after its inputs.

    Visiting the deepest input first keeps short side branches beside their readers, which keeps
    the search's states few.
    """
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    inputs = [[producers[n] for n in names_read(node) if n in producers] for node in nodes]
    depths: list[int] = []
    for indices in inputs:
        depths.append(1 + max((depths[index] for index in indices), default=0))

    def deepest_last(indices: list[int]) -> list[tuple[int, bool]]:
        return [(index, False) for index in sorted(indices, key=lambda i: (depths[i], -i))]

    order: list[int] = []
    entered: set[int] = set()
    stack = deepest_last([producers[name] for name in outputs if name in producers])
    while stack:
        index, inputs_done = stack.pop()
        if inputs_done:
            order.append(index)
        elif index not in entered:
            entered.add(index)
            stack += [(index, True), *deepest_last(inputs[index])]
    places, read = {index: i for i, index in enumerate(order)}, set(chain(*inputs))
    for index in order:  # The cast of an early output, such as a cache, would come last.
        if op_of(nodes[index]) == "Cast" and index not in read and inputs[index]:
            places[index] = places[inputs[index][0]]
    return [nodes[index] for index in sorted(order, key=places.__getitem__)]


def fold_constants(model: onnx.ModelProto, folder: Path, weights: WeightFile) -> frozenset[str]:
    """A node whose result cannot be had stays for the host, and its own inputs are folded."""
    graph = model.graph
    constant = {tensor.name for tensor in graph.initializer} - {v.name for v in graph.input}
    foldable, needed = [], {output.name for output in graph.output}
    for node in graph.node:
        if _is_foldable(node) and all(name in constant for name in node.input if name):
            constant.update(node.output)
            foldable.append(node)
        else:
            needed.update(names_read(node))
    results: dict[str, NDArray[Any]] = {}
    folded = list(foldable)
    while names := [n for node in folded for n in node.output if n in needed and n not in results]:
        results |= _evaluated(model, foldable, names, folder)
        failed = set(names) - results.keys()
        needed.update(n for node in folded if failed & {*node.output} for n in names_read(node))
        folded = [node for node in folded if failed.isdisjoint(node.output)]
    gone = frozenset(name for node in folded for name in node.output if name)
    graph.initializer.extend(weights.add(n, results[n]) for n in results if n in gone)
    replace_all(graph.node, (node for node in graph.node if gone.isdisjoint(node.output)))
    return gone


def _evaluated(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], names: Sequence[str], folder: Path
) -> dict[str, NDArray[Any]]:
    """Those of these values that the host can compute, and NumPy can hold."""
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    graph = onnx.helper.make_graph(
        post_order(nodes, names), "fold", [], outputs, model.graph.initializer
    )
    drop_unused(graph)
    versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    try:
        session = literal_session(onnx.helper.make_model(graph, **versions), folder)
        held = [output.name for output in session.get_outputs() if output.type in _NUMPY_TYPES]
        return dict(zip(held, session.run(held, {}), strict=True)) if held else {}
    except OSError:
        raise
    except Exception:
        if len(names) == 1:
            return {}
    first, second = names[: len(names) // 2], names[len(names) // 2 :]
    return _evaluated(model, nodes, first, folder) | _evaluated(model, nodes, second, folder)


def _is_foldable(node: onnx.NodeProto) -> bool:
    makes_no_tensor = "Sequence" in node.op_type or "Optional" in node.op_type
    return node.domain in _HOSTS_DOMAINS and not (
        op_of(node) in _NEVER_FOLDED or makes_no_tensor or is_random(node) or any(subgraphs(node))
    )
