"""The generated kernels that go between the layers, and cuDNN's pools and softmax."""

import numpy as np
import pytest

from collage.gpu.uniform import uniform_axes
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


def test_a_reshape_that_no_view_stands_for_is_read_from_a_copy():
    net = Net()
    joined = net.Reshape(net.Transpose(net.input("x", noise(3, 4, 5)), perm=[0, 2, 1]), ints(3, 20))
    check(net, net.Relu(net.Transpose(joined)), labels=["chain"])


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


@pytest.mark.parametrize(
    ("given", "attributes"),
    [
        (np.float32([1, 1, 2, 2]), {"coordinate_transformation_mode": "asymmetric"}),
        (np.float32([1, 1, 1.1, 0.6]), {"nearest_mode": "ceil"}),
        (np.float32([1, 1, 1.05, 3]), {"mode": "linear"}),
        (ints(2, 8, 13, 1), {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        (ints(2, 8, 4, 17), {"mode": "cubic", "exclude_outside": 1}),
    ],
)
def test_resizes(given, attributes):
    net, stated = Net(), ["", given] if given.dtype == np.int64 else [given]
    x = net.input("x", noise(2, 8, 7, 6))
    images = x, net.MaxPool(x, kernel_shape=[1, 1])  # in each layout
    check(net, [net.Resize(own, "", *stated, **attributes) for own in images])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads(mode):
    net = Net()
    x = net.input("x", noise(2, 8, 5, 6))
    image = net.Pad(net.MaxPool(x, kernel_shape=[1, 1]), ints(0, 0, 2, 1, 0, 0, 0, 3), mode=mode)
    check(net, [image, net.Pad(x, ints(1, 2, 3, 0), -7.5, ints(1, -1), mode=mode)])


def test_a_pad_may_crop():
    net = Net()
    check(net, net.Pad(net.input("x", noise(5, 6)), ints(-1, 2, 1, -3)), labels=["pad"])


def test_pixels_are_shuffled():
    net = Net()
    x = net.input("x", noise(2, 36, 4, 6))
    images = x, net.MaxPool(x, kernel_shape=[1, 1])
    wide = [net.DepthToSpace(y, blocksize=3, mode=mode) for y in images for mode in ("DCR", "CRD")]
    check(net, [*wide, *(net.SpaceToDepth(y, blocksize=2) for y in images)])


def test_constant_indices_of_any_form():
    net = Net()
    x, places = net.input("x", noise(3, 4, 8)), np.arange(-8, 8).reshape(2, 4, 2)
    picked = [net.GatherElements(x, places, axis=-1), net.GatherND(x, places % 3 - 1)]
    check(net, picked, labels=["picks"] * 2)


def test_an_image_is_normalised_with_the_nodes_behind():
    net = Net()
    x = net.MaxPool(net.input("x", noise(2, 6, 9, 7) + 3), kernel_shape=[1, 1])
    y = net.Add(net.Relu(net.InstanceNormalization(x, noise(6), noise(6, seed=1))), x)
    check(net, y, labels=["pool", "normalization"])


def test_float16_is_read_rounded_and_returned():
    net = Net()
    rows = net.Gather(noise(9, 16).astype(np.float16), net.input("ids", ints(3, 8)))
    x = net.Mul(net.Cast(rows, to=1), net.input("x", noise(2, 16)))
    check(net, [net.Cast(x, to=10), net.Sub(x, net.Cast(net.Cast(net.Abs(x), to=10), to=1))])


@pytest.mark.parametrize("rung", ["", "fp16"])
def test_a_padding_mask_is_read_once_for_all_queries(rung):
    net = Net()
    kept = net.Expand(net.input("kept", noise(2, 1, 1, 48) > 0), ints(2, 1, 40, 48))
    mask = net.Where(net.And(kept, np.ones((40, 1), bool)), 0.0, -1e30)
    cover = check(net, attention(net, 40, 48, 16, mask), rung=rung)
    graph = cover[0].region.graph
    assert uniform_axes(graph, graph.values[mask]) == (-2,)


def attention(net, queries, keys, size, mask=None, *, zeroes_nan=False):
    def heads(name, length, order):
        return net.Transpose(net.input(name, noise(2, length, 2, size, seed=ord(name))), perm=order)

    scores = net.MatMul(
        net.Mul(heads("q", queries, [0, 2, 1, 3]), 0.5), heads("k", keys, [0, 2, 3, 1])
    )
    scores = net.Div(scores, size**0.5 / 4)
    attended = net.Softmax(scores if mask is None else net.Add(scores, mask))
    attended = net.Where(net.IsNaN(attended), 0.0, attended) if zeroes_nan else attended
    return net.Transpose(net.MatMul(attended, heads("v", keys, [0, 2, 1, 3])), perm=[0, 2, 1, 3])


@pytest.mark.parametrize("rung", ["", "fp16", "bf16"])
@pytest.mark.parametrize(("queries", "keys", "size"), [(70, 140, 32), (3, 5, 16), (16, 64, 64)])
def test_attention(queries, keys, size, rung):
    net, mask = Net(), np.zeros((2, 1, 1, keys), np.float32)
    mask[0, ..., : keys // 2], mask[1, ..., -2:] = -np.inf, np.finfo(np.float32).min
    mask = net.input("mask", mask)
    check(net, attention(net, queries, keys, size, mask), rung=rung, labels=["attention"])


def test_a_query_that_may_see_nothing_gives_zeros_where_the_model_says_so():
    net, mask = Net(), np.zeros((4, 6), np.float32)
    mask[1] = -np.inf
    mask = net.input("mask", mask)
    check(net, attention(net, 4, 6, 16, mask, zeroes_nan=True), labels=["attention"])


def test_a_chain_between_rungs_reads_and_writes_their_type():
    net = Net()
    y = net.MatMul(net.input("x", noise(5, 32)), weights(32, 32))
    normalised = net.LayerNormalization(y, noise(32))
    check(net, [net.MatMul(normalised, weights(32, 8)), normalised], rung="fp16")
