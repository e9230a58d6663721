"""What the inputs' shapes prove of each value's sizes, and of the lists of sizes in a model.

Each open size gets a name of its own, as the host does not enforce that two of one name are equal.
Inference then shows which sizes stay the same, and lists of sizes may hold such names.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from collage.graph.graph import Value, op_of, subgraphs
from collage.graph.rewrites.open_sizes import Dims, OpenSizes, are_numbers

Sizes = NDArray[np.object_]  # a scalar or a list, of numbers and names

MOST_SIZES = 16


def _slice(sizes: Sizes, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = (1,)) -> Any:
    return sizes[starts.item() : ends.item() : steps[0]] if steps[0] > 0 else None


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Sizes, Sizes], Any]:
    def apply(left: Sizes, right: Sizes) -> Any:
        are_sizes = are_numbers(left) and are_numbers(right) and np.all((left >= 0) & (right > 0))
        return function(left.astype(np.int64), right.astype(np.int64)) if are_sizes else None

    return apply


def _multiplied(left: Sizes, right: Sizes) -> Any:
    """A multiple of an open size gets a name too, so that a list of it can be followed."""
    match sorted([*left.flat, *right.flat], key=lambda size: isinstance(size, str)):
        case [int(factor), str(name)] if factor > 0 and left.size == 1:
            return np.full_like(left if left.ndim else right, f"{name}*{factor}")
    return _on_numbers(np.multiply)(left, right)


_ON_SIZES: Mapping[str, Callable[..., Any]] = {
    "Gather": lambda sizes, picks: sizes[picks.astype(np.int64)],
    "Slice": _slice,
    "Concat": lambda *lists: np.concatenate(lists),
    "Unsqueeze": lambda size, *axes: size.reshape(1),
    "Squeeze": lambda size, *axes: size.reshape(()),
    "Reshape": lambda sizes, shape: sizes.reshape(shape.tolist()),
    "Cast": lambda sizes: sizes,
    "Identity": lambda sizes: sizes,
    "Add": _on_numbers(np.add),
    "Sub": _on_numbers(np.subtract),
    "Mul": _multiplied,
    "Div": _on_numbers(np.floor_divide),
}


class Inference:
    def __init__(self, values: Mapping[str, Value], opsets: Mapping[str, int]) -> None:
        self._opsets, self._open_sizes = opsets, OpenSizes()
        self.values = {name: with_own_names(value) for name, value in values.items()}
        small = (v for v in values.values() if v.tensor and np.prod(v.tensor.dims) <= MOST_SIZES)
        self._constants = {value.name: value.tensor for value in small if value.tensor}
        self.sizes: dict[str, Sizes] = {
            name: values[name].array().astype(object)
            for name, tensor in self._constants.items()
            if tensor.data_type == TensorProto.INT64 and len(tensor.dims) <= 1
        }

    def add(self, node: onnx.NodeProto) -> Sizes | None:
        """It must see the nodes in their order. Gives the node's result, if that is known sizes."""
        self._infer(node)
        self._follow_open_sizes(node)
        if (sizes := self._evaluate(node)) is not None:
            self.sizes[node.output[0]] = sizes
        return sizes

    def add_constant(self, name: str, array: NDArray[np.int64]) -> None:
        self._constants[name] = numpy_helper.from_array(array, name)
        self.sizes[name] = array.astype(object)
        own = helper.make_tensor_type_proto(TensorProto.INT64, array.shape)
        self.values[name] = Value(name, own)

    def listed(self, name: str) -> list[Any]:
        sizes = self.sizes.get(name, np.array([]))
        return [size if isinstance(size, str) else int(size) for size in sizes.flat]

    def _infer(self, node: onnx.NodeProto) -> None:
        if node.domain or any(subgraphs(node)):
            return
        names = [name for name in node.input if name]
        types = {name: self.values[name].type for name in names}
        constants = {name: self._constants[name] for name in names if name in self._constants}
        with suppress(
            onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError
        ):
            schema = onnx.defs.get_schema(node.op_type, self._opsets[""])
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants)
            for name in filter(None, found):
                self.values[name] = _with_names(self.values[name], Value(name, found[name]).dims)

    def _follow_open_sizes(self, node: onnx.NodeProto) -> None:
        shapes = [self.values[name].dims if name else None for name in node.input]
        lists = [self.listed(name) if name in self.sizes else None for name in node.input]
        if (dims := self._open_sizes.dims(node, shapes, lists)) is not None:
            self.values[node.output[0]] = _with_names(self.values[node.output[0]], dims)

    def _evaluate(self, node: onnx.NodeProto) -> Sizes | None:
        op, result = op_of(node), self.values.get(node.output[0])
        if result is None or result.dtype != np.int64 or len(result.dims or ()) > 1:
            return None
        if op == "Shape" and (dims := self.values[node.input[0]].dims) is not None:
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            return np.array(dims[bounds.get("start") : bounds.get("end")], object)
        if op not in _ON_SIZES or not all(name in self.sizes for name in node.input):
            return None
        try:
            found = _ON_SIZES[op](*(self.sizes[name] for name in node.input))
        except (IndexError, TypeError, ValueError):  # A name is where a number must be.
            return None
        sizes = np.array(found, object)
        return sizes if found is not None and sizes.shape == result.static_shape else None


def with_own_names(value: Value) -> Value:
    own = [f"{value.name}#{axis}" for axis in range(len(value.dims or ()))]
    return _with_names(value, own) if own else value


def _with_names(value: Value, found: Dims | None) -> Value:
    """Its proven sizes, and for the others what inference has found, or else a name."""
    dims = value.dims if value.dims is not None or found is None else (None,) * len(found)
    if dims is None:
        return value
    found = found if found is not None and len(found) == len(dims) else (None,) * len(dims)
    pairs = zip(dims, found, strict=True)
    sizes = (size if isinstance(size, int) or other is None else other for size, other in pairs)
    named = [f"{value.name}#{axis}" if size is None else size for axis, size in enumerate(sizes)]
    return Value(value.name, helper.make_tensor_type_proto(value.type.tensor_type.elem_type, named))


def sharpened(value: Value, inferred: Value) -> Value:
    """With the numbers that inference has found besides, and its own names."""
    numbers = [size if isinstance(size, int) else None for size in inferred.dims or ()]
    own = value.dims if value.dims is not None else [None] * len(numbers)
    dims = [size if number is None else number for size, number in zip(own, numbers, strict=True)]
    if dims == list(own):
        return value
    return Value(value.name, helper.make_tensor_type_proto(value.type.tensor_type.elem_type, dims))
