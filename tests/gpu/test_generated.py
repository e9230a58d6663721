"""The generated kernels that go between the layers, and cuDNN's pools and softmax."""

import numpy as np
import pytest

from tests.gpu.harness import check, weights
from tests.nets import Net, noise


def ints(*values):
    return np.array(values, np.int64)


def test_every_element_wise_op():
    net = Net()
    x, y = net.input("x", 3 * noise(3, 5, 6)), net.input("y", noise(5, 1))
    unary = """Abs Floor Ceil Exp Tanh Erf Sin Cos Gelu Neg Reciprocal Relu LeakyRelu Sigmoid
        HardSigmoid HardSwish Softplus Mish"""
    results = [getattr(net, op)(x) for op in unary.split()]
    results += [
        getattr(net, op)(x, y) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")
    ]
    results += [net.Log(net.Sqrt(net.Abs(x))), net.Pow(x, 3.0), net.Clip(x, -1.0, 2.0)]
    check(net, results)


@pytest.mark.parametrize("columns", [1, 7, 96, 770, 5000])
def test_normalisations_and_softmax(columns):
    net = Net()
    x, y = net.input("x", noise(3, 2, columns)), net.input("y", noise(2, columns, seed=1))
    normalised = net.LayerNormalization(net.Add(x, y), noise(columns), noise(columns, seed=2))
    check(net, [normalised, net.Softmax(net.Mul(x, 9.0))], labels=["chain"] * 2)


@pytest.mark.parametrize(("axes", "keepdims"), [((1,), 0), ((-1,), 1), ((0, 1), 1), ((0, 1, 2), 0)])
def test_reductions(axes, keepdims):
    net = Net()
    x = net.input("x", noise(3, 37, 10) + 1)
    ops = net.ReduceMean, net.ReduceSum, net.ReduceMax
    check(net, [op(x, ints(*axes), keepdims=keepdims) for op in ops])


def test_moves_are_read_through():
    net = Net()
    x = net.input("x", noise(4, 6, 8))
    left, right = net.Split(net.Transpose(x, perm=[1, 0, 2]), axis=2, num_outputs=2, out=["l", "r"])
    backwards = net.Slice(right, ints(-1), ints(-100), ints(0), ints(-1))
    picked = net.Expand(
        net.Unsqueeze(net.Gather(net.input("y", noise(4, 3)), ints(-2)[0], axis=1), ints(0)),
        ints(6, 4, 4),
    )
    check(net, net.Add(net.Mul(left, backwards), picked), labels=["chain"])


def test_whole_numbers_are_moved_exactly():
    net = Net()
    x = net.input("x", (2**60 + np.arange(24)).reshape(2, 3, 4))
    check(net, [net.Transpose(x), net.Concat(x, x, axis=1), net.Gather(x, ints(2, -3), axis=1)])


def test_masks():
    net = Net()
    mask, x = net.input("mask", ints([1, 0, 2**40, 0], [0, 0, -1, 1])), net.input("x", noise(2, 4))
    kept = net.And(net.Cast(mask, to=9), net.Not(net.Greater(x, 0.5)))
    either = net.Or(net.Equal(mask, ints(0)), net.LessOrEqual(x, net.Neg(x)))
    check(net, [net.Where(kept, x, float(np.finfo(np.float32).min)), either, net.Cast(mask, to=1)])


def test_embeddings():
    net = Net()
    ids = net.input("ids", np.array([[0, 49, -1], [7, 7, -50]], np.int32))
    check(net, net.Gather(noise(50, 24), ids), labels=["gather"])


@pytest.mark.parametrize(
    ("backend", "attributes"),
    [
        *((name, {"strides": [2, 2], "pads": [1] * 4}) for name in ("nvrtc", "cudnn")),
        ("nvrtc", {"strides": [2, 2], "pads": [0, 1, 1, 0], "ceil_mode": 1}),
        ("nvrtc", {"dilations": [2, 1], "pads": [1, 1, 0, 1]}),
    ],
)
def test_pools(backend, attributes):
    net = Net()
    x, attributes = net.input("x", noise(2, 6, 9, 8) - 1), {"kernel_shape": [3, 2], **attributes}
    means = [net.AveragePool(x, count_include_pad=own, **attributes) for own in (0, 1)]
    check(net, [net.MaxPool(x, **attributes), *means], backend, labels=["pool"] * 3)


@pytest.mark.parametrize("backend", ["nvrtc", "cudnn"])
def test_images_are_joined_pooled_and_classified(backend):
    net = Net()
    x = net.input("x", noise(2, 4, 5, 6))
    joined = net.Concat(net.MaxPool(x, kernel_shape=[1, 1]), x, noise(2, 3, 5, 6), axis=1)
    pooled = net.Add(net.GlobalAveragePool(joined), net.GlobalMaxPool(joined))
    check(net, [net.Softmax(net.Flatten(pooled)), net.Flatten(joined)], backend)


def attention(net, queries, keys, size, mask=None, *, zeroes_nan=False):
    def heads(name, length, order):
        return net.Transpose(net.input(name, noise(2, length, 2, size, seed=ord(name))), perm=order)

    scores = net.MatMul(
        net.Mul(heads("q", queries, [0, 2, 1, 3]), 0.5), heads("k", keys, [0, 2, 3, 1])
    )
    scores = net.Div(scores, size**0.5 / 4)
    attended = net.Softmax(scores if mask is None else net.Add(scores, net.input("mask", mask)))
    attended = net.Where(net.IsNaN(attended), 0.0, attended) if zeroes_nan else attended
    return net.Transpose(net.MatMul(attended, heads("v", keys, [0, 2, 1, 3])), perm=[0, 2, 1, 3])


@pytest.mark.parametrize("rung", ["", "fp16", "bf16"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(70, 140, 32), (3, 5, 16), (16, 64, 64)])
def test_attention(queries, keys, size, rung):
    net, mask = Net(), np.zeros((2, 1, 1, keys), np.float32)
    mask[0, ..., : keys // 2], mask[1, ..., -2:] = -np.inf, np.finfo(np.float32).min
    check(net, attention(net, queries, keys, size, mask), rung=rung, labels=["attention"])


def test_a_query_that_may_see_nothing_gives_zeros_where_the_model_says_so():
    net, mask = Net(), np.zeros((4, 6), np.float32)
    mask[1] = -np.inf
    check(net, attention(net, 4, 6, 16, mask, zeroes_nan=True), labels=["attention"])


def test_a_chain_between_rungs_reads_and_writes_their_type():
    net = Net()
    y = net.MatMul(net.input("x", noise(5, 32)), weights(32, 32))
    normalised = net.LayerNormalization(y, noise(32))
    check(net, [net.MatMul(normalised, weights(32, 8)), normalised], rung="fp16")
