"""A small convolutional model, and its bundles. Each is built once, and copied for each use."""

from functools import cache
from unittest.mock import Mock

import collage
from tests.nets import Net, noise

IMAGE = noise(1, 32, 28, 28)
PINS = {
    "host": {"*": "ort"},
    "kernel": {"first*": "tvm", "second*": "ort", "head*": "ort"},
    "mixed": {"first*": "tvm", "second*": "ort", "head*": "openvino"},
    "engine": {"first*": "openvino", "second*": "ort", "head*": "ort"},  # source.onnx has weights.
}


def convolutions():
    net = Net()
    x = net.input("image", IMAGE, ["batch", 32, "height", "width"])
    first = net.Conv(x, noise(32, 32, 3, 3) / 16, noise(32), pads=[1] * 4, out="first")
    first = net.Relu(first, out="first relu")
    second = net.Conv(first, noise(32, 32, 1, 1) / 4, out="second")
    second = net.Relu(net.Add(second, first, out="second sum"), out="second relu")
    pooled = net.GlobalAveragePool(second, out="head pool")
    return net.model(net.Tanh(pooled, out="head"), second)


@cache
def built(kind):
    options = {"strategy": "greedy", "estimator": "mock", "budget": 1, "threads": 2}
    return collage.optimize(convolutions(), inputs={"image": IMAGE}, pin=PINS[kind], **options)


def saved(kind, folder):
    built(kind).save(folder / kind)
    return folder / kind


def with_failing_steps(session):
    """Its calls then go to the bundle's model for plain ONNX Runtime."""
    session._collage_bundle._run = Mock(side_effect=RuntimeError("A step fails."))
    return session
