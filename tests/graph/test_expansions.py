"""Fused ops, against the host's own kernels for them."""

import json

import numpy as np
import onnx
import pytest

import collage
from collage.graph.extract import whole_model
from collage.graph.fused import fused_again, with_layers_apart
from collage.graph.host import literal_session, with_outputs
from collage.graph.prepare import open_model, prepare
from collage.runtime import ort
from tests.nets import Net, assert_close, noise, on_host

WIDTH, HEADS = 32, 4
KERNELS = {"backends": "tvm", "strategy": "greedy", "estimator": "mock"}


def sample(batch, length):
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return {"x": noise(batch, length, WIDTH), "mask": mask.astype(np.int32)}


def model_with(layer, opset=17):
    net, feeds = Net(opset), sample(2, 9)
    x = net.input("x", feeds["x"], ["batch", "length", WIDTH])
    outputs = layer(net, x, net.input("mask", feeds["mask"], ["batch", "length"]))
    # Like some files of the host's optimiser, it does not import the fused ops' domain.
    return net.model(*([outputs] if isinstance(outputs, str) else filter(None, outputs)))


def attention(net, x, mask, *more, columns=3 * WIDTH, **attributes):
    weights = noise(WIDTH, columns) / 6, noise(columns)
    attributes |= {"num_heads": HEADS, "domain": "com.microsoft"}
    return net.Attention(x, *weights, mask, *more, **attributes)


def multi_head(net, x, bias, mask):
    tensors = (net.MatMul(x, noise(WIDTH, WIDTH, seed=seed) / 6) for seed in range(3))
    return net.MultiHeadAttention(*tensors, bias, mask, num_heads=HEADS, domain="com.microsoft")


def standard(net, x, mask, heads=False, additive=False, shared=HEADS, **attributes):
    """Its mask hides all keys from some queries."""
    counts = HEADS, shared, shared
    tensors = [net.MatMul(x, noise(WIDTH, 8 * n, seed=seed) / 6) for seed, n in enumerate(counts)]
    if heads:
        tensors = [
            net.Transpose(net.Reshape(t, [0, 0, n, 8]), perm=[0, 2, 1, 3])
            for t, n in zip(tensors, counts, strict=True)
        ]
    else:
        attributes |= {"q_num_heads": HEADS, "kv_num_heads": shared}
    if mask:
        pairs = net.Mul(net.Unsqueeze(mask, [1, 2]), net.Unsqueeze(mask, [1, 3]))
        mask = net.Log(net.Cast(pairs, to=1)) if additive else net.Cast(pairs, to=9)
    return net.Attention(*tensors, mask, **attributes)


def with_past(net, x, **attributes):
    """Its past is longer than its new keys."""
    past = net.Transpose(net.Reshape(net.Concat(x, x, axis=1), [0, 0, HEADS, 8]), perm=[0, 2, 1, 3])
    counts = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
    inputs = x, net.Sin(x), net.Cos(x), "", past, net.Tanh(past)
    return net.Attention(*inputs, out=["y", "keys", "values"], **counts, **attributes)


def spectra(net, x, *frame, **attributes):
    return net.STFT(net.Reshape(net.Mul(x, 0.1), [0, -1, 1]), 5, *frame, **attributes)


def skip(op, parameters, outputs):
    def layer(net, x, mask):
        factors = (noise(WIDTH, seed=seed) for seed in range(parameters))
        attributes = {"epsilon": 0.01, "domain": "com.microsoft"}
        return getattr(net, op)(x, net.Relu(x), *factors, out=outputs, **attributes)

    return layer


LAYERS = {
    "masked": attention,
    "unmasked": lambda net, x, mask: attention(net, x, "", scale=0.1),
    "softly masked": lambda net, x, mask: attention(net, x, mask, mask_filter_value=-1.0),
    "lengths": lambda net, x, mask: attention(net, x, net.ReduceSum(mask, [1], keepdims=0)),
    "uneven": lambda net, x, mask: attention(
        net, x, mask, columns=80, qkv_hidden_sizes=[16, 16, 48]
    ),
    "multi-head": lambda net, x, mask: multi_head(net, x, noise(3 * WIDTH), mask),
    "bare multi-head": lambda net, x, mask: multi_head(net, x, "", ""),
    "standard": standard,
    "standard with heads": lambda net, x, mask: standard(net, x, mask, heads=True, scale=0.3),
    "standard causal": lambda net, x, mask: standard(net, x, "", is_causal=1),
    "standard causal and masked": lambda net, x, mask: standard(net, x, mask, True, is_causal=1),
    "standard with a bias": lambda net, x, mask: standard(net, x, mask, additive=True),
    "standard with shared keys": lambda net, x, mask: standard(net, x, mask, shared=2),
    "standard with shared heads": lambda net, x, mask: standard(net, x, mask, True, shared=2),
    "standard with a past": lambda net, x, mask: with_past(net, x),
    "standard causal with a past": lambda net, x, mask: with_past(net, x, is_causal=1),
    "spectra": lambda net, x, mask: spectra(net, x, noise(20)),
    "whole spectra": lambda net, x, mask: spectra(net, x, "", 16, onesided=0),
    "skip": skip("SkipLayerNormalization", 1, ["y"]),
    "skip with sum": skip("SkipLayerNormalization", 3, ["y", "", "", "sum"]),
    "skip RMS": skip("SkipSimplifiedLayerNormalization", 2, ["y", "", "", "sum"]),
}


def expanded(model, folder):
    graph = prepare(
        open_model(model, folder), [sample(2, 9)], threads=1, freeze=False, rewrite=True
    )
    return whole_model(graph)


def fused_ops(model):
    nodes = model.graph.node
    return [
        n.op_type
        for n in nodes
        if n.domain == "com.microsoft" or n.op_type in ("Attention", "STFT")
    ]


def assert_alike(run, model):
    for feeds in (sample(2, 9), sample(1, 1), sample(3, 40)):
        for actual, expected in zip(run(None, feeds), on_host(model, feeds), strict=False):
            assert_close(actual, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_the_parts_compute_what_the_whole_does(name, tmp_path):
    is_recent = name == "lengths" or "standard" in name or "spectra" in name
    model = model_with(LAYERS[name], opset=23 if is_recent else 11)
    parts = expanded(model, tmp_path)
    is_masked = "standard" in name and name != "standard causal" and "past" not in name
    if ort.RELEASE < (1, 28) and is_masked:
        assert fused_ops(parts) == ["Attention"]  # That host has other answers for masked queries.
        return
    assert not fused_ops(parts)
    assert fused_ops(fused_again(parts)) == fused_ops(model)
    assert_alike(literal_session(parts, tmp_path).run, model)
    watched = with_outputs(parts, [name for node in parts.graph.node for name in node.output])
    assert not fused_ops(fused_again(watched)) or name == "skip RMS"
    for node in parts.graph.node:
        node.ClearField("doc_string")
    assert_alike(literal_session(parts, tmp_path).run, model)


@pytest.mark.parametrize(
    "layer",
    [
        lambda net, x, mask: attention(net, x, mask, unidirectional=1),
        lambda net, x, mask: attention(net, x, net.ReduceMax(mask, axes=[1], keepdims=0)),
        pytest.param(
            skip("SkipLayerNormalization", 2, ["y", "mean"]),
            marks=pytest.mark.skipif(ort.RELEASE < (1, 30), reason="The host computes no mean."),
        ),
    ],
)
def test_a_rare_form_stays_whole(layer, tmp_path):
    model = model_with(layer)
    assert fused_ops(fused_again(parts := expanded(model, tmp_path))) == fused_ops(parts) != []


@pytest.mark.parametrize("size", [20, 32])
def test_parts_of_a_spectrum_that_should_be_zero_keep_the_hosts_signs(size, tmp_path):
    """A phase of pi or of -pi follows from them."""
    model = model_with(lambda net, x, mask: spectra(net, x, np.hanning(size).astype("f")))
    parts, feeds = expanded(model, tmp_path), sample(3, 40)
    assert not fused_ops(parts)
    results = literal_session(parts, tmp_path).run(None, feeds), on_host(model, feeds)
    actual, expected = (np.sign(spectrum[:, :, [0, -1], 1]) for (spectrum,) in results)
    assert np.mean(actual == expected) > 0.95


@pytest.mark.parametrize(("opset", "sizes"), [(11, []), (13, [[1, 3]])])
def test_a_split_of_channels_becomes_slices(opset, sizes, tmp_path):
    def layer(net, x, mask):
        image = net.Transpose(net.Reshape(x, [0, 0, 4, 8]), perm=[0, 2, 1, 3])
        return net.Split(image, *sizes, axis=1, out=["low", "high"])

    parts = expanded(model := model_with(layer, opset), tmp_path)
    assert [node.op_type for node in parts.graph.node].count("Slice") == 2
    assert [node.op_type for node in fused_again(parts).graph.node].count("Split") == 1
    assert_alike(literal_session(parts, tmp_path).run, model)


def block(net, x, mask):
    x = skip("SkipLayerNormalization", 3, "normal")(net, attention(net, x, mask), mask)
    x = net.BiasGelu(net.MatMul(x, noise(WIDTH, 48) / 6), noise(48), domain="com.microsoft")
    return net.FastGelu(net.QuickGelu(x, domain="com.microsoft"), domain="com.microsoft")


def test_kernels_take_the_parts_and_the_fallback_keeps_the_whole(tmp_path):
    model = model_with(block)
    collage.partition(model, inputs=sample(2, 9), **KERNELS).save(tmp_path / "plan.json")
    result = collage.build(model, tmp_path / "plan.json")
    result.save(tmp_path / "bundle")
    assert {"attention", "product", "chain"} <= {region.label for region in result.plan.regions}
    assert not fused_ops(onnx.load(tmp_path / "bundle/model.onnx"))
    assert sorted(fused_ops(onnx.load(tmp_path / "bundle/source.onnx"))) == sorted(fused_ops(model))
    assert_alike(collage.load(tmp_path / "bundle", strict=True).run, model)


def test_a_pin_and_its_plan_still_name_the_fused_op(tmp_path):
    model = model_with(block)
    plan = collage.partition(model, inputs=sample(2, 9), pin={"normal": "ort"}, **KERNELS)
    plan.save(tmp_path / "plan.json")
    assert "rewritten" not in json.loads((tmp_path / "plan.json").read_text())
    collage.build(model, tmp_path / "plan.json").save(tmp_path / "bundle")
    assert "SkipLayerNormalization" in fused_ops(onnx.load(tmp_path / "bundle/model.onnx"))


@pytest.mark.parametrize(
    ("layer", "op", "is_whole"),
    [
        (attention, "Attention", False),
        (skip("SkipLayerNormalization", 2, "y"), "SkipLayerNormalization", True),
    ],
)
def test_an_op_with_several_products_is_priced_in_parts(layer, op, is_whole, tmp_path):
    model = open_model(model_with(layer), tmp_path)
    graph = prepare(model, [sample(2, 9)], threads=1, freeze=False, rewrite=True)
    priced = fused_again(with_layers_apart(whole_model(graph)))
    assert (op in {node.op_type for node in priced.graph.node}) == is_whole
    assert op in {node.op_type for node in fused_again(whole_model(graph)).graph.node}
