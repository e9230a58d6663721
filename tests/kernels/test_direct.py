"""Convolutions that pack nothing: pointwise ones, first layers, and those with few filters."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.kernels.families.conv_tuning import Problem
from collage.plan.machine import this_isa
from tests.kernels.harness import (
    assert_agrees,
    backend_for,
    kernel,
    offered,
    reference,
    runnable_isas,
)
from tests.nets import Net, noise, on_host

pytestmark = pytest.mark.skipif(not this_isa().block, reason="the host has no blocked layout here")
TOLERANCE = 3e-6
STRIDES = st.integers(1, 2)
TILES = st.sampled_from([(4, 3), (6, 2), (6, 4), (7, 1)])


def knobs(tile):
    return {"algorithm": "direct", "rows": tile[0], "vectors": tile[1], "block": 4 * tile[0]}


def images(net, name, channels):
    return net.input(name, noise(1, channels, 9, 9), [None, channels, None, None])


def cases(model, feeds_of):
    sizes = [(1, 1, 1), (3, 1, 2), (2, 7, 7), (1, 3, 41), (1, 30, 23)]
    return [(feeds, on_host(model, feeds)[0]) for feeds in (feeds_of(*size) for size in sizes)]


@settings(max_examples=6)
@given(st.sampled_from([16, 48, 20]), st.sampled_from([16, 80, 144]), STRIDES, TILES)
def test_pointwise_at_any_size(channels, filters, stride, tile):
    net, weights = Net(), noise(filters, channels, 1, 1) / 4
    y = net.Conv(images(net, "x", channels), weights, noise(filters), strides=[stride, 1])
    model = net.model(net.Mul(y, net.Sigmoid(y)))
    with kernel(model, net.feeds, "product", **knobs(tile)) as run:
        assert_agrees(
            run, cases(model, lambda n, *size: {"x": noise(n, channels, *size)}), TOLERANCE
        )


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("channels", [32, 20])
def test_a_gate_in_front_scales_each_image(variant, channels):
    net = Net()
    gate = net.input("gate", noise(1, channels, 1, 1), [None, channels, 1, 1])
    y = net.Conv(net.Mul(gate, images(net, "x", channels)), noise(32, channels, 1, 1))
    model = net.model(net.Add(y, images(net, "r", 32)))

    def feeds_of(batch, *size):
        gates = noise(1 if batch == 3 else batch, channels, 1, 1)
        return {"gate": gates, "x": noise(batch, channels, *size), "r": noise(batch, 32, *size)}

    with kernel(model, net.feeds, "product", variant) as run:
        assert_agrees(run, cases(model, feeds_of), TOLERANCE)


def test_an_operand_must_span_all_pixels_or_one(tmp_path):
    net = Net()
    y = net.Conv(images(net, "x", 32), noise(32, 32, 1, 1))
    model = net.model(net.Mul(y, images(net, "mask", 1)))
    columns = net.feeds | {"mask": noise(1, 1, 1, 9)}
    with kernel(model, net.feeds, "product", **knobs((6, 2))) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)
        with pytest.raises(Exception, match="declined"):
            run(columns)
    variants = [
        dict(c.variant) for c in offered(model, columns, "product", tmp_path, backend_for())
    ]
    assert variants and all(variant["algorithm"] != "direct" for variant in variants)


@settings(max_examples=10)
@given(
    st.sampled_from([1, 3, 4]),
    st.sampled_from([16, 20, 80]),
    st.tuples(st.integers(1, 7), st.integers(2, 7)),
    st.tuples(STRIDES, st.integers(1, 4)),
    st.tuples(STRIDES, STRIDES),
    TILES,
)
def test_a_first_layer(channels, filters, taps, strides, dilations, tile):
    net, weights = Net(), noise(filters, channels, *taps)
    tall, wide = (count * dilation for count, dilation in zip(taps, dilations, strict=True))
    pads = [tall // 2, wide - 1, tall // 2, 1]
    x = images(net, "x", channels)
    y = net.Conv(x, weights, noise(filters), strides=strides, dilations=dilations, pads=pads)
    model = net.model(net.HardSwish(y))
    with kernel(model, net.feeds, "conv", **knobs(tile)) as run:
        assert_agrees(
            run, cases(model, lambda n, *size: {"x": noise(n, channels, *size)}), TOLERANCE
        )


def test_an_infinity_in_a_first_layer_stays_in_its_window():
    net = Net()
    model = net.model(net.Conv(images(net, "x", 3), noise(16, 3, 3, 3), pads=[1] * 4))
    net.feeds["x"][0, 1, 0, 8] = np.inf
    with kernel(model, net.feeds, "conv", **knobs((6, 2))) as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


@contextmanager
def over_blocks(model, feeds, **own):
    """Also where it is not worth offering."""
    with (
        patch.object(Problem, "gains_by_winograd", False),
        kernel(model, feeds, "conv", blocked=1, **own) as run,
    ):
        yield run


@pytest.mark.parametrize(
    ("filters", "stride", "position"), [(32, 2, [1]), (32, 1, []), (64, 2, [])]
)
def test_it_is_offered_where_winograd_saves_little(filters, stride, position, tmp_path):
    net = Net()
    y = net.Conv(images(net, "x", 32), noise(filters, 32, 3, 3), strides=[stride] * 2)
    candidates = offered(net.model(y), net.feeds, "conv", tmp_path, backend_for())
    algorithms = [dict(candidate.variant)["algorithm"] for candidate in candidates]
    assert [i for i, name in enumerate(algorithms) if name == "direct"] == position


def joined_images(net, channels):
    """One image, or a Concat that may cut blocks, and a function that makes their feeds."""
    names = [f"x{number}" for number in range(len(channels))]
    pieces = [images(net, name, count) for name, count in zip(names, channels, strict=True)]

    def feeds_of(batch, *size):
        return {name: noise(batch, n, *size) for name, n in zip(names, channels, strict=True)}

    return net.Concat(*pieces, axis=1) if pieces[1:] else pieces[0], feeds_of


@settings(max_examples=12)
@given(
    st.sampled_from([(16,), (12,), (40,), (24, 24), (20, 16, 12)]),
    st.sampled_from([12, 16, 24, 48]),
    st.tuples(st.integers(1, 4), st.integers(2, 5)),
    st.tuples(STRIDES, st.integers(1, 3)),
    st.tuples(STRIDES, STRIDES),
    TILES,
)
def test_few_filters_over_blocks(channels, filters, taps, strides, dilations, tile):
    net, weights = Net(), noise(filters, sum(channels), *taps) / 8
    tall, wide = (count * dilation for count, dilation in zip(taps, dilations, strict=True))
    pads = [tall // 2, wide - 1, tall // 2, 1]
    x, feeds_of = joined_images(net, channels)
    y = net.Conv(x, weights, noise(filters), strides=strides, dilations=dilations, pads=pads)
    model = net.model(net.Relu(y))
    with over_blocks(model, net.feeds, **knobs(tile)) as run:
        assert_agrees(run, cases(model, feeds_of), TOLERANCE)


@settings(max_examples=12)
@given(
    st.sampled_from([(32,), (24, 20)]),
    st.sampled_from([1, 3]),
    st.tuples(st.integers(2, 5), st.integers(2, 5)),
    st.tuples(STRIDES, STRIDES),
    st.booleans(),
    st.sampled_from(runnable_isas()),
)
def test_a_last_layer_leaves_the_blocks(channels, filters, taps, strides, is_transposed, isa):
    net, weights = Net(), noise(filters, sum(channels), *taps) / 8
    x, feeds_of = joined_images(net, channels)
    if is_transposed:
        pads = [taps[0] - 1, 0, 0, taps[1] - 1]
        y = net.ConvTranspose(x, weights.swapaxes(0, 1), noise(filters), strides=strides, pads=pads)
    else:
        y = net.Conv(x, weights, noise(filters), strides=strides, auto_pad="SAME_UPPER")
    model = net.model(net.Mul(y, net.Sigmoid(y)))
    with (
        patch("collage.kernels.families.conv.follows_convolution", return_value=True),
        kernel(model, net.feeds, "conv", isa=isa, algorithm="direct", blocked=2) as run,
    ):
        assert_agrees(run, cases(model, feeds_of), TOLERANCE)


@settings(max_examples=10)
@given(
    st.sampled_from([(32,), (24, 20)]),
    st.sampled_from([12, 24, 48]),
    st.sampled_from([(2, 2), (1, 2), (3, 2), (4, 4)]),
    st.sampled_from(runnable_isas()),
)
def test_an_upsampling_writes_squares_in_blocks(channels, filters, strides, isa):
    net, weights = Net(), noise(sum(channels), filters, *strides) / 8
    x, images_of = joined_images(net, channels)

    def feeds_of(batch, *size):
        return images_of(batch, *size) | {"r": noise(batch, filters, *np.multiply(size, strides))}

    batch, _, *size = net.feeds["x0"].shape
    residual = net.input("r", feeds_of(batch, *size)["r"], [None, filters, None, None])
    y = net.ConvTranspose(x, weights, noise(filters), strides=strides)
    model = net.model(net.Relu(net.Add(y, residual)))
    with over_blocks(model, net.feeds, isa=isa, algorithm="direct") as run:
        assert_agrees(run, cases(model, feeds_of), TOLERANCE)


@pytest.mark.parametrize("isa", runnable_isas())
def test_few_filters_read_slices_and_repeated_pixels_in_runs(isa):
    net = Net()
    coarse = net.input("coarse", noise(1, 24, 5, 5), [None, 24, None, None])
    fine = net.input("fine", noise(1, 48, 10, 10), [None, 48, None, None])
    scales, mode = np.array([1, 1, 2, 2], "f"), {"coordinate_transformation_mode": "asymmetric"}
    larger = net.Resize(coarse, "", scales, nearest_mode="floor", **mode)
    x = net.Concat(larger, net.Slice(fine, [16], [36], [1]), axis=1)
    model = net.model(net.Conv(x, noise(24, 44, 3, 3) / 8, pads=[1] * 4))
    sizes = [(1, 1, 1), (2, 4, 7), (1, 20, 75)]
    later = [
        {"coarse": noise(n, 24, h, w), "fine": noise(n, 48, 2 * h, 2 * w)} for n, h, w in sizes
    ]
    with over_blocks(model, net.feeds, isa=isa, algorithm="direct") as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in later], TOLERANCE)


def test_an_infinity_under_few_filters_stays_in_its_window():
    net = Net()
    model = net.model(net.Conv(images(net, "x", 24), noise(24, 24, 3, 3), pads=[1] * 4))
    net.feeds["x"][0, 23, 0, 8] = np.inf
    with over_blocks(model, net.feeds, **knobs((6, 2))) as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)
