import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import ANY_VARIANT, assert_agrees, kernel, runnable_isas
from tests.nets import Net, noise, on_host

TOLERANCE = 3e-5


def convolve(x, w, *, strides, dilations, pads, group):
    """By the definition, in float64."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    axes = list(zip(x.shape[2:], w.shape[2:], strides, dilations, strict=True))
    sizes = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), len(w), *sizes))
    for taps in itertools.product(*map(range, w.shape[2:])):
        window = [
            slice(t * d, t * d + (m - 1) * s + 1, s)
            for t, m, (_, _, s, d) in zip(taps, sizes, axes, strict=True)
        ]
        patch = x[(..., *window)].reshape(len(x), group, w.shape[1], *sizes)
        weights = w[(..., *taps)].reshape(group, -1, w.shape[1])
        y += np.einsum("ngc...,gkc->ngk...", patch, weights).reshape(y.shape)
    return y


def convolve_transposed(x, w, *, strides, pads, group, output_padding):
    rank = x.ndim - 2
    axes = list(zip(x.shape[2:], w.shape[2:], strides, output_padding, strict=True))
    y = np.zeros((len(x), w.shape[1] * group, *((n - 1) * s + k + e for n, k, s, e in axes)))
    grouped = x.astype(np.float64).reshape(len(x), group, -1, *x.shape[2:])
    for taps in itertools.product(*map(range, w.shape[2:])):
        window = [
            slice(t, t + (n - 1) * s + 1, s) for t, (n, _, s, _) in zip(taps, axes, strict=True)
        ]
        weights = w[(..., *taps)].reshape(group, -1, w.shape[1])
        added = np.einsum("ngc...,gck->ngk...", grouped, weights)
        y[(..., *window)] += added.reshape(len(x), -1, *x.shape[2:])
    crop = [slice(pads[i], y.shape[2 + i] - pads[rank + i]) for i in range(rank)]
    return y[(..., *crop)]


def check(op, shape, weights, attributes, *, later, variant=0, **knobs):
    """A layer with bias, residual and activation, on the tuned shape and another."""
    define = convolve if op == "Conv" else convolve_transposed
    filters = weights.shape[0] if op == "Conv" else weights.shape[1] * attributes["group"]
    bias = noise(filters)
    cases = []
    for each in (shape, later):
        x = noise(*each)
        y = define(x, weights, **attributes) + bias.reshape(-1, *[1] * (len(each) - 2))
        residual = noise(*y.shape, seed=1)
        cases.append(({"x": x, "r": residual}, np.maximum(y + residual, -1).astype(np.float32)))
    net, open_sizes = Net(), [None] * (len(shape) - 2)
    x = net.input("x", cases[0][0]["x"], [None, shape[1], *open_sizes])
    residual = net.input("r", cases[0][0]["r"], [None, filters, *open_sizes])
    y = net.Clip(net.Add(getattr(net, op)(x, weights, bias, **attributes), residual), -1.0)
    is_product = op == "Conv" and set(weights.shape[2:]) == set(attributes["strides"]) == {1}
    label = "product" if is_product and attributes["group"] == 1 else "conv"
    with kernel(net.model(y), net.feeds, label, variant, **knobs) as run:
        assert_agrees(run, cases, TOLERANCE)


PLAIN_3X3 = {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4, "group": 1}
CHANNELS = st.sampled_from([1, 3, 5, 8, 16, 20, 32, 48])


@pytest.mark.parametrize(("taps", "stride", "group"), [((7,), 1, 1), ((4,), 2, 3), ((3, 3), 1, 1)])
def test_a_lone_filter_has_the_pixels_in_the_lanes(taps, stride, group):
    rank, weights = len(taps), noise(group, 6, *taps)
    attributes = {"strides": [stride] * rank, "dilations": [1] * rank, "pads": [2] * 2 * rank}
    shape, later = (1, 6 * group, *[40] * rank), (2, 6 * group, *[3] * (rank - 1), 2100)
    check("Conv", shape, weights, attributes | {"group": group}, later=later, algorithm="planar")


@settings(max_examples=14)
@given(st.integers(1, 3), CHANNELS, CHANNELS, st.integers(1, 30), st.integers(1, 30), ANY_VARIANT)
def test_3x3_for_any_batch_size_and_channels(batch, channels, filters, height, width, variant):
    shape, later = (batch, channels, height, width), (1, channels, width + 3, 2 * height)
    check("Conv", shape, noise(filters, channels, 3, 3), PLAIN_3X3, later=later, variant=variant)


@st.composite
def layers(draw, transposed):
    rank = draw(st.sampled_from([1, 1, 2, 2, 3]))

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    taps, strides = per_axis(1, (11, 5, 3)[rank - 1]), per_axis(1, 3)
    group = draw(st.sampled_from([1, 1, 2, 4]))
    channels, filters = draw(st.sampled_from([2, 4, 7, 16])), draw(CHANNELS)
    attributes = {"strides": strides, "group": group}
    if transposed:
        dilations = [1] * rank
        attributes["output_padding"] = [draw(st.integers(0, s - 1)) for s in strides]
        weights = noise(group * channels, filters, *taps)
    else:
        dilations = attributes["dilations"] = per_axis(1, 3)
        weights = noise(group * filters, channels, *taps)
    attributes["pads"] = [draw(st.integers(0, k - 1)) for k in taps * 2]
    least = np.multiply(taps, dilations)
    shape, later = (
        (batch, group * channels, *(least + per_axis(0, (150, 20, 6)[rank - 1])).tolist())
        for batch in (1, 2)
    )
    return shape, weights, attributes, later


@settings(max_examples=30)
@given(layers(transposed=False), ANY_VARIANT)
def test_any_rank_stride_dilation_padding_and_groups(layer, variant):
    shape, weights, attributes, later = layer
    check("Conv", shape, weights, attributes, later=later, variant=variant)


@settings(max_examples=16)
@given(layers(transposed=True), ANY_VARIANT)
def test_transposed(layer, variant):
    shape, weights, attributes, later = layer
    check("ConvTranspose", shape, weights, attributes, later=later, variant=variant)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(("tile", "late"), [("4/3,4/3", 0), ("2/3,7/3", 1), ("1/1,3/2", 1)])
def test_tilings_at_each_vector_width(isa, tile, late):
    shape, later = (2, 400, 9, 11), (1, 400, 1, 1)  # deep enough for several panels
    knobs = {"tile": tile, "late": late, "units": 5, "isa": isa}
    check("Conv", shape, noise(32, 400, 3, 3), PLAIN_3X3, later=later, **knobs)


@settings(max_examples=6)
@given(CHANNELS, CHANNELS, st.sampled_from([(900,), (7, 3, 5)]), ANY_VARIANT)
def test_pointwise_on_plain_tensors(channels, filters, sizes, variant):
    ones = [1] * len(sizes)
    attributes = {"strides": ones, "dilations": ones, "pads": [0] * 2 * len(sizes), "group": 1}
    shape, later = (1, channels, *sizes), (3, channels, *(size // 3 for size in sizes))
    check("Conv", shape, noise(filters, channels, *ones), attributes, later=later, variant=variant)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(auto_pad):
    net = Net()
    x = net.input("x", noise(1, 8, 9, 12))
    model = net.model(net.Conv(x, noise(16, 8, 4, 3), auto_pad=auto_pad, strides=[2, 2]))
    with kernel(model, net.feeds, "conv") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


def test_taps_that_only_meet_padding_are_left_out():
    net, weights = Net(), noise(8, 8, 3, 3, 3)
    model = net.model(net.Conv(net.input("x", noise(1, 8, 1, 2, 4)), weights, pads=[1] * 6))
    with kernel(model, net.feeds, "conv", tile="1/1,1/1,2/3") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


def test_activation_in_front_comes_before_the_padding():
    net = Net()
    x = net.input("x", noise(1, 12, 50))
    y = net.Conv(net.LeakyRelu(x, alpha=0.1), noise(12, 12, 7), pads=[9, 9], dilations=[3])
    model = net.model(net.Add(y, x))
    with kernel(model, net.feeds, "conv") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e37])
def test_declines_values_that_the_transforms_would_spread(odd):
    net = Net()
    model = net.model(net.Conv(net.input("x", noise(1, 8, 12, 12)), noise(8, 8, 3, 3)))
    x = net.feeds["x"].copy()
    x[0, 3, 11, 0] = odd
    with kernel(model, net.feeds, "conv", tile="4/3,4/3") as run:
        with pytest.raises(Exception, match="declined"):
            run({"x": x})
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


@pytest.mark.parametrize("sizes", [(9,), (2, 3, 3)])
def test_a_pointwise_layer_on_few_pixels_has_its_filters_in_the_lanes(sizes):
    net, weights = Net(), noise(40, 48, *[1] * len(sizes))
    x = net.input("x", noise(1, 48, *sizes), [None, 48, *[None] * len(sizes)])
    model = net.model(net.Relu(net.Conv(x, weights)))
    inputs = [net.feeds, {"x": noise(2, 48, *(3 * size for size in sizes))}]
    with kernel(model, net.feeds, "conv") as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in inputs], TOLERANCE)
