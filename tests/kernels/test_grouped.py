"""Weights in groups: the rungs, and models that come so."""

import numpy as np
import pytest

from collage.kernels.codegen.gemm.table import micro_kernels
from collage.plan.machine import ISAS
from tests.decoders import in_groups, with_contrib
from tests.kernels.harness import assert_agrees, kernel, refusal, runnable_isas
from tests.nets import Net, noise, on_host

ROWS = 1, 2, 3, 7, 150
RUNGS = [
    (isa, row.unit.bits)
    for isa in runnable_isas()
    if isa != "avx512"  # as avx2, in wider vectors; the 4-bit model covers it
    for row in micro_kernels(ISAS[isa]).values()
    if row.is_grouped
]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def dense(weights, rows):
    net = Net()
    x = net.input("x", rows, [None, len(weights)])
    return net.model(net.MatMul(x, weights)), net.feeds


@pytest.mark.parametrize(("isa", "bits"), RUNGS)
def test_each_bit_halves_the_error(isa, bits):
    weights, expected = noise(320, 330), np.hypot(0.0054, 1.36 / 2**bits)
    model, feeds = dense(weights, noise(8, 320))
    with kernel(model, feeds, "product", isa=isa, rung=f"grouped{bits}", conditioned=0) as run:
        for x in (noise(rows, 320) for rows in ROWS):
            assert 0.7 * expected < relative_error(run({"x": x}), x @ weights) < 1.25 * expected


@pytest.mark.parametrize(("isa", "bits"), [rung for rung in RUNGS if rung[0] == "avx2"])
def test_the_largest_codes_do_not_saturate(isa, bits):
    weights = np.ones((320, 330), np.float32)
    weights[::32] = -(2 ** (bits - 1)) / (2 ** (bits - 1) - 1)
    model, feeds = dense(weights, np.ones((8, 320), np.float32))
    with kernel(model, feeds, "product", isa=isa, rung=f"grouped{bits}", conditioned=0) as run:
        assert_agrees(run, [({"x": x}, x @ weights) for x in (feeds["x"], -feeds["x"])], 5e-3)


@pytest.mark.skipif(not RUNGS, reason="this CPU multiplies no bytes")
def test_conditioning_tames_outlying_channels_and_nan_is_declined():
    weights, x = noise(320, 330), noise(100, 320)
    x[:, ::40] = 30 + 10 * x[:, ::40]
    model, feeds = dense(weights, x[:8])
    with kernel(model, feeds, "product", rung="grouped5", conditioned=1) as run:
        assert relative_error(run({"x": x}), x @ weights) < 0.02  # 0.043 without
        for value in (np.nan, np.inf):
            x[50, 3] = value
            with pytest.raises(Exception, match="declined"):
                run({"x": x})


def quantized(columns=70, **form):
    net = Net(opset=21)
    x = net.input("x", noise(1, 3, 256), [None, None, 256])
    y = in_groups(net, x, 256, columns, **form)
    return with_contrib(net, net.Mul(y, net.Sigmoid(y))), net.feeds


FORMS = [
    {"bits": 8},
    {"group": 128, "has_zeros": True, "has_bias": True},
    {"is_short": True, "columns": 96},
]


@pytest.mark.parametrize(
    ("isa", "form"),
    [(isa, {}) for isa in runnable_isas() if "grouped4" in micro_kernels(ISAS[isa])]
    + [(isa, form) for form in FORMS for isa, bits in RUNGS[:1] if bits >= form.get("bits", 4)],
    ids=str,
)
def test_a_model_of_few_bits_gives_the_hosts_answers(isa, form):
    model, feeds = quantized(**form)
    cases = [{"x": noise(1, rows, 256)} for rows in ROWS] + [
        {"x": 0 * feeds["x"] + np.eye(3, 256, dtype="f")}
    ]
    with kernel(model, feeds, "nbits", isa=isa) as run:
        assert_agrees(run, [(own, on_host(model, own)[0]) for own in cases], 3e-6)


def test_rows_that_must_stay_floats_are_refused(tmp_path):
    reason = refusal(*quantized(accuracy_level=1), "nbits", tmp_path)
    assert reason == "it multiplies its rows as floats"
