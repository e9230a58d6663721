import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import assert_agrees, kernel, runnable_isas
from tests.kernels.test_conv import convolve
from tests.nets import Net, noise

AXES = st.tuples(*(st.integers(*ends) for ends in [(1, 7), (1, 3), (1, 3), (0, 3), (0, 3)]))


def check(axes, channels, multiplier, size, isa=None):
    taps, strides, dilations, before, after = map(list, zip(*axes, strict=True))
    attributes = {"strides": strides, "dilations": dilations, "pads": before + after}
    attributes["group"] = channels
    weights, bias = noise(channels * multiplier, 1, *taps), noise(channels * multiplier)
    extents = [(k - 1) * d + 1 for k, d in zip(taps, dilations, strict=True)]

    def case(batch, *more):
        x = noise(batch, channels, *(n + m for n, m in zip(extents, more, strict=True)))
        y = convolve(x, weights, **attributes) + bias.reshape(-1, *[1] * len(axes))
        residual = noise(*y.shape, seed=1)
        return {"x": x, "r": residual}, (np.maximum(y, 0) + residual).astype(np.float32)

    cases = [case(1, *[5] * len(axes)), case(2, *[0] * (len(axes) - 1), size)]
    net = Net()
    x, r = (
        net.input(n, a, [None, a.shape[1], *[None] * len(axes)]) for n, a in cases[0][0].items()
    )
    model = net.model(net.Add(net.Relu(net.Conv(x, weights, bias, **attributes)), r))
    with kernel(model, net.feeds, "depthwise", isa=isa) as run:
        assert_agrees(run, cases, 2e-6)


@settings(max_examples=10)
@given(
    st.lists(AXES, min_size=1, max_size=3),
    st.integers(2, 5),
    st.integers(1, 2),
    st.sampled_from([0, 13, 3500]),
)
def test_any_rank_on_plain_tensors(axes, channels, multiplier, size):
    check(axes, channels, multiplier, size)


@settings(max_examples=4)
@given(st.lists(AXES, min_size=2, max_size=2), st.sampled_from([0, 13, 600]))
def test_in_the_hosts_blocks(axes, size):
    check(axes, 32, 1, size)


@pytest.mark.parametrize("size", [0, 3, 9])
def test_padding_that_is_wider_than_the_image(size):
    check([(3, 1, 1, 1, 1), (5, 2, 1, 6, 7)], 32, 1, size)


@pytest.mark.parametrize("isa", runnable_isas())
def test_a_long_filter_at_each_vector_width(isa):
    check([(31, 1, 1, 15, 15)], 6, 1, 50, isa)
