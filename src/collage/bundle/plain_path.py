"""A kernel's region as a small model, which the custom op runs when the kernel declines a call.

It takes the kernel's own inputs, in their layouts. Large constants are further inputs of the node,
so that the weights are still stored once. `kernels/plain_path.c` is the other side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from collage.graph.graph import Value, subgraphs
from collage.graph.host import replace_all
from collage.graph.region import Region
from collage.graph.simplify import drop_unused
from collage.kernels.abi import MAX_INPUTS
from collage.kernels.family import Call
from collage.kernels.sizes import ceil_div

_ATTRIBUTES = ("plain_model", "plain_inputs", "element_bytes")


def add_plain_path(
    node: onnx.NodeProto,
    region: Region,
    call: Call,
    block: int,
    store: Callable[[NDArray[Any]], onnx.TensorProto],
) -> None:
    """`store` gives an initializer. A region whose layouts are in doubt gets none."""
    constants = {value: value.tensor for value in region.reads if value.tensor is not None}
    large = [value for value, tensor in constants.items() if uses_external_data(tensor)]
    operands = {v: name for name, v in call.inputs.items() if v in region.inputs}
    blocked = (value for name, value in call.outputs.items() if name in call.blocked)
    is_proven = all((value.dims or ())[1:2] == value.observed[0][1:2] for value in blocked)
    if call.channels_last or not is_proven or len(large) > MAX_INPUTS:
        return
    graph = helper.make_graph([own.proto for own in region.nodes], "plain", [], [])
    graph.initializer.extend(tensor for value, tensor in constants.items() if value not in large)
    shell = region.graph.shell
    opset = max((o.version for o in shell.opset_import if o.domain in ("", "ai.onnx")), default=0)
    border = _Border(graph, block, opset)
    for value, name in operands.items():
        assert isinstance(value, Value)
        border.add_input(value, is_blocked=name in call.blocked)
    stored = [store(value.array()) for value in large]
    for value, tensor in zip(large, stored, strict=True):
        border.add_weights(value, tensor.data_type)
    for name, value in call.outputs.items():
        border.add_output(value, is_blocked=name in call.blocked)
    for own in graph.node:
        own.ClearField("doc_string")
    model = helper.make_model(graph, opset_imports=shell.opset_import, ir_version=shell.ir_version)

    positions = [list(call.inputs).index(name) for name in operands.values()]
    positions += range(len(node.input), len(node.input) + len(large))
    node.input.extend(tensor.name for tensor in stored)
    element_bytes = [v.dtype.itemsize for v in call.outputs.values() if v.dtype is not None]
    values = model.SerializeToString(), positions, element_bytes
    node.attribute.extend(map(helper.make_attribute, _ATTRIBUTES, values))


def drop_costly_plain_paths(graph: onnx.GraphProto) -> None:
    """Those whose largest weights no kernel reads, as with rungs. The weights go too."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        for body in subgraphs(node):
            drop_costly_plain_paths(body)
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "plain_model" not in attributes:
            continue
        count = attributes["inputs"].i + sum(attributes["packings"].ints[3::6])
        if (weights := node.input[count:]) and max(
            weights, key=sizes.__getitem__
        ) not in node.input[:count]:
            del node.input[count:]
            replace_all(node.attribute, (a for a in node.attribute if a.name not in _ATTRIBUTES))
    drop_unused(graph)


@dataclass(frozen=True)
class _Border:
    """It reorders by standard ops, which every host has."""

    graph: onnx.GraphProto
    block: int
    opset: int

    def add_input(self, value: Value, *, is_blocked: bool) -> None:
        x, element = self._next_name(), value.type.tensor_type.elem_type
        self.graph.input.append(helper.make_tensor_value_info(x, element, None))
        if is_blocked:
            channels = value.observed[0][1]
            blocks = self._add("Reshape", x, [0, ceil_div(channels, self.block), 0, 0, self.block])
            planes = self._add("Transpose", blocks, perm=[0, 1, 4, 2, 3])
            padded = self._add("Reshape", planes, self._add("Shape", x))
            x = self._add("Gather", padded, list(range(channels)), axis=1)
        self.graph.node.append(helper.make_node("Identity", [x], [value.name]))

    def add_weights(self, value: Value, stored_type: int) -> None:
        x, element = self._next_name(), value.type.tensor_type.elem_type
        self.graph.input.append(helper.make_tensor_value_info(x, stored_type, None))
        x = x if stored_type == element else self._add("Cast", x, to=element)
        self.graph.node.append(helper.make_node("Identity", [x], [value.name]))

    def add_output(self, value: Value, *, is_blocked: bool) -> None:
        x = value.name
        if is_blocked:
            channels = value.observed[0][1]
            pads = [0, 0, 0, 0, 0, -channels % self.block, 0, 0]
            x = self._add("Pad", x, pads) if self.opset >= 11 else self._add("Pad", x, pads=pads)
            cut = [0, 0, 0, ceil_div(channels, self.block), self.block]
            pixels = self._add("Reshape", self._add("Transpose", x, perm=[0, 2, 3, 1]), cut)
            blocks = self._add("Transpose", pixels, perm=[0, 3, 1, 2, 4])
            x = self._add("Reshape", blocks, self._add("Shape", x))
        result = self.graph.output.add(name=self._next_name()).name
        self.graph.node.append(helper.make_node("Identity", [x], [result]))

    def _next_name(self) -> str:
        return f"collage/plain{len(self.graph.input) + len(self.graph.output)}"

    def _add(self, op: str, x: str, other: str | list[int] = "", **attributes: Any) -> str:
        result = f"collage/{op}{len(self.graph.node)}"
        if isinstance(other, list):
            tensor = numpy_helper.from_array(np.array(other, np.int64), f"{result}/1")
            self.graph.initializer.append(tensor)
            other = str(tensor.name)
        inputs = [x, other] if other else [x]
        self.graph.node.append(helper.make_node(op, inputs, [result], **attributes))
        return result
