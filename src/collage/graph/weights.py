"""Large tensors live in a side file: models stay small, and processes share the pages."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

# Smaller tensors stay in the model, since shape inference cannot read a side file.
INLINE_BYTES = 1024
WEIGHTS = "weights"  # the side file of a graph's folder
_ALIGNMENT = 64

Bytes = bytes | NDArray[np.uint8]


class WeightFile:
    """A side file that tensors are appended to, each on a cache line of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def store(self, tensor: TensorProto, data: Bytes) -> None:
        """Make `data` the contents of `tensor`."""
        if len(data) < INLINE_BYTES:
            embed(tensor, data)
            return
        tensor.ClearField("raw_data")
        del tensor.external_data[:]
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._path.name, "offset": file.tell(), "length": len(data)}
            file.write(data if isinstance(data, bytes) else data.data)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))

    def add(self, name: str, array: NDArray[Any]) -> TensorProto:
        if array.dtype.kind in "biuf":  # Straight to the file: it may be too large for protobuf.
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = TensorProto(name=name, data_type=element, dims=array.shape)
            self.store(tensor, np.ravel(array).view(np.uint8))
            return tensor
        tensor = numpy_helper.from_array(array, name)
        if tensor.HasField("raw_data"):
            self.store(tensor, tensor.raw_data)
        return detached(tensor)


def detached(tensor: TensorProto) -> TensorProto:
    """A copy that lets go of memory: protobuf frees cleared fields only with their message."""
    copy = TensorProto()
    copy.ParseFromString(tensor.SerializeToString())
    return copy


def external_bytes(tensor: TensorProto, folder: Path) -> Bytes:
    place = ExternalDataInfo(tensor)
    if 0 in tensor.dims:
        return b""
    return np.memmap(folder / place.location, np.uint8, "r", place.offset or 0, place.length)


def read_tensor(tensor: TensorProto, folder: Path) -> NDArray[Any]:
    if not uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    data = external_bytes(tensor, folder)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if len(data) == dtype.itemsize * np.prod(tensor.dims):
        return np.frombuffer(data, dtype).reshape(tensor.dims)
    packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
    return numpy_helper.to_array(packed)


def inline_weights(model: onnx.ModelProto) -> list[TensorProto]:
    """The initializers that the model itself holds, and the weights of its bodies."""
    owners = (node for node in model.graph.node if node.op_type != "Constant")
    inner = (tensor for tensor, is_weight in _inner_tensors(owners) if is_weight)
    return [own for own in (*model.graph.initializer, *inner) if not uses_external_data(own)]


def external_tensors(model: onnx.ModelProto) -> list[tuple[TensorProto, bool]]:
    """All tensors in side files, each with whether it is a weight or an op's setting."""
    found = [(tensor, True) for tensor in model.graph.initializer]
    for owner in (model.graph, *model.functions):
        found += _inner_tensors(owner.node)
    return [(tensor, is_weight) for tensor, is_weight in found if uses_external_data(tensor)]


def _inner_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[TensorProto, bool]]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t, node.op_type == "Constant"
            yield from ((tensor, False) for tensor in attribute.tensors)
            for graph in (attribute.g, *attribute.graphs):
                yield from ((tensor, True) for tensor in graph.initializer)
                yield from _inner_tensors(graph.node)


def embed(tensor: TensorProto, data: Bytes) -> None:
    """Make `data` the contents of `tensor`, inside the model."""
    tensor.ClearField("data_location")
    del tensor.external_data[:]
    tensor.raw_data = bytes(data)


def save_with_weights(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Write a model whose weights lie in `folder` to `path`, with its own side file."""
    weights = WeightFile(path.with_name(f"{path.name}.data"))
    for tensor, _ in external_tensors(model):
        weights.store(tensor, external_bytes(tensor, folder))
    path.write_bytes(model.SerializeToString())
