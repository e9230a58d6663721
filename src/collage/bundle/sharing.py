"""Lets the host's nodes read the weights that kernels have stored already, as tied ones are."""

from collections import defaultdict
from pathlib import Path

import onnx
from onnx import TensorProto, helper
from onnx.external_data_helper import uses_external_data

from collage.bundle.kernel_node import Constants
from collage.graph.graph import names_read, subgraphs
from collage.graph.host import replace_all
from collage.graph.weights import read_tensor

# The host does nothing to their weights while it optimises a model.
_READ_AS_STORED = {"FusedMatMul", "Gather", "GatherBlockQuantized", "Kernel", "MatMul"}


def share_weights(graph: onnx.GraphProto, constants: Constants, folder: Path) -> None:
    readers = defaultdict(list)
    for node in graph.node:
        for body in subgraphs(node):
            share_weights(body, constants, folder)
        for name in names_read(node):
            readers[name].append(node)
    if all(node.op_type != "Kernel" for node in graph.node):
        return
    kept, borders = [], {value.name for value in (*graph.input, *graph.output)}
    for tensor in graph.initializer:
        ops = {node.op_type for node in readers[tensor.name]}
        is_free = (
            uses_external_data(tensor) and tensor.name not in borders and ops <= _READ_AS_STORED
        )
        twin = constants.twin(read_tensor(tensor, folder)) if is_free else None
        if twin is None or (twin.data_type != tensor.data_type and ops != {"Gather"}):
            kept.append(tensor)
            continue
        for node in readers[tensor.name]:
            replace_all(node.input, (twin.name if n == tensor.name else n for n in node.input))
            if twin.data_type != tensor.data_type:  # It is stored in halves.
                result, node.output[0] = node.output[0], f"{node.output[0]}/halves"
                cast = helper.make_node("Cast", node.output, [result], to=TensorProto.FLOAT)
                graph.node.insert(list(graph.node).index(node) + 1, cast)
    replace_all(graph.initializer, kept)
