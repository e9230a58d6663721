"""The micro-kernel that multiplies by pairs must be as exact as float32, whatever the scales."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.kernels.family import Unsupported
from tests.kernels import test_conv
from tests.kernels.harness import (
    assert_agrees,
    backend_for,
    kernel,
    offered,
    reference,
    runnable_isas,
)
from tests.kernels.test_product import TOLERANCE
from tests.nets import Net, noise

pytestmark = pytest.mark.skipif("avx2" not in runnable_isas(), reason="it needs AVX2")

ALGORITHMS = pytest.mark.parametrize("algorithm", ["packed", "strassen"])


def product_of(weights, rows=96):
    net = Net()
    x = net.input("x", noise(rows, len(weights)), [None, len(weights)])
    return net.model(net.MatMul(x, weights)), net.feeds


def paired(model, feeds, algorithm="packed", isa="avx2", tile=(5, 2)):
    knobs = {"algorithm": algorithm, "rows": tile[0], "vectors": tile[1], "block": 96}
    return kernel(model, feeds, "product", isa=isa, micro_kernel="paired", **knobs)


@settings(max_examples=5)
@given(st.integers(1, 600), st.integers(1, 130), st.sampled_from(["packed", "strassen"]))
def test_any_size_and_number_of_rows(depth, columns, algorithm):
    model, feeds = product_of(noise(depth, columns))
    cases = [{"x": noise(rows, depth)} for rows in (*range(1, 10), 41, 96, 211)]
    with paired(model, feeds, algorithm) as run:
        assert_agrees(run, [(own, reference(model, own)) for own in cases], TOLERANCE)


@pytest.mark.parametrize(("tile", "columns"), [((4, 2), 70), ((3, 3), 128)])
def test_an_edited_plan_may_name_another_tile(tile, columns):
    model, feeds = product_of(noise(200, columns))
    with paired(model, feeds, tile=tile) as run:
        assert_agrees(run, [(feeds, reference(model, feeds))], TOLERANCE)


@ALGORITHMS
@pytest.mark.parametrize(
    ("tile", "columns"), [((12, 2), 150), ((5, 4), 150), ((7, 3), 150), ((7, 3), 128), ((7, 3), 64)]
)
def test_at_sixteen_lanes(algorithm, tile, columns, wide):
    model, feeds = product_of(noise(200, columns))
    cases = [feeds, {"x": noise(1, 200)}, {"x": noise(7, 200)}]
    with paired(model, feeds, algorithm, wide, tile) as run:
        assert_agrees(run, [(own, reference(model, own)) for own in cases], TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "knobs"),
    [
        ((1, 144, 53), (7,), 1, {"tile": "5/7", "units": 8}),
        ((2, 24, 9, 11), (3, 3), 1, {"tile": "4/3,2/3", "rows": 7, "vectors": 3}),
        ((1, 32, 9, 11), (3, 3), 2, {"tile": "1/1,3/2"}),
    ],
)
def test_convolutions(shape, taps, stride, knobs, wide):
    rank, later = len(taps), (*shape[:-1], 3)
    attributes = {"strides": [stride] * rank, "dilations": [1] * rank, "group": 1}
    knobs = {"micro_kernel": "paired", "late": 0, "rows": 5, "vectors": 4, "isa": wide} | knobs
    weights, attributes["pads"] = noise(80, shape[1], *taps), [taps[0] // 2] * 2 * rank
    test_conv.check("Conv", shape, weights, attributes, later=later, **knobs)


@pytest.mark.parametrize("tile", [(7, 3), (12, 2), (5, 2)])
def test_a_pointwise_layer_on_plain_tensors(tile, wide):
    isa = "avx2" if tile == (5, 2) else wide
    net, scales = Net(), np.logspace(-6, 9, 70, dtype=np.float32).clip(max=1)[:, None]
    x = net.input("x", noise(2, 70, 99) / scales, [None, 70, None])
    model = net.model(net.Conv(x, noise(37, 70, 1) * scales))
    loudness = np.float32([1e-24, 0, 1, 1e12])
    knobs = {"micro_kernel": "paired", "rows": tile[0], "vectors": tile[1], "block": 2}
    with kernel(model, net.feeds, "product", isa=isa, **knobs) as run:
        assert_agrees(run, [(net.feeds, expected := reference(model, net.feeds))], TOLERANCE)
        found = run({"x": net.feeds["x"][..., :4] * loudness})
    limits = TOLERANCE * np.abs(expected).max() * loudness
    assert (np.abs(found - expected[..., :4] * loudness) <= limits).all()


def test_it_is_offered_for_convolutions_of_many_channels(wide, tmp_path):
    def names(channels):
        net = Net()
        y = net.Conv(net.input("x", noise(1, channels, 2000)), noise(channels, channels, 7))
        candidates = offered(net.model(y), net.feeds, "conv", tmp_path, backend_for(wide))
        return [dict(candidate.variant)["micro_kernel"] for candidate in candidates]

    assert "paired" in names(128)[1:]
    assert "paired" not in names(32)


def test_a_strided_layer_too_large_to_transform_is_paired_as_it_is(wide, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 512, 8, 8))
    model = net.model(net.Conv(x, noise(384, 512, 3, 3), strides=[2, 2], pads=[1] * 4))
    variants = [
        dict(c.variant) for c in offered(model, net.feeds, "conv", tmp_path, backend_for(wide))
    ]
    index = [own["micro_kernel"] for own in variants].index("paired")
    assert variants[index]["tile"] == "1/1,1/1"
    with kernel(model, net.feeds, "conv", index, wide) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


@ALGORITHMS
def test_pointwise_convolution(algorithm):
    isa = "avx2" if backend_for().target.instructions.lanes == 8 else "avx512vnni"
    if isa not in runnable_isas():
        pytest.skip("the host's blocks are wider than this row's vectors")
    net = Net()
    x = net.input("x", noise(2, 144, 9, 7))
    model = net.model(net.Relu(net.Conv(x, noise(48, 144, 1, 1), noise(48))))
    with paired(model, net.feeds, algorithm, isa) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


def test_each_result_keeps_its_digits_whatever_the_scales(pairing_isa):
    rows, depths, columns = (
        (10 ** np.random.default_rng(n).uniform(-most, most, n)).astype(np.float32)
        for n, most in ((50, 11), (300, 6), (70, 6))
    )
    rows[:2] = 1e-22, 0  # The first row's squares underflow.
    columns[0] = 0
    x, weights = noise(50, 300), noise(300, 70)
    x[:, 7], weights[7] = 1e9, 0  # a dead channel
    depths[: len(depths) * 2 // 3] = 1e7  # Most weights must be of one size to count as dense.
    model, feeds = product_of(weights * depths[:, None] * columns)
    with paired(model, feeds, isa=pairing_isa) as run:
        found = run({"x": x / depths * rows[:, None]})
    scales = rows.astype(np.float64)[:, None] * columns
    expected = x.astype(np.float64) @ weights
    assert (np.abs(found - expected * scales) <= TOLERANCE * np.abs(expected).max() * scales).all()


def test_positive_rows_do_not_pile_up_an_error(pairing_isa):
    weights = noise(4096, 32)
    model, _ = product_of(weights - weights.mean(axis=0))
    feeds = {"x": noise(16, 4096) + 4}
    with (
        kernel(model, feeds, "product", isa=pairing_isa) as plain,
        paired(model, feeds, isa=pairing_isa) as run,
    ):
        errors = [np.std(each(feeds) - reference(model, feeds)) for each in (plain, run)]
    assert errors[1] < 2 * errors[0]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_what_has_no_norm_is_declined(value, pairing_isa):
    model, feeds = product_of(noise(64, 32))
    feeds["x"][4, 2] = value
    with paired(model, feeds, isa=pairing_isa) as run, pytest.raises(Exception, match="declined"):
        run(feeds)


def filter_bank():
    return np.maximum(0, 3 - np.abs(np.arange(256)[:, None] - np.arange(256))).astype(np.float32)


def test_it_is_offered_for_dense_weights_and_never_first(tmp_path):
    def names(weights):
        candidates = offered(*product_of(weights), "product", tmp_path, backend_for("avx2"))
        return [dict(candidate.variant)["micro_kernel"] for candidate in candidates]

    assert names(noise(256, 256)).index("paired") == 1
    assert "paired" not in names(filter_bank())
    with pytest.raises(Unsupported, match="too sparse"), paired(*product_of(filter_bank())):
        pass


def test_strassen_leaves_a_quiet_band_of_a_filter_bank_exact():
    model, _ = product_of(filter_bank())
    feeds = {"x": np.square(noise(96, 256)) * np.logspace(0, -9, 256, dtype=np.float32)}
    with kernel(model, feeds, "product", algorithm="strassen", micro_kernel="float32") as run:
        np.testing.assert_allclose(run(feeds), reference(model, feeds), rtol=TOLERANCE)


def attention(length, size=64):
    net = Net()
    feeds = {name: noise(2, length, size, seed=ord(name)) for name in "qkv"}
    q, k, v = (net.input(name, array, [None, None, size]) for name, array in feeds.items())
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), size**-0.5)
    return net.model(net.MatMul(net.Softmax(scores), v)), net.feeds


@pytest.mark.parametrize("size", [64, 72])
def test_attention_pairs_its_scores(size, pairing_isa):
    model, feeds = attention(130, size)
    cases = [feeds, attention(1, size)[1], attention(37, size)[1]]
    with (
        kernel(model, feeds, "attention", isa=pairing_isa) as plain,
        kernel(model, feeds, "attention", isa=pairing_isa, micro_kernel="paired") as run,
    ):
        assert_agrees(run, [(own, reference(model, own)) for own in cases], TOLERANCE)
        assert not np.array_equal(run(feeds), plain(feeds))


def test_attention_keeps_its_digits_where_large_channels_meet_small_ones(pairing_isa):
    model, feeds = attention(130)
    scales = np.logspace(-4, 4, 64, dtype=np.float32)
    uneven = feeds | {"q": feeds["q"] * scales, "k": feeds["k"] / scales}
    one_query = feeds | {"q": feeds["q"].copy(), "k": feeds["k"] * (np.arange(64) > 0).astype("f")}
    one_query["q"][1, 77, 0] = 1e6
    with kernel(model, feeds, "attention", isa=pairing_isa, micro_kernel="paired") as run:
        assert_agrees(run, [(own, reference(model, own)) for own in (uneven, one_query)], TOLERANCE)


def test_it_is_offered_for_long_attention(wide, tmp_path):
    def names(length):
        candidates = offered(*attention(length), "attention", tmp_path, backend_for(wide))
        return [dict(candidate.variant)["micro_kernel"] for candidate in candidates]

    assert names(600).index("paired") == 1
    assert "paired" not in names(100)
