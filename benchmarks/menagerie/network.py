"""Write a convolutional network as torch.onnx.export would, without PyTorch.

Each node runs on a small batch as it is added. That tells the next layer its input's shape, and
gives seeded layers batch statistics: without those, activations decay to denormals or blow up,
which voids both timings and accuracy checks.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from .specimen import OPSET, Array, run

EPSILON = 1e-5  # PyTorch's default for batch normalisation
NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")


class Network:
    """A graph under construction. Layers take and return the names of values.

    `trained` is a PyTorch state dict in which the batch normalisation that follows the
    convolution `name` is called `name.norm`. Without it, the weights are seeded.
    """

    def __init__(self, input: str, batch: Array, trained: Mapping[str, Array] | None = None):
        self.input = input
        self._trained = trained
        self._rng = np.random.default_rng(0)
        self._values = {input: batch}
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def shape(self, x: str) -> tuple[int, ...]:
        return self._values[x].shape

    def op(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        """Add a node. The arrays among its inputs become initializers."""
        name = f"{op_type}_{len(self._nodes)}"
        names = []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if not isinstance(value, str):
                tensor = numpy_helper.from_array(_narrowed(value), names[-1])
                self._initializers.append(tensor)
        output = f"{name}_output"
        self._nodes.append(helper.make_node(op_type, names, [output], name, **attributes))
        self._values[output] = self._evaluate(op_type, *inputs, **attributes)
        return output

    def halves(self, x: str) -> list[str]:
        """Split the channels in two."""
        name = f"Split_{len(self._nodes)}"
        outputs = [f"{name}_output{half}" for half in range(2)]
        self._nodes.append(helper.make_node("Split", [x], outputs, name, axis=1))
        self._values.update(zip(outputs, np.split(self._values[x], 2, axis=1), strict=True))
        return outputs

    def conv(
        self,
        x: str,
        name: str,
        channels: int,
        kernel: int,
        stride: int | tuple[int, ...] = 1,
        groups: int = 1,
        gain: float = 1.0,
    ) -> str:
        """Add a padded convolution with its batch normalisation folded in.

        `gain` is roughly the standard deviation of the output, where the weights are seeded.
        """
        _, depth, *extent = self.shape(x)
        rank = len(extent)
        attributes = _window(rank, kernel, stride, kernel // 2) | {"group": groups}
        weight = self._parameter(f"{name}.weight", channels, depth // groups, *[kernel] * rank)
        if self._trained:
            gamma, beta, mean, variance = (self._trained[f"{name}.norm.{f}"] for f in NORM_FIELDS)
        else:
            raw = self._evaluate("Conv", x, weight, **attributes)
            gamma, beta, mean, variance = self._seeded_norm(raw, gain)
        scale = gamma / np.sqrt(variance + EPSILON)
        folded = weight * scale.reshape(-1, *[1] * (rank + 1))
        return self.op("Conv", x, folded, beta - mean * scale, **attributes)

    def conv_transpose(self, x: str, channels: int, kernel: int, stride: int, pad: int) -> str:
        """Add a seeded transposed convolution whose output is of order one."""
        _, depth, *extent = self.shape(x)
        rank = len(extent)
        attributes = _window(rank, kernel, stride, pad) | {"group": 1}
        weight = self._rng.standard_normal((depth, channels, *[kernel] * rank))
        weight /= self._evaluate("ConvTranspose", x, weight, **attributes).std()
        return self.op("ConvTranspose", x, weight, **attributes)

    def batch_norm(self, x: str) -> str:
        """Add a seeded batch normalisation as a node of its own."""
        statistics = self._seeded_norm(self._values[x], gain=1.0)
        return self.op("BatchNormalization", x, *statistics, epsilon=EPSILON, momentum=0.9)

    def max_pool(self, x: str, kernel: int, stride: int, pad: int = 0) -> str:
        window = _window(len(self.shape(x)) - 2, kernel, stride, pad)
        return self.op("MaxPool", x, ceil_mode=0, **window)

    def linear(self, x: str, name: str, features: int) -> str:
        """Flatten `x` and add a fully connected layer."""
        x = self.op("Flatten", x, axis=1)
        weight = self._parameter(f"{name}.weight", features, self.shape(x)[1])
        bias = self._parameter(f"{name}.bias", features)
        return self.op("Gemm", x, weight, bias, alpha=1.0, beta=1.0, transB=1)

    def finish(self, output: str) -> onnx.ModelProto:
        """Return the model whose result, named `output`, is that of the last node."""
        last = self._nodes[-1]
        self._values[output] = self._values[last.output[0]]
        last.output[0] = output
        source, result = (
            _float_tensor(name, ["batch", *self.shape(name)[1:]]) for name in (self.input, output)
        )
        model = _model(self._nodes, [source], [result], self._initializers)
        onnx.checker.check_model(model)
        return model

    def _parameter(self, name: str, *shape: int) -> Array:
        if self._trained:
            return self._trained[name]
        fan_in = np.prod(shape[1:] or shape)
        return np.asarray(self._rng.standard_normal(shape, np.float32) / np.sqrt(fan_in))

    def _seeded_norm(self, batch: Array, gain: float) -> tuple[Array, Array, Array, Array]:
        channels = batch.shape[1]
        axes = (0, *range(2, batch.ndim))
        gamma = gain * self._rng.uniform(0.8, 1.2, size=(channels,))
        beta = gain * self._rng.normal(0.2, 0.1, size=(channels,))
        # The floor keeps a channel that is quiet on this batch from exploding on another.
        variance = batch.var(axes)
        return gamma, beta, batch.mean(axes), np.maximum(variance, 0.1 * variance.mean())

    def _evaluate(self, op_type: str, *inputs: str | Array, **attributes: Any) -> Array:
        feeds = {
            f"x{index}": self._values[value] if isinstance(value, str) else _narrowed(value)
            for index, value in enumerate(inputs)
        }
        node = helper.make_node(op_type, list(feeds), ["y"], **attributes)
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        sources = [helper.make_tensor_value_info(name, own, None) for name, own in types.items()]
        model = _model([node], sources, [_float_tensor("y")], [])
        return run(model, feeds)[0]


def _narrowed(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _window(rank: int, kernel: int, stride: int | tuple[int, ...], pad: int) -> dict[str, Any]:
    return {
        "dilations": [1] * rank,
        "kernel_shape": [kernel] * rank,
        "pads": [pad] * 2 * rank,
        "strides": [stride] * rank if isinstance(stride, int) else stride,
    }


def _float_tensor(name: str, shape: list[str | int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _model(
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
    initializers: list[onnx.TensorProto],
) -> onnx.ModelProto:
    graph = helper.make_graph(nodes, "main_graph", inputs, outputs, initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
