"""Channels that leave part of the host's last block spare."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from collage.confirm.accuracy import worst_error
from collage.plan.machine import this_isa
from tests.kernels.harness import assert_agrees, backend_for, kernel, offered
from tests.nets import Net, noise, on_host

BLOCK = this_isa().block
pytestmark = pytest.mark.skipif(not BLOCK, reason="the host has no blocked layout here")
CHANNELS = st.sampled_from([20, 28, 32, 36, 76])
SIZES = st.integers(1, 12)


def layer(net, x, kind, channels, filters):
    if kind == "depthwise":
        weights, more = noise(channels, 1, 3, 3), {"group": channels, "pads": [1] * 4}
    elif kind == "conv":
        weights, more = noise(filters, channels, 3, 3) / 9, {"pads": [1] * 4}
    else:
        weights, more = noise(filters, channels, 1, 1) / 3, {}
    return net.Conv(x, weights, noise(len(weights)), **more)


@pytest.mark.parametrize(
    ("kind", "variant"), [("product", 0), ("product", 1), ("depthwise", 0), ("conv", 0)]
)
@settings(max_examples=3)
@given(CHANNELS, CHANNELS.filter(lambda filters: filters % 8), SIZES)
def test_a_layer_with_every_kind_of_operand(kind, variant, channels, filters, size):
    channels = filters if kind == "depthwise" else channels
    net = Net()
    y = layer(
        net,
        net.input("x", noise(1, channels, 6, 6), [None, channels, None, None]),
        kind,
        channels,
        filters,
    )
    y = net.Mul(net.Sigmoid(y), net.input("s", noise(1, filters, 1, 1), [None, filters, 1, 1]))
    y = net.Add(y, net.input("r", noise(1, filters, 6, 6), [None, filters, None, None]))
    model = net.model(net.PRelu(y, noise(filters, 1, 1)))
    shapes = {"x": (channels, size, 5), "s": (filters, 1, 1), "r": (filters, size, 5)}
    later = {name: noise(2, *shape) for name, shape in shapes.items()}
    with kernel(model, net.feeds, kind, variant) as run:
        assert_agrees(run, [(f, on_host(model, f)[0]) for f in (net.feeds, later)], 2e-5)


@pytest.mark.parametrize(
    ("channels", "is_proven", "can_be_blocked"),
    [(20, True, True), (20, False, False), (22, True, False), (4, True, False)],
)
def test_both_layouts_are_offered_where_padding_is_safe(
    channels, is_proven, can_be_blocked, tmp_path
):
    net = Net()
    x = net.input("x", noise(1, channels, 6, 6), [1, channels if is_proven else None, 6, 6])
    model = net.model(layer(net, x, "product", channels, 32))
    candidates = offered(model, net.feeds, "product", tmp_path, backend_for())
    is_planar = [("algorithm", "planar") in candidate.variant for candidate in candidates]
    assert set(is_planar) == {not can_be_blocked, True}


@pytest.mark.parametrize("on_the_host", [None, "first", "middle", "last"])
def test_spare_channels_pass_between_layers_and_spoil_none(on_the_host, tmp_path):
    net = Net()
    y = first = layer(net, net.input("x", noise(1, 32, 9, 9)), "product", 32, 20)
    y = middle = layer(net, y, "depthwise", 20, 20)
    # In a spare channel this divides zero by zero.
    y = net.Div(y, net.Add(net.Abs(y), np.ones((20, 1, 1), np.float32)))
    y = last = layer(net, y, "conv", 20, 28)
    model = net.model(y)
    names = {"first": first, "middle": middle, "last": last}
    pins = {names[on_the_host]: "ort"} if on_the_host else {}
    options = {"strategy": "greedy", "estimator": "mock", "backends": "tvm", "budget": 1}
    result = collage.optimize(model, inputs=net.feeds, pin=pins, **options)
    result.save(tmp_path / "bundle")
    outputs = collage.load(tmp_path / "bundle").run(None, net.feeds)
    assert worst_error(outputs, on_host(model, net.feeds)) < 2e-5
    nodes = onnx.load(tmp_path / "bundle/model.onnx", load_external_data=False).graph.node
    ops = [node.op_type for node in nodes]
    assert ops.count("Conv") == len(pins)
    assert on_the_host == "middle" or ops.count("ReorderInput") == ops.count("ReorderOutput") == 1
