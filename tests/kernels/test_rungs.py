"""The rungs of the precision ladder, in every family that multiplies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.kernels.codegen.gemm.scaling import LEAST_STEP
from collage.kernels.codegen.gemm.table import micro_kernels
from collage.plan.machine import ISAS
from tests.kernels.harness import (
    ANY_VARIANT,
    backend_for,
    emulated,
    kernel,
    offered,
    reference,
    runnable_isas,
    unaligned,
)
from tests.nets import Net, noise, on_host

# The least shows that the rung has answered, and not float32.
ERRORS = {
    "two_bytes": (1e-5, 3e-4),
    "int16": (1e-5, 1.5e-3),
    "int12": (3e-4, 3e-3),
    "bfloat16": (5e-4, 6e-3),
    "int8_weights": (2e-3, 1.5e-2),
    "int8": (2e-3, 3e-2),
}
RUNGS = [
    (isa, row.rung)
    for isa in runnable_isas()
    for row in micro_kernels(ISAS[isa]).values()
    if row.rung and row.rounds_rows and not row.is_grouped  # `test_grouped.py` has those.
]
EVERY_RUNG = pytest.mark.parametrize(("isa", "rung"), RUNGS)
# The widest target's, and deep bytes, whose loop is another.
SOME = [pair for pair in RUNGS if pair[0] == RUNGS[0][0] or pair == ("avx2", "int8")]
SOME_RUNGS = pytest.mark.parametrize(("isa", "rung"), SOME)


def rms_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected.astype("d")) / np.linalg.norm(expected.astype("d"))


def assert_rounds(actual, expected, rung, times=1):
    least, most = ERRORS[rung]
    assert least < rms_error(actual, expected) < times * most


def dense(weights, sample):
    net = Net()
    return net.model(net.MatMul(net.input("x", sample, [None, len(weights)]), weights)), net.feeds


@SOME_RUNGS
@settings(max_examples=3)
@given(st.sampled_from([32, 75, 144, 1700]), st.sampled_from([16, 70, 200]), ANY_VARIANT)
def test_a_product_with_any_number_of_rows(isa, rung, depth, columns, variant):
    net = Net()
    x = net.input("x", noise(2, 30, depth) + 1, [None, None, depth])
    weights = noise(columns, depth) * np.float32(2) ** noise(columns, 1)
    model = net.model(net.Add(net.MatMul(x, weights.T.copy()), noise(columns)))
    with kernel(model, net.feeds, "product", variant, isa, rung) as run:
        for shape in [(2, 30), (1, 1), (1, 2), (1, 5), (3, 131)]:
            feeds = {"x": unaligned(noise(*shape, depth, seed=1) + 1)}
            assert_rounds(run(feeds), reference(model, feeds), rung)


@pytest.mark.parametrize("op", ["Erf", "Tanh"])
@pytest.mark.skipif(("avx2", "int16") not in RUNGS, reason="needs AVX2")
def test_the_shorter_functions_behind_a_rung(op):
    """The product is zero, so the bias alone reaches the function."""
    net, limits = Net(), [0, 1e-20, 1e30, np.inf, -1e30, -np.inf, np.nan, -1e-20]
    bias = np.float32([*np.linspace(-20, 20, 4088), *limits])
    product = net.MatMul(net.input("x", noise(3, 32) * 0), noise(32, len(bias)))
    model = net.model(getattr(net, op)(net.Div(net.Add(product, bias), np.float32(1.5))))
    with kernel(model, net.feeds, "product", rung="int16") as run:
        np.testing.assert_allclose(run(net.feeds), on_host(model, net.feeds)[0], 0, 3e-5)


@pytest.mark.parametrize(("isa", "rung"), [pair for pair in SOME if pair[1] == "int16"])
def test_masked_keys_stay_out_of_lowered_attention(isa, rung):
    net, mask = Net(), np.float32([0] * 40 + [-np.inf] * 5 + [-3.4e38] * 5)
    q, v = net.input("q", noise(2, 30, 32) / 6), net.input("v", noise(2, 50, 16))
    scores = net.MatMul(q, net.Transpose(net.input("k", noise(2, 50, 32)), perm=[0, 2, 1]))
    model = net.model(net.MatMul(net.Softmax(net.Add(scores, net.input("mask", mask))), v))
    with kernel(model, net.feeds, "attention", isa=isa, rung=rung) as run:
        assert_rounds(run(net.feeds), reference(model, net.feeds), rung)


def worst_rows(depth):
    """Flat ones have the largest norm for their peak, and spikes have the least."""
    positions = np.arange(depth)
    rows = [np.ones(depth), np.sign(noise(depth)), noise(depth), (-1.0) ** positions]
    rows += [positions < n for n in (1, 2, 4, 32)] + [positions % 4 < 2, positions == depth - 1]
    rows += [
        np.where(positions < 1, 1, small) for small in (1 / 250, 1 / 60_000)
    ]  # These round up.
    return np.array([*rows, *(-np.asarray(row, "f") for row in rows)], np.float32)


@EVERY_RUNG
@pytest.mark.parametrize("depth", [64, 16_384])
def test_no_sum_overflows_where_rows_and_columns_are_alike(isa, rung, depth):
    rows = worst_rows(depth)
    model, feeds = dense(rows.T.copy(), rows)
    # No step is coarser than this, and each code is within half a step of its float.
    halves = np.linalg.norm(rows, axis=1) / 65_000 if rung == "int16" else np.abs(rows).max(1) / 88
    one_side = np.outer(halves, np.abs(rows).sum(axis=1))
    rounding = 1.01 * (one_side + one_side.T + depth * np.outer(halves, halves))
    exact = rows.astype("d") @ rows.T
    with kernel(model, feeds, "product", isa=isa, rung=rung, conditioned=0) as run:
        for scale in np.float32([1e-12, 1, 1e15]):
            assert np.all(np.abs(run({"x": rows * scale}) / scale - exact) <= rounding)
        assert np.abs(run({"x": rows * np.float32(1e-30)})).max() < LEAST_STEP


@SOME_RUNGS
def test_declines_what_is_not_finite(isa, rung):
    model, feeds = dense(noise(64, 32), noise(9, 64))
    with kernel(model, feeds, "product", isa=isa, rung=rung) as run:
        for odd in (np.nan, np.inf, -3.4e38):
            x = feeds["x"].copy()
            x[8, 63] = odd
            with pytest.raises(Exception, match="declined"):
                run({"x": x})


def test_weights_that_are_not_finite_get_no_rung(tmp_path):
    weights = noise(64, 32)
    weights[5, 5] = np.inf
    assert not offered(
        *dense(weights, noise(9, 64)), "product", tmp_path, backend_for("avx2"), "int16"
    )


@pytest.mark.parametrize(("isa", "rung"), [own for own in SOME if own[1] in ("int8", "two_bytes")])
def test_conditioning_tames_channels_that_stand_out(isa, rung):
    def rows(seed):
        x = noise(40, 256, seed=seed)
        x[:, 7], x[:, 100] = x[:, 7] * 60, x[:, 100] + 200
        return x

    weights = noise(256, 64)
    weights[[7, 100]] /= 100
    model, feeds = dense(weights, rows(0))
    errors = []
    for conditioned in (0, 1):
        with kernel(model, feeds, "product", isa=isa, rung=rung, conditioned=conditioned) as run:
            errors.append(rms_error(run({"x": rows(1)}), reference(model, {"x": rows(1)})))
    assert errors[1] < ERRORS[rung][1] < errors[0] / 5


def convolution(op, weights, attributes):
    net, channels = Net(), weights[op == "Conv"] * attributes.get("group", 1)
    sample = np.maximum(noise(2, channels, *[19, 23][4 - len(weights) :]), 0)
    x = net.input("x", sample, [None, channels, *[None] * (len(weights) - 2)])
    model = net.model(getattr(net, op)(x, noise(*weights), **attributes))
    return model, [net.feeds, {"x": sample[:1, ..., 2:] * 2}]


@SOME_RUNGS
@pytest.mark.parametrize(
    ("op", "weights", "attributes", "variant"),
    [
        ("Conv", (40, 48, 3, 3), {"pads": [1] * 4}, 0),
        ("Conv", (32, 32, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}, -1),
        ("Conv", (64, 16, 3, 3), {"group": 2}, 0),
        ("Conv", (24, 21, 7), {"dilations": [2]}, 0),
        ("ConvTranspose", (48, 16, 4, 4), {"strides": [2, 2]}, 0),
        ("Conv", (48, 64, 1, 1), {"strides": [2, 2]}, 0),
    ],
)
def test_a_convolution(isa, rung, op, weights, attributes, variant, tmp_path):
    model, samples = convolution(op, weights, attributes)
    label = "product" if weights[-1] == 1 else "conv"
    variant %= len(offered(model, samples[0], label, tmp_path, backend_for(isa), rung))
    with kernel(model, samples[0], label, variant, isa, rung) as run:
        for feeds in samples:
            assert_rounds(run(feeds), on_host(model, feeds)[0], rung, times=2)


LINES = [
    ("Conv", (40, 64, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    ("Conv", (24, 128, 7), {"dilations": [2], "pads": [5, 2]}),
    ("ConvTranspose", (32, 16, 4, 4), {"strides": [2, 2]}),
    ("Conv", (64, 32, 3, 2), {"group": 2, "pads": [1, 0, 0, 1]}),
]


@pytest.mark.parametrize(("isa", "case"), [("avx512vnni", LINES[0]), ("neondot", LINES[1])])
def test_lines_are_rounded_once(isa, case, monkeypatch):
    isa = isa if isa in runnable_isas() else emulated("neondot", monkeypatch)
    model, samples = convolution(*case)
    knobs = {"algorithm": "lines", "tile": ",".join(["1/1"] * (len(case[1]) - 2))}
    with kernel(model, samples[0], "conv", isa=isa, rung="int8", **knobs) as run:
        for feeds in samples:
            assert_rounds(run(feeds), on_host(model, feeds)[0], "int8")
        samples[0]["x"][1, ..., 8] = np.nan
        with pytest.raises(Exception, match="declined"):
            run(samples[0])


@SOME_RUNGS
def test_the_pixels_of_several_images_in_one_block(isa, rung):
    net, sample = Net(), noise(5, 64, 3, 7)
    model = net.model(net.Conv(net.input("x", sample, [None, 64, None, None]), noise(48, 64, 1, 1)))
    with kernel(model, net.feeds, "product", isa=isa, rung=rung, algorithm="packed") as run:
        for feeds in (net.feeds, {"x": noise(3, 64, 17, 13)}):
            assert_rounds(run(feeds), on_host(model, feeds)[0], rung)


@pytest.mark.parametrize(("isa", "rung"), [pair for pair in SOME if pair != ("avx2", "int8")])
def test_attention_and_plain_images_round_both_sides_in_each_call(isa, rung):
    if isa == "avx512" and rung == "int8":
        pytest.skip("deep bytes take only constant weights")
    net = Net()
    q, v = net.input("q", noise(2, 70, 40) / 6), net.input("v", noise(2, 1301, 24) + 1)
    k = net.Transpose(net.input("k", noise(2, 1301, 40)), perm=[0, 2, 1])
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, k)), v))
    with kernel(model, net.feeds, "attention", isa=isa, rung=rung) as run:
        assert rms_error(run(net.feeds), reference(model, net.feeds)) > ERRORS[rung][0] / 10
        assert rms_error(run(net.feeds), reference(model, net.feeds)) < ERRORS[rung][1]
    net = Net()
    model = net.model(net.Conv(net.input("x", noise(2, 51, 700)), noise(40, 51, 1)))
    with kernel(model, net.feeds, "product", isa=isa, rung=rung) as run:
        assert_rounds(run(net.feeds), on_host(model, net.feeds)[0], rung)


def test_a_few_rows_may_keep_their_floats():
    model, feeds = dense(noise(500, 300), noise(1, 500))
    with kernel(model, feeds, "product", rung="int8_weights") as run:
        for own in (feeds, {"x": noise(33, 500)}):
            assert_rounds(run(own), reference(model, own), "int8_weights")


def test_arms_bytes(monkeypatch, tmp_path):
    model, feeds = dense(noise(96, 40), noise(21, 96))
    backend = backend_for("neondot")
    candidate = offered(model, feeds, "product", tmp_path, backend, "int8")[0]
    assert backend.compile(backend.call(candidate).code)[:4] == b"\x7fELF"
    with kernel(model, feeds, "product", isa=emulated("neondot", monkeypatch), rung="int8") as run:
        assert_rounds(run(feeds), reference(model, feeds), "int8")
