import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.graph.region import Region
from tests.kernels.harness import (
    ANY_VARIANT,
    assert_agrees,
    backend_for,
    emulated,
    kernel,
    refusal,
    runnable_isas,
)
from tests.nets import Net, graph_of, noise, on_host

SAME = {"pads": [1] * 4}


def block(channels=24, wide=96, taps=(3, 3), residual=False, size=40, **window):
    """Without a `window`, it has no depthwise layer."""
    net = Net()
    x = net.input("x", noise(1, channels, size, size), [None, channels, None, None])
    y = net.HardSwish(net.Conv(x, noise(wide, channels, 1, 1) / 5, noise(wide)))
    if window:
        y = net.Conv(y, noise(wide, 1, *taps) / 3, noise(wide, seed=1), group=wide, **window)
        y = net.Clip(y, 0.0, 6.0)
    y = net.Conv(y, noise(channels, wide, 1, 1) / 9, noise(channels))
    return net, net.Add(y, x) if residual else y


def assert_right(net, output, shapes, **options):
    model, channels = net.model(output), net.feeds["x"].shape[1]
    inputs = [net.feeds, *({"x": noise(batch, channels, *sizes)} for batch, *sizes in shapes)]
    with kernel(model, net.feeds, "bottleneck", **options) as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in inputs], 3e-6)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("window", [SAME, {}])
def test_a_residual_block_at_other_sizes(window, isa):
    shapes = [(3, 7, 5), (1, 1, 1), (2, 70, 33), (1, 2, 101)]
    assert_right(*block(residual=True, **window), shapes, isa=isa)


@settings(max_examples=6)
@given(
    st.sampled_from([(3, 3), (5, 5), (1, 3), (2, 4)]),
    st.tuples(st.integers(1, 3), st.integers(1, 2)),
    st.sampled_from(
        [{"pads": [0, 1, 2, 0], "dilations": [2, 1]}, SAME, {"auto_pad": "SAME_UPPER"}]
    ),
    st.sampled_from([(20, 100), (16, 88), (32, 112)]),
    ANY_VARIANT,
)
def test_any_window_and_spare_channels(taps, strides, padding, channels, variant):
    built = block(*channels, taps, strides=strides, **padding)
    assert_right(*built, [(3, 11, 9), (1, 67, 30)], variant=variant)


def test_wider_vectors(monkeypatch):
    assert_right(*block(**SAME), [(2, 9, 31)], isa=emulated("avx512", monkeypatch))


def test_a_nan_stays_in_its_window():
    net, y = block(**SAME)
    feeds = {"x": noise(1, 24, 20, 20)}
    feeds["x"][0, 5, 9, 9] = np.nan
    with kernel(net.model(y), net.feeds, "bottleneck") as run:
        assert np.argwhere(np.isnan(run(feeds))[0, 0]).tolist() == [
            [row, column] for row in (8, 9, 10) for column in (8, 9, 10)
        ]


def test_a_wide_image_that_others_read_is_stored(tmp_path):
    net, y = block(**SAME)
    model = net.model(net.Mul(y, net.ReduceMean("hardswish1")))
    graph = graph_of(model, net.feeds, tmp_path)
    assert "bottleneck" not in {o.label for o in backend_for().rule().offers(Region.whole(graph))}
    assert "share values" in refusal(model, net.feeds, "bottleneck", tmp_path)
