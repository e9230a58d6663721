"""A kernel's region as a small model, which the custom op runs when the kernel declines a call.

It takes the kernel's own inputs, in their layouts. Large constants are further inputs of the node,
so that the weights are still stored once. `kernels/plain_path.c` is the other side.
"""

from collections.abc import Callable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper
from onnx.external_data_helper import uses_external_data

from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.abi import MAX_INPUTS
from collage.kernels.family import Call
from collage.kernels.sizes import round_up

BLOCKED = "com.microsoft.nchwc"  # the domain of the host's ops on its blocked layout


def add_plain_path(
    node: onnx.NodeProto,
    region: Region,
    call: Call,
    block: int,
    store: Callable[[NDArray[Any]], str],
) -> None:
    """`store` gives the name of an initializer. A region whose layouts are in doubt gets none."""
    constants = {value: value.tensor for value in region.reads if value.tensor is not None}
    large = [value for value, tensor in constants.items() if uses_external_data(tensor)]
    operands = {v: name for name, v in call.inputs.items() if v in region.inputs}
    blocked = (value for name, value in call.outputs.items() if name in call.blocked)
    is_proven = all((value.dims or ())[1:2] == value.observed[0][1:2] for value in blocked)
    if call.channels_last or not is_proven or len(large) > MAX_INPUTS:
        return
    graph = helper.make_graph([own.proto for own in region.nodes], "plain", [], [])
    graph.initializer.extend(tensor for value, tensor in constants.items() if value not in large)
    for value, name in [*operands.items(), *((value, "") for value in large)]:
        assert isinstance(value, Value)
        _add_input(graph, value, block if name in call.blocked else 0)
    for name, value in call.outputs.items():
        result = graph.output.add(name=f"collage/plain{len(graph.input) + len(graph.output)}").name
        op, domain = ("ReorderInput", BLOCKED) if name in call.blocked else ("Identity", "")
        graph.node.append(helper.make_node(op, [value.name], [result], domain=domain))
    for own in graph.node:
        own.ClearField("doc_string")
    shell = region.graph.shell
    opsets = {BLOCKED: 1} | {opset.domain: opset.version for opset in shell.opset_import}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=shell.ir_version)

    positions = [list(call.inputs).index(name) for name in operands.values()]
    positions += range(len(node.input), len(node.input) + len(large))
    node.input.extend(store(value.array()) for value in large)
    attributes = {
        "plain_model": model.SerializeToString(),
        "plain_inputs": positions,
        "element_bytes": [v.dtype.itemsize for v in call.outputs.values() if v.dtype is not None],
    }
    node.attribute.extend(helper.make_attribute(*attribute) for attribute in attributes.items())


def _add_input(graph: onnx.GraphProto, value: Value, block: int) -> None:
    name, channels = f"collage/plain{len(graph.input)}", value.observed[0][1] if block else 0
    shape = [None, round_up(channels, block), None, None] if block else None
    graph.input.append(helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, shape))
    graph.node.append(
        helper.make_node("ReorderOutput", [name], [value.name], domain=BLOCKED, channels=channels)
        if block
        else helper.make_node("Identity", [name], [value.name])
    )
