"""Convolutions and products, on each backend that takes them."""

from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.gpu.codegen.tiling import Tiling
from tests.gpu.harness import backends, check, gelu, is_emulated, weights
from tests.nets import Net, noise

RUNGS = {
    "nvrtc": ("", "fp16", "bf16"),
    "cublas": ("", "tf32", "fp16", "bf16"),
    "cudnn": ("", "tf32", "fp16", "bf16"),
    "cutlass": ("", "tf32", "fp16", "bf16"),
}


def on(*names):
    return pytest.mark.parametrize(("backend", "rung"), [(n, r) for n in names for r in RUNGS[n]])


@on("nvrtc", "cudnn", "cutlass")
def test_a_convolution_with_a_normalisation_a_residual_and_relu(backend, rung):
    net = Net()
    x, residual = net.input("x", noise(2, 16, 7, 9)), net.input("r", noise(2, 24, 7, 9))
    y = net.Conv(x, weights(24, 16, 3, 3), noise(24), pads=[1] * 4)
    y = net.BatchNormalization(
        y, noise(24, seed=1), noise(24, seed=2), noise(24), 1 + noise(24) ** 2
    )
    assert len(check(net, net.Relu(net.Add(y, residual)), backend, rung=rung)) == 1


@on("nvrtc", "cudnn", "cutlass")
def test_a_stem_of_three_channels(backend, rung):
    net = Net()
    x = net.input("x", noise(1, 3, 17, 20))
    y = net.Conv(x, weights(16, 3, 7, 7), pads=[3] * 4, strides=[2, 2])
    check(net, y, backend, rung=rung)


@on("nvrtc", "cublas", "cutlass")
def test_a_product_with_a_bias_and_a_residual(backend, rung):
    net = Net()
    x, residual = net.input("x", noise(3, 25, 200)), net.input("r", noise(3, 25, 40))
    y = net.Add(net.Add(noise(40), net.MatMul(x, weights(200, 40))), residual)
    assert len(check(net, y, backend, rung=rung)) == 1


@pytest.mark.parametrize("backend", ["nvrtc", "cublas", "cutlass"])
def test_a_gemm_with_its_factors_and_a_pointwise_convolution(backend):
    net = Net()
    y = net.Relu(net.Conv(net.input("x", noise(2, 8, 3, 2)), weights(12, 8, 1, 1), noise(12)))
    y = net.Gemm(net.Flatten(y), weights(72, 20).T, noise(1, 20), alpha=0.5, beta=2.0, transB=1)
    assert len(check(net, y, backend)) == 3


@pytest.mark.parametrize(
    ("backend", "rung"), [(b, r) for b in ("nvrtc", "cutlass") for r in ("", "fp16")]
)
@pytest.mark.parametrize("activation", [gelu, lambda net, x: net.Mul(x, net.Sigmoid(x))])
def test_gelu_and_swish_are_fused(backend, rung, activation):
    net = Net()
    y = net.Add(net.MatMul(net.input("x", 3 * noise(9, 32)), weights(32, 48)), noise(48))
    assert len(check(net, activation(net, y), backend, rung=rung)) == 1


@on("nvrtc", "cublas")
def test_products_of_one_input_are_stacked(backend, rung):
    net = Net()
    x = net.input("x", noise(2, 9, 64))
    products = [net.MatMul(x, weights(64, 40, seed=seed)) for seed in range(3)]
    outputs = [net.Add(y, noise(40, seed=i)) if i else y for i, y in enumerate(products)]
    check(net, outputs, backend, rung=rung, labels=["stack"])


@pytest.mark.parametrize("shape", [(2, 3, 12, 5), (12, 5), (1, 12, 5)])
def test_cublas_multiplies_computed_matrices(shape):
    net = Net()
    y = net.MatMul(net.input("a", noise(2, 3, 7, 12)), net.input("b", noise(*shape)))
    check(net, y, "cublas", labels=["batched"])


@pytest.mark.parametrize("groups", [2, 8])
def test_cudnn_takes_groups_and_dilations(groups):
    net = Net()
    filters = weights(8, 8 // groups, 3, 2)
    y = net.Conv(
        net.input("x", noise(2, 8, 9, 8)), filters, group=groups, dilations=[2, 1], pads=[1, 0] * 2
    )
    check(net, y, "cudnn", labels=["conv"])


@pytest.mark.parametrize("rung", ["", "fp16"])
@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(64, 32, 2, "gather", resident=2),
        Tiling(64, 96, 3, "patches", parts=3),
        Tiling(128, 64, 2, "gather", groups=2, parts=3),
        Tiling(64, 64, 4, "patches", teams=3),
        Tiling(128, 128, 3, "patches", teams=2),
        Tiling(128, 32, 5, "gather", teams=2),
        Tiling(256, 64, 2, "patches", groups=2),
        Tiling(128, 256, 2, "gather", groups=2),
    ],
    ids=str,
)
def test_each_kind_of_tiling(tiling, rung):
    """On a real GPU the image is large enough for each block to take several tiles."""
    backends("nvrtc")
    net, size = Net(), (15, 9) if is_emulated() else (151, 149)
    x, residual = net.input("x", noise(2, 64, *size)), net.input("r", noise(2, 72, *size))
    y = net.Conv(x, weights(72, 64, 3, 3), noise(72), pads=[1] * 4)
    check(net, net.Add(y, residual), rung=rung, knobs=asdict(tiling))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=16)
@given(
    st.integers(1, 9) | st.just(64), st.integers(1, 9), pairs, pairs, pairs,
    st.lists(st.integers(0, 3), min_size=4, max_size=4), st.sampled_from(["", "fp16"]),
)  # fmt: skip
def test_any_window_of_a_generated_convolution(
    channels, columns, taps, strides, dilations, pads, rung
):
    backends("nvrtc")
    net = Net()
    x, filters = net.input("x", noise(2, channels, 7, 8)), weights(columns, channels, *taps)
    y = net.Conv(x, filters, strides=strides, dilations=dilations, pads=pads)
    scale = np.linspace(1, 2, 2, dtype=np.float32).reshape(2, 1, 1, 1)
    check(net, net.Mul(y, scale), rung=rung, labels=["product"])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(auto_pad):
    net = Net()
    y = net.Conv(
        net.input("x", noise(1, 4, 8, 7)), weights(4, 4, 3, 2), strides=[2, 2], auto_pad=auto_pad
    )
    check(net, y)


@pytest.mark.parametrize("backend", ["nvrtc", "cudnn", "cutlass"])
def test_sequences_are_images_of_one_row(backend):
    net = Net()
    y = net.Conv(
        net.input("x", noise(2, 5, 21)), weights(12, 5, 3), noise(12), pads=[2, 2], dilations=[2]
    )
    y = net.Conv(net.Relu(y), weights(8, 12, 4), strides=[2])
    check(net, net.MaxPool(y, kernel_shape=[3], pads=[1, 1]), backend)


@pytest.mark.parametrize("taps", [(3, 3), (5, 2), (4,)])
def test_a_depthwise_convolution_with_its_epilogue(taps):
    net, rank = Net(), len(taps)
    x = net.input("x", noise(2, 12, *[9] * rank))
    y = net.Conv(
        x, weights(12, 1, *taps), noise(12), group=12, pads=[1] * 2 * rank, strides=[2] * rank
    )
    check(net, net.Clip(y, 0.0, 1.0), labels=["depthwise"])
