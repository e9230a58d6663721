"""Transposes, reshapes, slices, resizes and joins, folded into chains and products."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.graph.region import Region
from tests.kernels.harness import assert_agrees, backend_for, kernel, runnable_isas
from tests.nets import Net, graph_of, noise, on_host

FAR = np.iinfo(np.int64).max


def check(net, output, label, *later, tolerance=3e-6):
    model = net.model(output)
    with kernel(model, net.feeds, label) as run:
        assert_agrees(run, [(f, on_host(model, f)[0]) for f in (net.feeds, *later)], tolerance)


def doubled(net, x, scales, **attributes):
    return net.Resize(x, "", np.array(scales, np.float32), **attributes)


@settings(max_examples=12)
@given(
    st.permutations(range(3)),
    st.integers(0, 2),
    st.sampled_from([(1, FAR, 1), (0, -1, 2), (-4, 40, 1), (-FAR, 3, 3)]),
    st.lists(st.integers(1, 3), min_size=3, max_size=3),
    st.integers(-3, 2),
    st.lists(st.integers(2, 40), min_size=3, max_size=3),
)
def test_any_view_in_front_of_a_chain(order, axis, bounds, scales, joined, sizes):
    net = Net()
    x, y = (net.input(name, noise(5, 6, 19, seed=ord(name)), [None] * 3) for name in "xy")
    start, end, step = ([bound] for bound in bounds)
    parts = [
        doubled(net, net.Slice(net.Transpose(part, perm=order), start, end, [axis], step), scales)
        for part in (x, y)
    ]
    later = {"x": noise(*sizes), "y": noise(*sizes, seed=1)}
    check(net, net.Tanh(net.Concat(*parts, axis=joined)), "chain", later)


def test_a_gate_on_two_halves_of_long_rows():
    net = Net()
    x = net.input("x", noise(1, 8, 30), [None, 8, None])
    first, second = (net.Slice(x, [n], [n + 4], [1]) for n in (0, 4))
    check(net, net.Mul(net.Tanh(first), net.Sigmoid(second)), "chain", {"x": noise(2, 8, 20_011)})


def test_views_broadcast_and_may_be_empty():
    net = Net()
    x, y = net.input("x", noise(3, 4, 9), [None] * 3), net.input("y", noise(3, 4, 2), [None] * 3)
    scale = net.Transpose(net.input("s", noise(1, 4), [1, None]))
    empty = {"x": noise(3, 1, 0), "y": noise(3, 1, 17), "s": noise(1, 5)}
    check(net, net.Mul(net.Concat(x, y, axis=-1), scale), "chain", empty)


def test_a_normalisation_between_transposes():
    net = Net()
    x = net.Transpose(net.input("x", noise(1, 21, 9), [None, 21, None]), perm=[0, 2, 1])
    y = net.Transpose(net.LayerNormalization(x, noise(21), noise(21, seed=1)), perm=[0, 2, 1])
    check(net, y, "chain", {"x": noise(2, 21, 700)})


@pytest.mark.parametrize("order", [[0, 2, 3, 1], [0, 1, 3, 2]])
def test_rows_that_are_columns_of_the_input_come_in_bands(order):
    """Bands end at a task's edge, at the end of an axis, and in long rows at a piece's."""
    net = Net()
    x = net.Transpose(net.input("x", noise(1, 5, 3, 20), [None] * 4), perm=order)
    y = net.Mul(net.Tanh(x), net.input("y", noise(1, 1, 1, 1), [None, None, None, 1]))
    shapes = [(2, 9, 7, 45), (1, 1100, 2, 17), (1, 2, 1100, 33), (2, 3, 1, 1), (1, 4, 2, 0)]
    later = [{"x": noise(*shape), "y": noise(1, 1, 1, 1)} for shape in shapes]
    check(net, y, "chain", *later, {"x": noise(1, 9, 9, 1), "y": noise(2, 1, 37, 1)})


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("order", [[0, 3, 1, 2], [0, 1, 3, 2], [1, 3, 0, 2]])
def test_rows_that_are_columns_of_the_output_go_in_bands(order, isa):
    net = Net()
    x = net.input("x", noise(1, 5, 3, 20), [None] * 4)
    model = net.model(net.Transpose(net.Neg(x), perm=order))
    shapes = [(2, 9, 45, 7), (1, 2, 17, 1100), (3, 2, 1100, 33), (2, 3, 1, 1), (1, 4, 0, 2)]
    cases = [({"x": noise(*shape)}, -noise(*shape).transpose(order)) for shape in shapes]
    with kernel(model, net.feeds, "chain", isa=isa) as run:
        assert_agrees(run, cases, 0)


def test_a_resize_alone_in_its_older_form():
    net = Net()
    x = net.input("x", noise(1, 3, 5, 7), [None] * 4)
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check(net, doubled(net, x, [1, 1, 2, 3], **floor), "chain", tolerance=0)


@pytest.mark.parametrize(
    "move",
    [
        lambda net, x: doubled(net, x, [1, 2], mode="linear"),
        lambda net, x: doubled(net, x, [1, 1.5]),
        lambda net, x: doubled(net, x, [1, 2], coordinate_transformation_mode="align_corners"),
        lambda net, x: net.Slice(x, [-1], [0], [1], [-1]),
    ],
)
def test_other_moves_are_not_offered(move, tmp_path):
    net = Net()
    graph = graph_of(net.model(move(net, net.input("x", noise(4, 6)))), net.feeds, tmp_path)
    assert not list(backend_for().rule().offers(Region.whole(graph)))


def heads(label, order):
    net = Net()
    x = net.input("x", noise(1, 9, 48), [None, None, 48])
    y = net.Relu(net.MatMul(x, noise(48, 48)) if label == "product" else x)
    shape = net.input("shape", np.array([0, -1, 3, 16]))
    return net, net.Transpose(net.Reshape(y, shape), perm=order)


@pytest.mark.parametrize("label", ["product", "chain"])
@pytest.mark.parametrize("order", [[0, 2, 1, 3], [0, 2, 3, 1]])
def test_heads_are_stored_where_they_go(label, order):
    check(*heads(label, order), label, {"x": noise(2, 77, 48), "shape": np.array([2, 77, -1, 16])})


def test_declines_a_reshape_that_cuts_elsewhere():
    net, y = heads("product", [0, 2, 1, 3])
    with kernel(net.model(y), net.feeds, "product") as run:
        for shape in ([1, 9, 6, 8], [9, 1, 3, 16], [-1, -1, 3, 16]):
            with pytest.raises(Exception, match="declined"):
                run(net.feeds | {"shape": np.array(shape)})


def test_a_product_of_odd_width_is_stored_transposed():
    net = Net()
    x = net.input("x", noise(2, 9, 20), [None, None, 20])
    y = net.Transpose(net.MatMul(x, noise(20, 37)), perm=[0, 2, 1])
    check(net, y, "product", {"x": noise(3, 130, 20)})
