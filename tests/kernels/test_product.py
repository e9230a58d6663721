import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import (
    ANY_VARIANT,
    assert_agrees,
    backend_for,
    kernel,
    offered,
    reference,
    runnable_isas,
)
from tests.kernels.test_conv import convolve
from tests.nets import Net, noise

TOLERANCE = 3e-6
BLOCKS = st.sampled_from([16, 32, 48, 144])


def knobs(strassen):
    return {"algorithm": "strassen" if strassen else "packed", "block": 96}


@settings(max_examples=14)
@given(
    st.integers(1, 600),
    st.integers(1, 130),
    st.integers(0, 200),
    st.integers(0, 1),
    ANY_VARIANT,
)
def test_matmul_with_bias_activation_and_residual(depth, columns, rows, strassen, variant):
    net = Net()
    x = net.input("x", noise(2, 9, depth), [None, None, depth])
    residual = net.input("r", noise(2, 9, columns), [None, None, columns])
    y = net.Add(noise(columns), net.MatMul(x, noise(depth, columns) / np.float32(depth**0.5)))
    model = net.model(net.Add(net.Mul(y, net.Sigmoid(y)), residual))
    later = {"x": noise(3, rows, depth), "r": noise(1, rows, columns)}
    with kernel(model, net.feeds, "product", variant, **knobs(strassen)) as run:
        assert_agrees(run, [(f, reference(model, f)) for f in (net.feeds, later)], TOLERANCE)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("strassen", [0, 1])
def test_gemm_at_each_vector_width(isa, strassen):
    net = Net()
    x = net.input("x", noise(70, 45))
    model = net.model(net.Gemm(x, noise(37, 45), noise(70, 1), alpha=0.5, beta=2.0, transB=1))
    with kernel(model, net.feeds, "product", isa=isa, **knobs(strassen)) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


@settings(max_examples=8)
@given(BLOCKS, BLOCKS, st.integers(1, 20), st.integers(1, 2), st.integers(0, 1))
def test_pointwise_convolution(channels, filters, size, stride, strassen):
    net, weights, bias = Net(), noise(filters, channels, 1, 1), noise(filters)
    x = net.input("x", noise(1, channels, 7, 7), [None, channels, None, None])
    model = net.model(net.Relu(net.Conv(x, weights, bias, strides=[stride, stride])))
    cases = []
    for data in (net.feeds["x"], noise(2, channels, size, size + 3)):
        y = np.einsum(
            "nchw,kc->nkhw", data[..., ::stride, ::stride], weights[..., 0, 0], dtype="f8"
        )
        cases.append(({"x": data}, np.maximum(y + bias[:, None, None], 0).astype(np.float32)))
    with kernel(model, net.feeds, "product", **knobs(strassen)) as run:
        assert_agrees(run, cases, TOLERANCE)


@settings(max_examples=6)
@given(BLOCKS, st.sampled_from([3, 5]), st.integers(1, 2), st.integers(1, 2), st.integers(1, 20))
@pytest.mark.parametrize("variant", [0, 1])
def test_depthwise_in_front_of_pointwise(variant, channels, taps, stride, dilation, size):
    net, depthwise, pointwise = Net(), noise(channels, 1, taps, taps), noise(32, channels, 1, 1)
    pad = taps // 2 * dilation
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "group": channels}
    attributes["pads"] = [pad, pad, pad, pad + 1]
    x = net.input("x", noise(1, channels, 14, 14), [None, channels, None, None])
    y = net.Clip(net.Conv(x, depthwise, noise(channels), **attributes), 0.0, 6.0)
    model = net.model(net.Conv(y, pointwise))
    cases = []
    for data in (net.feeds["x"], noise(2, channels, size + 2, size)):
        y = np.clip(convolve(data, depthwise, **attributes) + noise(channels)[:, None, None], 0, 6)
        cases.append(
            ({"x": data}, np.einsum("nchw,kc->nkhw", y, pointwise[..., 0, 0]).astype("f4"))
        )
    with kernel(model, net.feeds, "product", variant) as run:
        assert_agrees(run, cases, TOLERANCE)


def test_strassen_declines_features_of_very_different_scales():
    net, scales = Net(), np.where(np.arange(64) == 5, 1e6, 1).astype(np.float32)
    weights = noise(64, 256) / scales[:, None]  # which fill both halves of the widest panel
    model = net.model(net.MatMul(net.input("x", noise(96, 64)), weights))
    feeds = {"x": net.feeds["x"] * scales}
    with kernel(model, net.feeds, "product", **knobs(0)) as run:
        assert_agrees(run, [(feeds, reference(model, feeds))], TOLERANCE)
    with (
        kernel(model, net.feeds, "product", **knobs(1)) as run,
        pytest.raises(Exception, match="declined"),
    ):
        run(feeds)


def test_an_infinity_stays_in_its_row():
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(20, 13)), noise(13, 21)))
    net.feeds["x"][4, 2] = np.inf
    with kernel(model, net.feeds, "product", **knobs(0)) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


def in_16_bits(weights, storage):
    if storage == "bfloat16":
        return (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
    return weights.astype(storage).astype(np.float32)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(
    ("strassen", "storage"), [(0, "float32"), (1, "float32"), (0, "bfloat16"), (0, "float16")]
)
def test_every_small_number_of_rows(isa, strassen, storage):
    if (isa, storage) == ("sse4", "float16"):
        pytest.skip("it has no instruction that widens float16")
    net = Net()
    weights = in_16_bits(noise(215, 75) / 15, storage)
    weights[0, :2] = 2.0**-24, -0.0  # the least float16, which is subnormal
    model = net.model(net.Relu(net.MatMul(net.input("x", noise(1, 215), [None, 215]), weights)))
    cases = [{"x": noise(rows, 215)} for rows in (*range(1, 15), 50, 1, 200)]
    with kernel(
        model, net.feeds, "product", isa=isa, micro_kernel=storage, **knobs(strassen)
    ) as run:
        assert_agrees(run, [(feeds, reference(model, feeds)) for feeds in cases], TOLERANCE)


@pytest.mark.parametrize("storage", ["bfloat16", "float16"])
@pytest.mark.parametrize("spoiled", [None, 0, -1])
def test_weights_are_narrowed_only_where_every_one_is_exact(storage, spoiled, tmp_path):
    net, weights = Net(), in_16_bits(noise(400, 300), storage)
    if spoiled is not None:
        weights[spoiled, spoiled] = np.nextafter(np.float32(1), np.float32(2))
    model = net.model(net.MatMul(net.input("x", noise(1, 400)), weights))
    candidates = offered(model, net.feeds, "product", tmp_path, backend_for("avx2"))
    names = {dict(candidate.variant)["micro_kernel"] for candidate in candidates}
    assert names == ({"float32", storage} if spoiled is None else {"float32", "float24"})


def test_pointwise_convolution_with_narrow_weights():
    net, weights = Net(), in_16_bits(noise(48, 144, 1, 1), "bfloat16")
    model = net.model(net.Conv(net.input("x", noise(2, 144, 9, 7)), weights))
    with kernel(model, net.feeds, "product", micro_kernel="bfloat16", **knobs(0)) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)
