"""The model for plain ONNX Runtime. It reads the weights that the steps have stored already."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from collage.bundle.derivation import LEAST_OPSET, constant, derivation, nodes_of
from collage.graph.extract import source_model
from collage.graph.graph import Graph
from collage.graph.host import replace_all
from collage.graph.weights import Bytes, WeightFile, external_bytes, external_tensors, read_tensor
from collage.runtime.manifest import Step

SOURCE = "source.onnx"


def write_source(graph: Graph, steps: Sequence[Step], folder: Path) -> list[str]:
    """Returns the names of the steps' files that it reads."""
    stored, model = _Stored(steps, folder), source_model(graph)
    copies = {
        name: stored.copy_of(external_bytes(tensor, graph.folder))
        for name, tensor in _derivable(model).items()
    }
    lacking = {name: own for name, own in _derivable(model).items() if copies[name] is None}
    derived = stored.derived(lacking, graph.folder, [own for own in copies.values() if own])
    top = model.graph
    replace_all(top.initializer, (own for own in top.initializer if own.name not in derived))
    replace_all(top.node, (node for node in top.node if derived.keys().isdisjoint(node.output)))
    own = WeightFile(folder / f"{SOURCE}.data")
    for tensor, _ in external_tensors(model):
        if copy := stored.copy_of(data := external_bytes(tensor, graph.folder)):
            replace_all(tensor.external_data, copy.external_data)
        else:
            own.store(tensor, data)
    replace_all(top.node, [*(node for nodes in derived.values() for node in nodes), *top.node])
    (folder / SOURCE).write_bytes(model.SerializeToString())
    read = {ExternalDataInfo(tensor).location for tensor, _ in external_tensors(model)}
    return sorted(read - {f"{SOURCE}.data"})


def _derivable(model: onnx.ModelProto) -> dict[str, TensorProto]:
    """The large constants that nodes may stand for."""
    if any(
        own.domain in ("", "ai.onnx") and own.version < LEAST_OPSET for own in model.opset_import
    ):
        return {}
    top = model.graph
    found = {tensor.name: tensor for tensor in top.initializer}
    found |= {
        node.output[0]: node.attribute[0].t for node in top.node if node.op_type == "Constant"
    }
    fed = {value.name for value in top.input}
    return {
        n: t for n, t in found.items() if uses_external_data(t) and n not in fed and all(t.dims)
    }


class _Stored:
    """The large tensors of the host's steps."""

    def __init__(self, steps: Sequence[Step], folder: Path) -> None:
        self._folder = folder
        self._alike: dict[object, list[TensorProto]] = defaultdict(list)
        for step in (step for step in steps if step.loader is None):
            model = onnx.load(folder / step.file, load_external_data=False)
            for tensor, _ in external_tensors(model):
                self._alike[_glimpse(external_bytes(tensor, folder))].append(tensor)

    def copy_of(self, data: Bytes) -> TensorProto | None:
        alike = self._alike.get(_glimpse(data), ()) if len(data) else ()
        return next(
            (t for t in alike if np.array_equal(external_bytes(t, self._folder), data)), None
        )

    def derived(
        self, wanted: Mapping[str, TensorProto], folder: Path, copies: Sequence[TensorProto]
    ) -> dict[str, list[onnx.NodeProto]]:
        """The nodes that make each from a stored tensor. `copies` may serve again, transposed."""
        taken = set(map(id, copies))
        turned = {tuple(tensor.dims[::-1]) for tensor in wanted.values()}
        every = (tensor for alike in self._alike.values() for tensor in alike)
        free = [t for t in every if id(t) not in taken or tuple(t.dims) in turned]
        arrays = [read_tensor(tensor, self._folder) for tensor in free] if wanted else []
        found = {}
        for name, tensor in wanted.items():
            array = read_tensor(tensor, folder)
            for origin, stored in zip(free, arrays, strict=True):
                if moves := derivation(stored, array):
                    first = constant(origin, f"{name}/collage")
                    found[name] = [first, *nodes_of(moves, first.output[0], name)]
                    break
        return found


def _glimpse(data: Bytes) -> tuple[int, bytes]:
    return len(data), bytes(data[:256])
