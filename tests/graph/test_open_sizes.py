import random

import numpy as np
import pytest
from onnx import TensorProto, helper

from collage.graph.prepare import open_model, prepare
from tests.graph.test_rewrites import rewritten, size
from tests.nets import Net, noise


def masked(net):
    x = net.input("x", noise(2, 4, 5), [None, 4, None])
    return x, net.input("mask", noise(2, 1, 5), [None, 1, None])


def calls(*sizes):
    return [{"x": noise(b, 4, n), "mask": noise(mask_b, 1, m)} for b, n, mask_b, m in sizes]


# Either input may be the one that is broadcast.
CALLS = calls((2, 5, 2, 5), (1, 1, 3, 6), (3, 6, 1, 1), (1, 7, 2, 1), (2, 1, 1, 3))


def filled(net, sizes, value):
    return net.ConstantOfShape(sizes, value=helper.make_tensor("", TensorProto.FLOAT, [1], [value]))


def test_layers_that_keep_their_sizes_ask_for_them_once(tmp_path):
    net = Net()
    x, mask = masked(net)
    for _ in range(4):
        x = net.Conv(net.Pad(net.Mul(x, mask), [0, 0, 2, 0, 0, 2]), noise(4, 4, 3), dilations=[2])
        x = net.Tanh(net.Mul(x, filled(net, net.Shape(x), 0.5)))
    assert rewritten(net.model(x), CALLS, tmp_path).count("Shape") == 1


def test_zeros_are_added_only_where_they_may_widen_the_result(tmp_path):
    net = Net()
    x, mask = masked(net)
    both = net.Mul(x, mask)
    same, wider = (net.Add(filled(net, net.Shape(a), 0), b) for a, b in [(x, both), (both, x)])
    ones = net.Add(x, filled(net, net.Shape(x), 1))
    model = net.model(*map(net.Tanh, (same, wider, ones)))
    assert rewritten(model, CALLS, tmp_path).count("Add") == 2


def test_a_reshape_to_an_open_size_of_zero_keeps_the_axis(tmp_path):
    net = Net()
    x, mask = masked(net)
    y = net.Reshape(x, net.Concat([0, 0], size(net, mask, 2), axis=0))
    model = net.model(*(net.Neg(size(net, own, 2)) for own in (mask, y)))
    rewritten(model, calls((2, 5, 2, 5), (2, 5, 2, 0)), tmp_path)


def test_indices_that_are_found_twice_are_found_once(tmp_path):
    net = Net()
    x, _ = masked(net)
    is_positive = net.Greater(x, 0.0)
    picked = (net.GatherND(x, net.Transpose(net.NonZero(is_positive))) for _ in range(2))
    assert rewritten(net.model(net.Mul(*picked)), CALLS, tmp_path).count("NonZero") == 1


@pytest.mark.parametrize(
    ("layer", "is_idle"),
    [
        (lambda net, x: net.Resize(x, "", "", net.Shape(x), mode="linear"), True),
        (lambda net, x: net.Resize(x, "", np.float32([1, 1, 1.1]), mode="linear"), False),
        (lambda net, x: net.Pad(x, [0] * 6, mode="edge"), True),
        (lambda net, x: net.Pad(x, [0, 1, 0, 0, -1, 0]), False),
        (lambda net, x: net.Tile(x, [1, 1, 1]), True),
        (lambda net, x: net.Tile(x, [1, 1, 2]), False),
        (lambda net, x: net.Concat(x, axis=1), True),
    ],
)
def test_a_move_that_moves_nothing_goes(layer, is_idle, tmp_path):
    net = Net()
    model = net.model(net.Tanh(layer(net, masked(net)[0])))
    assert (rewritten(model, CALLS, tmp_path) == ["Tanh"]) == is_idle


# Each takes two tensors of [batch, channels, length].
KEEPING = [
    lambda net, x, y: net.Mul(x, y),
    lambda net, x, y: net.Where(net.Less(x, 0.0), y, x),
    lambda net, x, y: net.Expand(x, net.Shape(y)),
    lambda net, x, y: net.Add(x, filled(net, net.Shape(y), 0)),
    lambda net, x, y: net.MatMul(
        net.ReduceMean(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), [2]),
        net.ReduceMax(y, [1]),
    ),
    lambda net, x, y: net.Conv(net.ReduceMean(x, [1]), noise(4, 1, 3), pads=[2, 0]),
    lambda net, x, y: net.Reshape(x, net.Concat(size(net, x, 0), [-1], size(net, x, 2), axis=0)),
    lambda net, x, y: net.Mul(
        x, net.Cast(net.Range(0, net.Gather(net.Shape(y), 2), 1), to=TensorProto.FLOAT)
    ),
]
CHANGING = [
    lambda net, x, y: net.Conv(net.ReduceMean(x, [1]), noise(4, 1, 3), pads=[2, 1]),
    lambda net, x, y: net.Conv(net.ReduceMean(x, [1]), noise(4, 1, 3), pads=[1, 1], strides=[2]),
    lambda net, x, y: net.Slice(x, [0], size(net, y, 0), [-1]),
    lambda net, x, y: net.Reshape(x, [0, -1]),
    lambda net, x, y: net.Reshape(x, net.Concat([-1], size(net, x, 2), axis=0)),
    lambda net, x, y: net.Range(1, net.Gather(net.Shape(y), 2), 1),
]


@pytest.mark.parametrize("seed", range(20))
def test_sizes_stay_right_through_random_layers(seed, tmp_path):
    """The first call has equal sizes everywhere, so the check on a sample cannot hide a fault."""
    net, rng = Net(), random.Random(seed)
    values = [*masked(net)]
    for _ in range(8):
        values.append(net.Tanh(rng.choice(KEEPING)(net, *rng.choices(values, k=2))))
    ends = [layer(net, *rng.choices(values, k=2)) for layer in CHANGING]
    model = net.model(values[-1], *(net.Neg(net.Shape(value)) for value in (*values, *ends)))
    assert rewritten(model, CALLS, tmp_path).count("Shape") < len(values) + len(ends)


def test_a_resize_to_stated_sizes_keeps_its_channels_though_the_batch_is_open(tmp_path):
    net = Net()
    x, _ = masked(net)
    y = net.Resize(x, "", "", net.Concat(net.Shape(x, end=2), [9], axis=0))
    opened = open_model(net.model(net.Concat(y, y, axis=1)), tmp_path)
    graph = prepare(opened, CALLS, threads=1, freeze=False, rewrite=True)
    assert graph.nodes[-1].outputs[0].dims == (None, 8, 9)
