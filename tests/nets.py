"""Small ONNX models for tests, written a node at a time."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from collage.graph.prepare import open_model, prepare


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class Net:
    """`net.Relu(x)` adds a node and gives its output's name. Arrays become initializers."""

    def __init__(self, opset=20):
        self.opset, self.nodes, self.inputs, self.constants, self.feeds = opset, [], [], [], {}
        self.skipped = 0  # nodes that have moved into a body, and keep their names

    def input(self, name, sample, dims=None):
        """`dims` may hold names or None for open sizes; by default the sample's shape is fixed."""
        element = helper.np_dtype_to_tensor_dtype(sample.dtype)
        shape = sample.shape if dims is None else dims
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        self.feeds[name] = sample
        return name

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs, out=None, **attributes):
            names = [self._named(value) for value in inputs]
            out = out or f"{op.lower()}{len(self.nodes) + self.skipped}"
            outputs = [out] if isinstance(out, str) else out
            self.nodes.append(helper.make_node(op, names, outputs, **attributes))
            return out

        return add

    def _named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, *outputs):
        """The outputs' types are left to inference."""
        returned = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, returned, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def graph_of(model, feeds, folder):
    """The prepared graph. `folder` takes its weights."""
    return prepare(open_model(model, folder), [feeds], threads=1, freeze=False)


def on_host(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
