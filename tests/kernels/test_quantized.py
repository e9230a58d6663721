import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from collage.graph.region import Region
from tests.kernels.harness import (
    ANY_VARIANT,
    assert_agrees,
    backend_for,
    emulated,
    kernel,
    runnable_isas,
)
from tests.kernels.test_conv import convolve
from tests.nets import Net, graph_of, noise


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def on_integers(model, feeds):
    """On x86 the host would compute a lone signed layer in floats."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def check(
    channels,
    filters,
    taps,
    stride,
    size,
    *,
    qdq,
    isa=None,
    bits=8,
    variant=0,
    dtype=np.uint8,
    group=1,
):
    weights = codes(np.int8, filters, channels // group, taps, taps) >> (8 - bits)
    bias = codes(np.int16, filters).astype("i4")
    limits = np.iinfo(dtype)
    x_scale, x_zero = np.float32(0.02), dtype(limits.min + 114)
    y_scale, y_zero = np.float32(0.3), dtype(limits.min + 90)
    w_scale = np.linspace(0.002, 0.01, filters, dtype=np.float32)
    attributes = {
        "strides": [stride] * 2,
        "dilations": [1, 1],
        "pads": [taps // 2] * 4,
        "group": group,
    }
    net = Net()
    x = net.input("x", codes(dtype, 1, channels, 8, 8), [None, channels, None, None])
    w_zero = np.zeros(filters, np.int8)
    if qdq:
        y = net.Conv(
            net.DequantizeLinear(x, x_scale, x_zero),
            net.DequantizeLinear(weights, w_scale, w_zero, axis=0),
            net.DequantizeLinear(bias, x_scale * w_scale, axis=0),
            **attributes,
        )
        y = net.QuantizeLinear(y, y_scale, y_zero)
    else:
        operands = x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero, bias
        y = net.QLinearConv(*operands, **attributes)
    cases = []
    for data in (net.feeds["x"], codes(dtype, 2, channels, size, size + 5)):
        sums = convolve(data - np.float64(x_zero), weights, **attributes) + bias[:, None, None]
        steps = sums.astype(np.float32) * (x_scale * w_scale / y_scale)[:, None, None]
        expected = np.clip(np.rint(steps) + y_zero, limits.min, limits.max).astype(dtype)
        cases.append(({"x": data}, expected))
    with kernel(net.model(y), net.feeds, "quantized", variant, isa) as run:
        assert_agrees(run, cases, 0)


@settings(max_examples=14)
@given(
    st.sampled_from([32, 64, 96]),
    st.sampled_from([16, 48, 128]),
    st.sampled_from([1, 2, 3, 3, 5]),
    st.integers(1, 2),
    st.integers(1, 25),
    st.booleans(),
    st.integers(7, 8),
    ANY_VARIANT,
)
def test_every_output_is_exact(channels, filters, taps, stride, size, qdq, bits, variant):
    check(channels, filters, taps, stride, size, qdq=qdq, bits=bits, variant=variant)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 3, 5, 12, 27]),
    st.sampled_from([7, 16, 70]),
    st.sampled_from([1, 2, 3, 7]),
    st.integers(1, 2),
    st.integers(1, 25),
    st.integers(7, 8),
    st.sampled_from([np.uint8, np.int8]),
    st.sampled_from(runnable_isas()),
)
def test_channels_that_fill_no_vectors(channels, filters, taps, stride, size, bits, dtype, isa):
    check(channels, filters, taps, stride, size, qdq=True, bits=bits, dtype=dtype, isa=isa)


@settings(max_examples=12)
@given(
    st.sampled_from([16, 24, 100]),
    st.sampled_from([1, 3, 3, 4, 7]),
    st.integers(1, 2),
    st.sampled_from([1, 2, 7, 30, 200]),
    st.booleans(),
    st.sampled_from([np.uint8, np.int8]),
    st.sampled_from(runnable_isas()),
)
def test_a_depthwise_layer_is_exact(channels, taps, stride, size, qdq, dtype, isa):
    check(channels, channels, taps, stride, size, qdq=qdq, dtype=dtype, isa=isa, group=channels)


@pytest.mark.parametrize(
    ("taps", "bits", "variant"), [(1, 7, 0), (1, 8, 0), (3, 7, 0), (3, 7, 1), (5, 8, 0)]
)
def test_signed_activations_are_exact(taps, bits, variant):
    check(64, 48, taps, 1, 9, qdq=bits == 7, bits=bits, variant=variant, dtype=np.int8)


@pytest.mark.parametrize("isa", runnable_isas())
def test_a_deep_layer_at_each_vector_width(isa):
    check(1408, 16, 3, 1, 3, qdq=True, isa=isa)


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_arms_signed_bytes_emulated(taps, dtype, monkeypatch):
    isa = emulated("neondot", monkeypatch)
    for channels in (32, 3):
        check(channels, 16, taps, 1, 5, qdq=False, isa=isa, dtype=dtype)


@settings(max_examples=8)
@given(
    st.sampled_from([64, 1216]),
    st.sampled_from([5, 64, 150]),
    st.sampled_from([(np.int8, 7), (np.int8, 8), (np.uint8, 8)]),
    st.integers(1, 400),
    st.sampled_from([np.uint8, np.int8]),
)
def test_a_dynamic_product_with_its_float_epilogue(depth, columns, kind, rows, dtype):
    dtype = np.uint8 if kind[0] is np.uint8 else dtype  # The host has no int8 by uint8.
    weights = codes(kind[0], depth, columns) >> (8 - kind[1])
    zeros = codes(np.uint8, columns) if kind[0] is np.uint8 else np.zeros(columns, np.int8)
    scales, bias = noise(columns) / 1000, noise(columns, seed=1)

    def case(zero, *grid):
        x, residual = codes(dtype, *grid, depth), noise(*grid, columns)
        sums = (x - np.float64(zero)) @ (weights - zeros.astype(np.float64))
        expected = np.maximum(sums * scales + bias, 0) + residual
        return {"x": x, "zero": np.array(zero, dtype), "r": residual}, expected.astype("f4")

    cases, net = (
        [case(7, 1, 9), case(np.iinfo(dtype).min + 100 * (1 + (dtype is np.uint8)), 2, rows)],
        Net(),
    )
    x, zero, r = (net.input(name, a, [None] * a.ndim) for name, a in cases[0][0].items())
    y = net.Cast(net.MatMulInteger(x, weights, zero, zeros), to=onnx.TensorProto.FLOAT)
    model = net.model(net.Add(net.Relu(net.Add(net.Mul(y, scales), bias)), r))
    with kernel(model, net.feeds, "quantized") as run:
        assert_agrees(run, cases, 3e-7)


@pytest.mark.parametrize("form", ["QLinearMatMul", "MatMul", "Gemm", "residual", "3x3 residual"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("zero", [0, 121])
def test_a_static_layer_gives_the_hosts_codes(form, dtype, zero):
    net, steps, taps = Net(), [np.float32(0.31), dtype(zero)], 3 if "3x3" in form else 1
    shape = (1, 64, 9, 11) if "residual" in form else (70, 64)
    x = [net.input("x", codes(dtype, *shape)), np.float32(0.02), dtype(99)]
    w = [codes(np.int8, 64, 64) >> 1, np.linspace(0.01, 0.02, 64, dtype="f4"), np.zeros(64, "i1")]
    if form == "QLinearMatMul":
        y = net.QLinearMatMul(*x, *w, *steps)
    elif form == "MatMul":
        y = net.MatMul(net.DequantizeLinear(*x), net.DequantizeLinear(*w))
    else:
        w[0] = codes(np.int8, 64, 64, taps, taps) >> 1 if "residual" in form else w[0]
        bias = net.DequantizeLinear(codes(np.int8, 64).astype("i4"), w[1] * x[1], axis=0)
        operands = net.DequantizeLinear(*x), net.DequantizeLinear(*w, axis=0), bias
        y = (
            net.Gemm(*operands, transB=1)
            if form == "Gemm"
            else net.Conv(*operands, pads=[taps // 2] * 4)
        )
    y = y if form == "QLinearMatMul" else net.QuantizeLinear(y, *steps)
    if "residual" in form:
        other = net.input("r", codes(dtype, *shape)[:, ::-1].copy())
        terms = net.DequantizeLinear(other, np.float32(0.13), dtype(3))
        y = net.Add(terms, net.DequantizeLinear(y, *steps))
        y = net.QuantizeLinear(y, np.float32(0.27), dtype(10))
    model = net.model(y)
    with kernel(model, net.feeds, "quantized") as run:
        assert_agrees(run, [(net.feeds, on_integers(model, net.feeds))], 0)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_steps_beyond_32_bits_saturate(isa, dtype):
    net, weights, limits = Net(), codes(np.int8, 64, 64) >> 1, np.iinfo(dtype)
    x, one, zero = net.input("x", codes(dtype, 7, 64)), np.float32(1), dtype(0)
    y = net.QLinearMatMul(x, one, zero, weights, one, np.int8(0), np.float32(1e-9), zero)
    signs = np.sign(net.feeds["x"].astype(int) @ weights)
    expected = np.clip(signs * 256, limits.min, limits.max).astype(dtype)
    with kernel(net.model(y), net.feeds, "quantized", isa=isa) as run:
        assert_agrees(run, [(net.feeds, expected)], 0)


def test_a_pool_between_kernels_keeps_the_channels_last(tmp_path):
    net, steps = Net(), [np.float32(1), np.uint8(128)]

    def layer(x, channels):
        weights = codes(np.int8, 16, channels, 3, 3) >> 1
        return net.QLinearConv(x, *steps, weights, np.float32(0.003), np.int8(0), *steps)

    x = layer(net.input("x", codes(np.uint8, 1, 3, 21, 17)), 3)
    pooled = net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1])
    model = net.model(layer(pooled, 16))
    plan = collage.partition(
        model, inputs=net.feeds, strategy="greedy", estimator="mock", backends=["tvm"]
    )
    collage.build(model, plan).save(tmp_path / "bundle")
    step = tmp_path / "bundle" / "model.onnx"
    ops = [node.op_type for node in onnx.load(step, load_external_data=False).graph.node]
    assert ops == ["Transpose", "Kernel", "NhwcMaxPool", "Kernel", "Transpose"]
    (found,) = collage.load(tmp_path / "bundle", strict=True).run(None, net.feeds)
    np.testing.assert_array_equal(found, on_integers(model, net.feeds))


def test_groups_that_share_a_dequantizer_are_each_offered_whole(tmp_path):
    net, scale, zero = Net(), np.float32(0.1), np.uint8(7)
    x = net.DequantizeLinear(net.input("x", codes(np.uint8, 1, 32, 6, 6)), scale, zero)
    weights = net.DequantizeLinear(codes(np.int8, 16, 32, 3, 3), scale, np.int8(0))
    outputs = [net.QuantizeLinear(net.Conv(x, weights, pads=[n] * 4), scale, zero) for n in (0, 1)]
    graph = graph_of(net.model(*outputs), net.feeds, tmp_path)
    offers = [o for o in backend_for().rule().offers(Region.whole(graph)) if o.label == "quantized"]
    assert sorted(index for offer in offers for index in offer.region.indices) == list(range(8))
