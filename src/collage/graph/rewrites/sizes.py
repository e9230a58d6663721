"""Works out the arithmetic on sizes that the inputs' shapes prove, so that no call repeats it."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from collage.graph.graph import Value, branch_for, op_of
from collage.graph.host import replace_all
from collage.graph.rewrites.draft import Draft, Nodes, rename_reads
from collage.graph.rewrites.inference import Inference, with_own_names
from collage.graph.rewrites.open_sizes import are_numbers

_NORMALIZING = ("Cast", "LayerNormalization", "Mul", "RMSNormalization")


def fold_sizes(draft: Draft, nodes: Nodes) -> Nodes:
    if all(op_of(node) not in ("Resize", "Shape") for node in nodes):
        return nodes
    folding = _Folding(draft)
    return [own for node in nodes for own in folding.unflattened(node) if not folding.folds(own)]


class _Folding:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._known = draft, Inference(draft.values, draft.opsets)
        self._values, self._listed = self._known.values, self._known.listed
        self._first_with: dict[object, str] = {}  # by a list's shape and its sizes
        self._makers = {name: node for node in draft.model.graph.node for name in node.output}
        self._multiplied = {n.input[0] for n in self._makers.values() if op_of(n) == "MatMul"}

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
        self._values[product] = with_own_names(Value(product, self._values[node.output[0]].type))
        return [
            helper.make_node("MatMul", [rows.name, weights.name], [product]),
            *(helper.make_node("Add", [product, own.name], node.output) for own in bias),
        ]

    def folds(self, node: onnx.NodeProto) -> bool:
        """Whether a constant has taken its place. It must see the nodes in their order."""
        is_reshape = op_of(node) == "Reshape" and len(node.input) == 2
        if is_reshape and not (self._repeats_heads(node) or self._swaps_last_axes(node)):
            self._state_shape(node)
        if op_of(node) == "Where":
            self._drop_guard(node)
        if op_of(node) == "Shape" and node.input[0] in self._multiplied:
            node.input[0] = self._before_normalization(node.input[0])
        sizes = self._known.add(node)
        if op_of(node) in ("Expand", "Reshape", "Resize", "Shape"):
            self._draft.assumed[node.input[0]] = self._values[node.input[0]].dims or ()
        for name in self._kept_inputs(node):
            before, after = (self._values[own].dims for own in (name, node.output[0]))
            if before is not None and before == after:
                node.CopyFrom(helper.make_node("Identity", [name], node.output))
        if sizes is None:
            return False
        name = node.output[0]
        if is_constant := are_numbers(sizes) and name not in self._draft.returned:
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
        self._known.add_constant(self._draft.constant(name, array), array)

    def _made_by(self, name: str, op: str) -> onnx.NodeProto | None:
        node = self._makers.get(name)
        return node if node and op_of(node) == op and len(node.input) == 2 else None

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

    def _swaps_last_axes(self, node: onnx.NodeProto) -> bool:
        """PyTorch's exporter transposes attention's keys between two Reshapes, as one batch."""
        swap = self._makers.get(node.input[0])
        flat = swap and _order(swap) == [0, 2, 1] and self._made_by(swap.input[0], "Reshape")
        if not flat or len(dims := self._values[source := flat.input[0]].dims or ()) < 2:
            return False
        order = [*range(len(dims) - 2), len(dims) - 1, len(dims) - 2]
        swapped = [dims[axis] for axis in order]
        if (
            self._listed(flat.input[1]) != [-1, *dims[-2:]]
            or self._listed(node.input[1]) != swapped
        ):
            return False
        if earlier := _order(self._makers.get(source)):
            source, order = self._makers[source].input[0], [earlier[axis] for axis in order]
        node.CopyFrom(helper.make_node("Transpose", [source], node.output, perm=order))
        return True

    def _state_shape(self, node: onnx.NodeProto) -> None:
        """In a Reshape's shape, 0 stands for the size that the axis has."""
        wanted, dims = self._known.sizes.get(node.input[1]), self._values[node.input[0]].dims or ()
        if wanted is None or wanted.ndim != 1 or are_numbers(wanted) or 0 in wanted:
            return
        is_kept = [isinstance(s, str) and dims[i : i + 1] == (s,) for i, s in enumerate(wanted)]
        if are_numbers(stated := np.where(is_kept, 0, wanted)):
            node.input[1] = f"{node.output[0]}/shape"
            node.ClearField("attribute")  # `allowzero`
            self._add_constant(node.input[1], stated)


def _order(node: onnx.NodeProto | None) -> list[int]:
    """Of a Transpose that states it."""
    attributes = node.attribute if node and op_of(node) == "Transpose" else ()
    return [axis for perm in attributes for axis in perm.ints]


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
