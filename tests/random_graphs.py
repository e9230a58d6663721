"""Seeded random networks with odd attributes, open sizes, diamonds and outputs used inside."""

import random
from functools import partial

import numpy as np
import onnxruntime

from tests.decoders import Layer, in_groups
from tests.nets import Net, noise

ACTIVATIONS = "Abs Erf HardSigmoid HardSwish Identity LeakyRelu Neg Relu Sigmoid Tanh"


class Layers:
    """Each method adds a layer on `x`. It may be invalid. `shape` is the least that `x` has."""

    def __init__(self, net, draw, x, shape, other):
        self.net, self.draw, self.x, self.shape, self.other = net, draw, x, shape, other

    def weights(self, *shape):
        fan_in = np.prod(shape[1:]) if shape else 1
        return np.asarray(noise(*shape, seed=self.draw.randrange(99)) / fan_in**0.5, np.float32)

    def pick(self, names):
        return getattr(self.net, self.draw.choice(names.split()))

    def window(self):
        draw, axes = self.draw, len(self.shape) - 2
        kernel = draw.choice([[1] * axes, [3] * axes, draw.choices([1, 2, 3, 5], k=axes)])
        padding = draw.choice(
            [
                {},
                {"pads": [size // 2 for size in kernel] * 2},
                {"pads": [size // 2 for size in kernel] * 2},
                {"pads": [draw.randrange(size) for size in kernel * 2]},
                {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])},
            ]
        )
        strides = draw.choices([1, 1, 1, 2, 3], k=axes)
        return {"kernel_shape": kernel, "strides": strides, **padding}

    def convolution(self, group=None):
        draw, channels, window = self.draw, self.shape[1], self.window()
        group = group or draw.choice([1, 1, 2 - channels % 2, channels])
        count = group * draw.choice([1, 2, 3, 8])
        if "auto_pad" not in window and draw.random() < 0.25:
            window["dilations"] = draw.choices([1, 2], k=len(window["strides"]))
        if draw.random() < 0.3:
            op, sizes = self.net.ConvTranspose, (channels, count // group)
            if "auto_pad" not in window:
                window["output_padding"] = [draw.randrange(step) for step in window["strides"]]
        else:
            op, sizes = self.net.Conv, (count, channels // group)
        weights = self.weights(*sizes, *window["kernel_shape"])
        if draw.random() < 0.2:
            del window["kernel_shape"]
        return op(
            self.x, weights, *[self.weights(count)] * draw.randrange(2), group=group, **window
        )

    def depthwise(self):
        channels, window = self.shape[1], self.window()
        weights = self.weights(channels, 1, *window["kernel_shape"])
        return self.net.Conv(self.x, weights, group=channels, **window)

    def quantized(self):
        """Its channels are repeated to fill vectors. The host saturates on weights of 8 bits."""
        net, window = self.net, self.window()
        wide = net.Gather(self.x, np.int64(self.draw.choices(range(self.shape[1]), k=64)), axis=1)
        weights = self.weights(16, 64, *window["kernel_shape"])
        scale = abs(weights).max() / 63
        steps = np.float32(0.05), np.uint8(self.draw.randrange(100, 156))
        codes = np.rint(weights / scale).astype(np.int8), scale, np.int8(0)
        y = net.QLinearConv(net.QuantizeLinear(wide, *steps), *steps, *codes, *steps, **window)
        return net.DequantizeLinear(y, *steps)

    def attention(self):
        """The channels, whose count is fixed, become a head's elements."""
        net, rank = self.net, len(self.shape)
        q = net.Tanh(net.Transpose(self.x, perm=[0, *range(2, rank), 1]))
        keys = net.Transpose(q, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = net.Mul(net.MatMul(q, keys), self.draw.choice([0.125, 0.5, 1.0]))
        return net.MatMul(net.Softmax(scores), q)

    def recurrent(self):
        """The last axis holds the features, and the first counts the steps."""
        net, features = self.net, self.shape[-1]
        weights = self.weights(1, 20, features), self.weights(1, 20, 5), self.weights(1, 40)
        return net.LSTM(net.Reshape(self.x, np.int64([0, -1, features])), *weights, hidden_size=5)

    def siblings(self):
        net = self.net
        products = (net.MatMul(self.x, self.weights(16, self.shape[-1]).T) for _ in range(2))
        return net.Sub(*(net.Add(product, self.weights(16)) for product in products))

    def _row(self, width):
        """One for each of the batch."""
        means = self.net.ReduceMean(self.net.Reshape(self.x, np.int64([0, 1, -1])), [2])
        return self.net.Sin(self.net.Add(means, 3 * self.weights(width)))

    def cached(self):
        net, past = self.net, self.net.Reshape(self._row(32), np.int64([0, 1, 2, 16]))
        lengths = net.Expand(np.int32([2]), net.Shape(self.x, end=1))
        inputs = self._row(48), "", "", past, past, lengths, np.int32(3)
        return Layer(1, 1, 16).fused(net, inputs)[0]

    def nbits(self):
        """Signs are rounded to bytes alike, whatever their last digits were."""
        return in_groups(self.net, self.net.Sign(self._row(64)), 64, 20)

    def shapes(self):
        """No fold can know how many elements are not zero."""
        net = self.net
        count = net.Gather(net.Shape(net.NonZero(self.x)), 1)
        return net.Mul(self.x, net.Cast(net.Add(net.Mod(count, 3), 1), to=1))

    def bottleneck(self):
        """On an image that is large enough for one."""
        net = self.net
        means = net.ReduceMean(net.Reshape(self.x, np.int64([0, 1, 1, -1])), [3])
        image = net.MaxPool(net.Add(means, noise(16, 32, 32)), kernel_shape=[1, 2])
        wide = net.Relu(net.Conv(image, self.weights(128, 16, 1, 1)))
        return net.ReduceMax(net.Conv(wide, self.weights(16, 128, 1, 1)), [3], keepdims=0)

    def pool(self):
        draw = self.draw
        if draw.random() < 0.2:
            return self.pick("GlobalAveragePool GlobalMaxPool")(self.x)
        window = self.window()
        if np.any(np.greater(window["kernel_shape"], self.shape[2:])):
            raise ValueError("The host crashes on some windows that are larger than their input.")
        if "auto_pad" in window:
            window["strides"] = list(map(min, window["strides"], window["kernel_shape"]))
        else:
            window["ceil_mode"] = int(draw.random() < 0.25)
        if draw.random() < 0.2:
            del window["strides"]
        if draw.random() < 0.5:
            return self.net.MaxPool(self.x, **window)
        return self.net.AveragePool(self.x, count_include_pad=draw.randrange(2), **window)

    def activation(self):
        if self.draw.random() < 0.2:
            return self.net.Clip(self.x, *self.draw.choice([(0.0, 6.0), ("", 0.25), (-0.5,)]))
        return self.pick(ACTIVATIONS)(self.x)

    def join(self):
        if self.draw.random() < 0.2:
            return self.net.Concat(self.x, self.other, axis=self.axis())
        if self.draw.random() < 0.3:
            return self.net.Mul(self.x, self.net.Sigmoid(self.other))
        return self.pick("Add Add Sub Mul Max Min")(self.x, self.other)

    def broadcast(self):
        """A constant along one axis, which an engine may take for a bias along another."""
        axis = self.axis() % len(self.shape)
        shape = [self.shape[axis]] + [1] * (len(self.shape) - 1 - axis)
        constant = self.weights(*self.draw.choice([shape, shape, [], [1] * len(self.shape)]))
        if self.draw.random() < 0.3:
            return self.pick("Add Sub Mul")(constant, self.x)
        return self.pick("Add Add Mul Div PRelu")(self.x, abs(constant) + np.float32(0.5))

    def normalization(self):
        scale, bias, mean, spread = (self.weights(self.shape[1]) for _ in range(4))
        return self.net.BatchNormalization(self.x, scale, bias, mean, abs(spread) + 1, epsilon=0.1)

    def product(self):
        draw, count = self.draw, self.draw.choice([1, 4, 5])
        if len(self.shape) == 2 and draw.random() < 0.5:
            bias = self.weights(*draw.choice([[count], [1, count], [1]]))
            weights = self.weights(count, self.shape[1])
            return self.net.Gemm(self.x, weights, bias, transB=1, alpha=0.5, beta=2.0)
        return self.net.MatMul(self.x, self.weights(count, self.shape[-1]).T)

    def along_an_axis(self):
        if self.draw.random() < 0.5:
            return self.net.Softmax(self.x, axis=self.axis())
        axes = np.int64(sorted({self.axis() % len(self.shape) for _ in range(2)}))
        return self.net.ReduceMean(self.x, axes, keepdims=self.draw.randrange(2))

    def move(self):
        net, x, rank = self.net, self.x, len(self.shape)
        return self.draw.choice(
            [
                lambda: net.Transpose(x, perm=self.draw.sample(range(rank), rank)),
                lambda: net.Flatten(x, axis=self.axis()),
                lambda: net.Reshape(x, np.int64([0, self.shape[1], -1])),
                lambda: net.Unsqueeze(x, np.int64([self.axis()])),
                lambda: net.Squeeze(x, np.int64([self.axis()])),
            ]
        )()

    def axis(self):
        return self.draw.randrange(-len(self.shape), len(self.shape))


KINDS = [Layers.convolution, Layers.activation, Layers.join, Layers.broadcast] * 2
KINDS += [Layers.pool, Layers.normalization, Layers.product, Layers.along_an_axis, Layers.move]
# Rounding comes first: behind another layer, it would turn that one's noise into whole steps.
EVERY_FAMILY = [Layers.quantized, partial(Layers.convolution, group=1), Layers.depthwise]
EVERY_FAMILY += [Layers.attention, Layers.product, Layers.recurrent]
EVERY_FAMILY += [Layers.siblings, Layers.shapes, Layers.bottleneck, Layers.cached, Layers.nbits]


def random_graph(seed, layers=12, accepts=lambda model, feeds: True, most_axes=3, kinds=None):
    """A model, and feeds of which the first is the sample.

    `accepts` may bar a new layer. With `kinds`, the layers are those, each on the one before.
    """
    draw, net = random.Random(seed), Net()
    channels, axes = draw.choice([3, 4, 8, 18]), min(draw.choice([0, 1, 2, 2, 2, 3]), most_axes)
    shapes = [(rows, channels, *draw.choices([4, 5, 8, 11], k=axes)) for rows in (1, 3, 2)]
    is_fixed = draw.random() < 0.3
    dims = None if is_fixed else ["rows", channels, *(f"size{axis}" for axis in range(axes))]
    workload = [{"x": noise(*shapes[0 if is_fixed else n], seed=n) * (1 + n)} for n in range(3)]
    least = tuple(map(min, *shapes))
    values = {net.input("x", workload[0]["x"], dims): shapes[0] if is_fixed else least}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for _ in range(20 * layers):
        x, counts = draw.choice(list(values)[-2:]), (len(net.nodes), len(net.constants))
        x = list(values)[-1] if kinds else x
        alike = [name for name, shape in values.items() if shape == values[x]]
        other = draw.choice(draw.choice([alike, list(values)]))
        try:
            kind = kinds[len(values) - 1] if kinds else draw.choice(KINDS)
            y = kind(Layers(net, draw, x, values[x], other))
            model = net.model(y)
            host = onnxruntime.InferenceSession(model.SerializeToString(), options)
            results = [host.run(None, feeds)[0] for feeds in workload]
            is_fit = all(r.ndim > 1 and 1 < r.size < 50_000 and r.std() > 1e-2 for r in results)
        except Exception:
            is_fit = False
        if is_fit and accepts(model, workload[0]):
            values[y] = tuple(np.min([r.shape for r in results], axis=0).tolist())
        else:
            del net.nodes[counts[0] :], net.constants[counts[1] :]
        if len(values) > layers:
            break
    *inner, last = list(values)[1:]
    return net.model(last, *draw.sample(inner, 2)), workload
