"""Their cost shows only in a benchmark. What shows here is that sums of products flush them."""

import platform

import numpy as np
import pytest

from tests.kernels.harness import kernel
from tests.nets import Net, noise

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 flushes.")

TINY = np.float32(1e-40)
LAYERS = {
    "product": lambda net, x: net.MatMul(x, np.ones((8, 8), np.float32)),
    "conv": lambda net, x: net.Conv(x, noise(16, 16, 3, 3)),
    "depthwise": lambda net, x: net.Conv(x, noise(16, 1, 3, 3), group=16),
}


def result(label, layer):
    net = Net()
    model = net.model(layer(net, net.input("x", noise(1, 16, 8, 8))))
    feeds = {"x": np.full((1, 16, 8, 8), TINY)}
    with kernel(model, net.feeds, label) as run:
        found = run(feeds)
    assert TINY * np.float32(2) > 0, "The caller's mode has changed."
    return found


@pytest.mark.parametrize("label", LAYERS)
def test_a_layer_takes_them_for_zero(label):
    assert not result(label, LAYERS[label]).any()


def test_a_chain_keeps_them():
    np.testing.assert_allclose(result("chain", lambda net, x: net.Mul(x, 1e38)), 0.01, rtol=1e-4)


def test_an_epilogue_that_names_one_keeps_them():
    def logarithms(net, x):
        return net.Log(net.Add(LAYERS["product"](net, x), float(TINY)))

    np.testing.assert_allclose(result("product", logarithms), np.log(9e-40), rtol=1e-5)
