"""Where a language model's last product has its embeddings as weights, it reads that tensor."""

import numpy as np
from onnx import helper

from collage.graph.graph import Value, op_of
from collage.graph.rewrites.draft import Draft, Nodes

_CONTRIB = "com.microsoft"
_LARGE = 1 << 16  # weights


def tie_weights(draft: Draft, nodes: Nodes) -> Nodes:
    read = (draft.values[node.input[0]] for node in nodes if op_of(node) == "Gather")
    tables = [value for value in read if _is_large_matrix(value)]
    for node in (node for node in nodes if op_of(node) == "MatMul"):
        weights = draft.values[node.input[1]]
        for table in (own for own in tables if _is_transposed(own, weights)):
            if _CONTRIB not in draft.opsets:
                draft.model.opset_import.add(domain=_CONTRIB, version=1)
            node.op_type, node.domain, node.input[1] = "FusedMatMul", _CONTRIB, table.name
            node.attribute.append(helper.make_attribute("transB", 1))
            break
    return nodes


def _is_large_matrix(value: Value) -> bool:
    shape = value.static_shape or ()
    is_floats = value.is_constant and value.dtype == np.float32
    return is_floats and len(shape) == 2 and shape[0] * shape[1] >= _LARGE


def _is_transposed(table: Value, weights: Value) -> bool:
    is_alike = _is_large_matrix(weights) and weights.dims == (table.dims or ())[::-1]
    return is_alike and np.array_equal(table.array().T, weights.array())
