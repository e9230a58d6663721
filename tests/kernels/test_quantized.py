import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.graph.region import Region
from tests.kernels.harness import assert_agrees, backend_for, kernel, runnable_isas
from tests.kernels.test_conv import convolve
from tests.nets import Net, graph_of


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def check(channels, filters, taps, stride, size, *, qdq, isa=None):
    weights, bias = (
        codes(np.int8, filters, channels, taps, taps),
        codes(np.int16, filters).astype("i4"),
    )
    x_scale, x_zero, y_scale, y_zero = (
        np.float32(0.02),
        np.uint8(114),
        np.float32(0.3),
        np.uint8(90),
    )
    w_scale = np.linspace(0.002, 0.01, filters, dtype=np.float32)
    attributes = {"strides": [stride] * 2, "dilations": [1, 1], "pads": [taps // 2] * 4, "group": 1}
    net = Net()
    x = net.input("x", codes(np.uint8, 1, channels, 8, 8), [None, channels, None, None])
    w_zero = np.zeros(filters, np.int8)
    if qdq:
        y = net.Conv(
            net.DequantizeLinear(x, x_scale, x_zero),
            net.DequantizeLinear(weights, w_scale, w_zero, axis=0),
            net.DequantizeLinear(bias, x_scale * w_scale, axis=0),
            **attributes,
        )
        y = net.QuantizeLinear(y, y_scale, y_zero)
    else:
        operands = x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero, bias
        y = net.QLinearConv(*operands, **attributes)
    cases = []
    for data in (net.feeds["x"], codes(np.uint8, 2, channels, size, size + 5)):
        sums = convolve(data - np.float64(x_zero), weights, **attributes) + bias[:, None, None]
        steps = sums.astype(np.float32) * (x_scale * w_scale / y_scale)[:, None, None]
        cases.append(({"x": data}, np.clip(np.rint(steps) + y_zero, 0, 255).astype(np.uint8)))
    with kernel(net.model(y), net.feeds, "quantized", isa=isa) as run:
        assert_agrees(run, cases, 0)


@settings(max_examples=10)
@given(
    st.sampled_from([32, 64, 96]),
    st.sampled_from([16, 48]),
    st.sampled_from([1, 2, 3, 3, 5]),
    st.integers(1, 2),
    st.integers(1, 25),
    st.booleans(),
)
def test_every_output_is_exact(channels, filters, taps, stride, size, qdq):
    check(channels, filters, taps, stride, size, qdq=qdq)


@pytest.mark.parametrize("isa", runnable_isas())
def test_a_deep_layer_at_each_vector_width(isa):
    check(1408, 16, 3, 1, 3, qdq=True, isa=isa)


def test_groups_that_share_a_dequantizer_are_each_offered_whole(tmp_path):
    net, scale, zero = Net(), np.float32(0.1), np.uint8(7)
    x = net.DequantizeLinear(net.input("x", codes(np.uint8, 1, 32, 6, 6)), scale, zero)
    weights = net.DequantizeLinear(codes(np.int8, 16, 32, 3, 3), scale, np.int8(0))
    outputs = [net.QuantizeLinear(net.Conv(x, weights, pads=[n] * 4), scale, zero) for n in (0, 1)]
    graph = graph_of(net.model(*outputs), net.feeds, tmp_path)
    offers = [o for o in backend_for().rule().offers(Region.whole(graph)) if o.label == "quantized"]
    assert sorted(index for offer in offers for index in offer.region.indices) == list(range(8))
