"""Works out the arithmetic on sizes that the inputs' shapes prove, so that no call repeats it.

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

from collage.graph.graph import Value, branch_for, op_of, subgraphs
from collage.graph.host import replace_all
from collage.graph.rewrites.draft import Draft, Nodes, rename_reads
from collage.graph.rewrites.open_sizes import Dims, OpenSizes

Sizes = NDArray[np.object_]  # a scalar or a list, of numbers and names

_MOST_SIZES = 16
_NORMALIZING = ("Cast", "LayerNormalization", "Mul", "RMSNormalization")


def _slice(sizes: Sizes, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = (1,)) -> Any:
    return sizes[starts.item() : ends.item() : steps[0]] if steps[0] > 0 else None


def _on_numbers(function: Callable[[Any, Any], Any]) -> Callable[[Sizes, Sizes], Any]:
    def apply(left: Sizes, right: Sizes) -> Any:
        are_sizes = _are_numbers(left) and _are_numbers(right) and np.all((left >= 0) & (right > 0))
        return function(left.astype(np.int64), right.astype(np.int64)) if are_sizes else None

    return apply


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
    "Mul": _on_numbers(np.multiply),
    "Div": _on_numbers(np.floor_divide),
}


def _are_numbers(sizes: Sizes) -> bool:
    return not any(isinstance(size, str) for size in sizes.flat)


def fold_sizes(draft: Draft, nodes: Nodes) -> Nodes:
    if all(op_of(node) not in ("Resize", "Shape") for node in nodes):
        return nodes
    folding = _Folding(draft)
    return [own for node in nodes for own in folding.unflattened(node) if not folding.folds(own)]


class _Folding:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._open_sizes = draft, OpenSizes()
        self._first_with: dict[object, str] = {}  # by a list's shape and its sizes
        self._makers = {name: node for node in draft.model.graph.node for name in node.output}
        self._multiplied = {n.input[0] for n in self._makers.values() if op_of(n) == "MatMul"}
        self._values = {name: _with_own_names(value) for name, value in draft.values.items()}
        small = (
            v for v in draft.values.values() if v.tensor and np.prod(v.tensor.dims) <= _MOST_SIZES
        )
        self._constants = {value.name: value.tensor for value in small if value.tensor}
        self._sizes: dict[str, Sizes] = {
            name: draft.values[name].array().astype(object)
            for name, tensor in self._constants.items()
            if tensor.data_type == TensorProto.INT64 and len(tensor.dims) <= 1
        }

    def unflattened(self, node: onnx.NodeProto) -> Nodes:
        """A Gemm takes only matrices, so exporters flatten its rows, and restore them behind it."""
        gemm = self._makers.get(node.input[0]) if op_of(node) == "Reshape" else None
        flat = self._makers.get(gemm.input[0]) if gemm and op_of(gemm) == "Gemm" else None
        if not (gemm and flat and op_of(flat) == "Reshape" and node.input[1:]):
            return [node]
        usual = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        rows, weights, *bias = (self._values[n] for n in (flat.input[0], *gemm.input[1:]) if n)
        if not (
            all(helper.get_attribute_value(a) == usual.get(a.name) for a in gemm.attribute)
            and all(len(own.dims or ()) == 1 for own in bias)
            and rows.dims
            and weights.static_shape
            and rows.dims[-1] == weights.static_shape[0]
            and self._listed(node.input[1]) == [*rows.dims[:-1], weights.static_shape[1]]
        ):
            return [node]
        product = f"{node.output[0]}/product" if bias else node.output[0]
        self._values[product] = _with_own_names(Value(product, self._values[node.output[0]].type))
        return [
            helper.make_node("MatMul", [rows.name, weights.name], [product]),
            *(helper.make_node("Add", [product, own.name], node.output) for own in bias),
        ]

    def folds(self, node: onnx.NodeProto) -> bool:
        """Whether a constant has taken its place. It must see the nodes in their order."""
        if op_of(node) == "Reshape" and len(node.input) == 2 and not self._repeats_heads(node):
            self._state_shape(node)
        if op_of(node) == "Where":
            self._drop_guard(node)
        if op_of(node) == "Shape" and node.input[0] in self._multiplied:
            node.input[0] = self._before_normalization(node.input[0])
        self._infer(node)
        self._follow_open_sizes(node)
        if op_of(node) in ("Expand", "Reshape", "Resize", "Shape"):
            self._draft.assumed[node.input[0]] = self._values[node.input[0]].dims or ()
        for name in self._kept_inputs(node):
            before, after = (self._values[own].dims for own in (name, node.output[0]))
            if before is not None and before == after:
                node.CopyFrom(helper.make_node("Identity", [name], node.output))
        if (sizes := self._evaluate(node)) is None:
            return False
        self._sizes[name := node.output[0]] = sizes
        if is_constant := _are_numbers(sizes) and name not in self._draft.returned:
            self._add_constant(name, sizes)
        elif (first := self._first_with.setdefault((sizes.shape, *sizes.flat), name)) != name:
            node.CopyFrom(helper.make_node("Identity", [first], node.output))
        return is_constant

    def _kept_inputs(self, node: onnx.NodeProto) -> list[str]:
        """Those that are its result, if that has their shape."""
        if op_of(node) == "Add":
            left, right = node.input
            return [own for own, other in [(left, right), (right, left)] if self._is_zeros(other)]
        if op_of(node) == "Resize":
            shifts = any(attribute.s.startswith(b"tf_") for attribute in node.attribute)
            return node.input[:1] if any(node.input[3:]) and not shifts else []
        return node.input[:1] if op_of(node) in ("Expand", "Reshape") else []

    def _is_zeros(self, name: str) -> bool:
        node = self._makers.get(name)
        if not (node and op_of(node) == "ConstantOfShape"):
            return False
        return not any(numpy_helper.to_array(fill.t).any() for fill in node.attribute)

    def _add_constant(self, name: str, sizes: NDArray[Any]) -> None:
        array = sizes.astype(np.int64)
        self._constants[name] = numpy_helper.from_array(array, self._draft.constant(name, array))
        self._values[name] = Value(
            name, helper.make_tensor_type_proto(TensorProto.INT64, array.shape)
        )

    def _made_by(self, name: str, op: str) -> onnx.NodeProto | None:
        node = self._makers.get(name)
        return node if node and op_of(node) == op and len(node.input) == 2 else None

    def _listed(self, name: str) -> list[Any]:
        sizes = self._sizes.get(name, np.array([]))
        return [size if isinstance(size, str) else int(size) for size in sizes.flat]

    def _before_normalization(self, name: str) -> str:
        """A product can take in a normalisation only if no Shape asks for its result."""
        node, dims = self._makers.get(name), self._values[name].dims
        inputs = node.input if node and op_of(node) in _NORMALIZING and dims else ()
        alike = (own for own in inputs if own and self._values[own].dims == dims)
        return next(map(self._before_normalization, alike), name)

    def _drop_guard(self, node: onnx.NodeProto) -> None:
        """Exporters replace each -1 in an Expand's shape, even where there is none."""
        test, sizes = self._made_by(node.input[0], "Equal"), self._listed(node.input[2])
        is_guard = (
            test and test.input[0] == node.input[2] and {*self._listed(test.input[1])} == {-1}
        )
        is_alike = self._values[node.input[2]].dims == self._values[node.output[0]].dims
        if is_guard and is_alike and sizes and -1 not in sizes:
            node.CopyFrom(helper.make_node("Identity", node.input[2:], node.output))

    def _repeats_heads(self, node: onnx.NodeProto) -> bool:
        """Where queries share keys, each head is unsqueezed, expanded and reshaped: a Gather."""
        expand = self._made_by(node.input[0], "Expand")
        unsqueeze = expand and self._made_by(expand.input[0], "Unsqueeze")
        if not (expand and unsqueeze and self._listed(unsqueeze.input[1]) == [2]):
            return False
        dims, expanded = self._values[unsqueeze.input[0]].dims or (), self._listed(expand.input[1])
        if len(dims) != 4 or [*expanded[:2], *expanded[3:]] != list(dims):
            return False
        (batch, heads, *rest), copies = dims, expanded[2]
        if isinstance(heads, str | None) or isinstance(copies, str) or copies < 1:
            return False
        if self._listed(node.input[1]) != [batch, heads * copies, *rest]:
            return False
        self._add_constant(picks := f"{node.output[0]}/heads", np.arange(heads).repeat(copies))
        node.CopyFrom(helper.make_node("Gather", [unsqueeze.input[0], picks], node.output, axis=1))
        return True

    def _state_shape(self, node: onnx.NodeProto) -> None:
        """In a Reshape's shape, 0 stands for the size that the axis has."""
        wanted, dims = self._sizes.get(node.input[1]), self._values[node.input[0]].dims or ()
        if wanted is None or wanted.ndim != 1 or _are_numbers(wanted) or 0 in wanted:
            return
        is_kept = [isinstance(s, str) and dims[i : i + 1] == (s,) for i, s in enumerate(wanted)]
        if _are_numbers(stated := np.where(is_kept, 0, wanted)):
            node.input[1] = f"{node.output[0]}/shape"
            node.ClearField("attribute")  # `allowzero`
            self._add_constant(node.input[1], stated)

    def _infer(self, node: onnx.NodeProto) -> None:
        if node.domain or any(subgraphs(node)):
            return
        names = [name for name in node.input if name]
        types = {name: self._values[name].type for name in names}
        constants = {name: self._constants[name] for name in names if name in self._constants}
        with suppress(
            onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError
        ):
            schema = onnx.defs.get_schema(node.op_type, self._draft.opsets[""])
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants)
            for name in filter(None, found):
                self._values[name] = _with_names(self._values[name], Value(name, found[name]).dims)

    def _follow_open_sizes(self, node: onnx.NodeProto) -> None:
        shapes = [self._values[name].dims if name else None for name in node.input]
        lists = [self._listed(name) if name in self._sizes else None for name in node.input]
        if (dims := self._open_sizes.dims(node, shapes, lists)) is not None:
            self._values[node.output[0]] = _with_names(self._values[node.output[0]], dims)

    def _evaluate(self, node: onnx.NodeProto) -> Sizes | None:
        op, result = op_of(node), self._values.get(node.output[0])
        if result is None or result.dtype != np.int64 or len(result.dims or ()) > 1:
            return None
        if op == "Shape" and (dims := self._values[node.input[0]].dims) is not None:
            bounds = {attribute.name: attribute.i for attribute in node.attribute}
            return np.array(dims[bounds.get("start") : bounds.get("end")], object)
        if op not in _ON_SIZES or not all(name in self._sizes for name in node.input):
            return None
        try:
            found = _ON_SIZES[op](*(self._sizes[name] for name in node.input))
        except (IndexError, TypeError, ValueError):  # A name is where a number must be.
            return None
        sizes = np.array(found, object)
        return sizes if found is not None and sizes.shape == result.static_shape else None


def _with_own_names(value: Value) -> Value:
    own = [f"{value.name}#{axis}" for axis in range(len(value.dims or ()))]
    return _with_names(value, own) if own else value


def _with_names(value: Value, found: Dims | None = None) -> Value:
    """Its proven sizes, and for the others what inference has found, or else a name."""
    dims = value.dims if value.dims is not None or found is None else (None,) * len(found)
    if dims is None:
        return value
    found = found if found is not None and len(found) == len(dims) else (None,) * len(dims)
    named = [
        size
        if isinstance(size, int)
        else other
        if other is not None
        else size or f"{value.name}#{axis}"
        for axis, (size, other) in enumerate(zip(dims, found, strict=True))
    ]
    return Value(value.name, helper.make_tensor_type_proto(value.type.tensor_type.elem_type, named))


def inline_decided_branches(draft: Draft, nodes: Nodes) -> Nodes:
    """Of each If whose condition is constant, as where an exporter tests a size."""
    result: Nodes = []
    for node in nodes:
        is_plain = op_of(node) == "If" and all(
            draft.values[n].dtype is not None for n in node.output if n
        )
        if not (
            is_plain and all(node.output) and (condition := draft.values[node.input[0]]).is_constant
        ):
            result.append(node)
            continue
        body = helper.get_node_attr_value(node, branch_for(condition.array()))
        made = [*(t.name for t in body.initializer), *(n for x in body.node for n in x.output if n)]
        names = {name: f"{node.output[0]}/{name}" for name in made}
        for tensor in body.initializer:
            tensor.name = names[tensor.name]
        draft.model.graph.initializer.extend(body.initializer)
        for inner in body.node:
            rename_reads(inner, names)
            replace_all(inner.output, (names.get(name, name) for name in inner.output))
            inner.ClearField("name")
        result += body.node
        for own, outer in zip(body.output, node.output, strict=True):
            result.append(helper.make_node("Identity", [names.get(own.name, own.name)], [outer]))
    return result
