"""Chains and means in the host's blocked layout, behind a convolution that stays on the host."""

import numpy as np
import onnx
import pytest

import collage
from collage.plan.machine import this_isa
from tests.nets import Net, noise, on_host

BLOCK = this_isa().block
pytestmark = pytest.mark.skipif(not BLOCK, reason="the host has no blocked layout here")
PLACING = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "pin": {"Conv": "ort"}}
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def conv(net, x, blocks, stride=1):
    weights = noise(blocks * BLOCK, 2 * BLOCK, 1, 1) / 4
    return net.Conv(x, weights, strides=[stride] * 2, kernel_shape=[1, 1])


def gated(net, x):
    y = conv(net, x, 2)
    gate = net.HardSigmoid(conv(net, net.ReduceMean(y, [-1, 2]), 2))
    return net.Add(net.Mul(net.Mul(y, gate), noise(2 * BLOCK, 1, 1)), net.Tanh(y))


def joined(net, x, factors=(2, 2), start=BLOCK):
    coarse = net.Resize(conv(net, x, 1, 2), "", np.float32([1, 1, *factors]), **NEAREST)
    part = net.Slice(conv(net, x, 3), [start], [start + BLOCK], [1])
    return net.Concat(part, coarse, conv(net, x, 2), axis=1)


def masked(net, x):
    brightest = net.ReduceMax(x, [1])
    return net.Mul(net.Relu(conv(net, x, 2)), brightest)


def tripled(net, x):
    return net.Resize(conv(net, x, 1), "", np.float32([1, 1, 1, 3]), **NEAREST)


def averaged(net, x):
    return net.ReduceMean(conv(net, x, 3), [2, 3], keepdims=0)


@pytest.mark.parametrize(
    ("layer", "blocked"),
    [
        (gated, "add reducemean"),
        (joined, "concat"),
        (masked, "mul"),
        (averaged, "reducemean"),
        (tripled, ""),
        (lambda net, x: joined(net, x, start=3), ""),
    ],
)
def test_a_layer_keeps_the_blocks_where_it_can(layer, blocked, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 2 * BLOCK, 6, 8), ["batch", 2 * BLOCK, "height", "width"])
    model = net.model(layer(net, x))
    result = collage.build(model, collage.partition(model, inputs=net.feeds, **PLACING))
    result.save(tmp_path / "bundle")
    regions = [region for region in result.plan.regions if region.backend == "tvm"]
    assert regions
    ends = {region.nodes[-1].rstrip("0123456789") for region in regions if region.variant}
    assert ends == set(blocked.split())
    if layer in (gated, joined):  # One reorder on the way in, and one on the way out.
        ops = [node.op_type for node in onnx.load(tmp_path / "bundle/model.onnx").graph.node]
        assert ops.count("ReorderInput") + ops.count("ReorderOutput") <= 2 + 2 * (layer is gated)
    session = collage.load(tmp_path / "bundle", strict=True)
    odd = [(2, 1, 1), (1, 3, 2501)] * ("reducemean" in blocked)
    for batch, *pixels in [(1, 6, 8), (3, 2, 2), (2, 70, 54), *odd]:
        feeds = {"x": noise(batch, 2 * BLOCK, *pixels)}
        (actual,), (expected,) = session.run(None, feeds), on_host(model, feeds)
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
