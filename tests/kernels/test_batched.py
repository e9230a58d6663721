import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from tests.bundle.test_plain_path import KERNELS
from tests.kernels.harness import assert_agrees, kernel, reference, refusal, runnable_isas
from tests.nets import Net, noise

SIZES = st.tuples(st.integers(1, 3), st.integers(1, 110), st.integers(1, 300), st.integers(1, 70))


def feeds_of(batch, rows, depth, columns, order, heads=3):
    right = noise(batch, heads, depth, columns).transpose(np.argsort(order))
    return {"x": noise(batch, rows, 3, depth), "y": right.copy(), "bias": noise(rows, columns)}


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@settings(max_examples=2)
@given(st.lists(SIZES, min_size=6, max_size=6))
def test_all_sizes_are_the_calls_own(order, isa, sizes):
    net = Net()
    x, y, bias = (net.input(n, a, [None] * a.ndim) for n, a in feeds_of(2, 9, 8, 7, order).items())
    product = net.MatMul(net.Transpose(x, perm=[0, 2, 1, 3]), net.Transpose(y, perm=order))
    model = net.model(net.Add(net.Mul(product, 0.1), bias))
    inputs = [feeds_of(*own, order, heads=3 - i % 2 * 2) for i, own in enumerate(sizes)]
    with kernel(model, net.feeds, "attention", isa=isa) as run:
        assert_agrees(run, [(feeds, reference(model, feeds)) for feeds in inputs], 2e-6)


def test_rows_whose_elements_lie_apart_are_refused(tmp_path):
    net = Net()
    x = net.input("x", noise(2, 8, 8))
    model = net.model(net.MatMul(net.Transpose(x, perm=[0, 2, 1]), x))
    assert "side by side" in refusal(model, net.feeds, "attention", tmp_path)


def labels_of_products(net, output):
    plan = collage.partition(net.model(output), inputs=net.feeds, **KERNELS)
    return [r.label for r in plan.regions if any(n.startswith("matmul") for n in r.nodes)]


def test_attention_with_relative_positions_in_its_values_is_taken_in_parts():
    net = Net()
    q, k, v = (net.input(name, noise(1, 2, 20, 16)) for name in "qkv")
    weights = net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])))
    y = net.Add(net.MatMul(weights, v), net.MatMul(weights, noise(1, 1, 20, 16)))
    assert labels_of_products(net, y) == ["attention"] * 3


def test_attention_in_windows_with_a_relative_bias_is_one_kernel():
    net = Net()
    q, k, v = (net.input(name, noise(4, 3, 49, 32, seed=ord(name)) / 3) for name in "qkv")
    scores = net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), noise(1, 3, 49, 49))
    shifted = np.where(noise(4, 1, 49, 49) > 1, np.float32(-100), np.float32(0))
    model = net.model(net.MatMul(net.Softmax(net.Add(scores, shifted)), v))
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], 2e-6)
