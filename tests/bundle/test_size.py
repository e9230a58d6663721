"""Each weight is stored once, and a lowered bundle without its fallback is smaller still."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import collage
from collage.bundle.derivation import derivation
from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.cost import Seconds
from tests.bundles import IMAGE, built, convolutions
from tests.nets import Net, noise, on_host

KERNELS = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "threads": 2}


def weights_in(folder):
    return sum(p.stat().st_size for p in folder.iterdir() if p.suffix in (".data", ".kernels"))


def saved_with_a_right_source(model, feeds, folder, limit=2e-6, **options):
    collage.build(model, collage.partition(model, inputs=feeds, **KERNELS | options)).save(folder)
    assert list(folder.glob("libcollage-*.so"))
    onnx.checker.check_model(folder / "source.onnx")
    source = onnxruntime.InferenceSession(folder / "source.onnx")
    assert worst_error(source.run(None, feeds), on_host(model, feeds)) < limit


@pytest.mark.parametrize("is_normalised", [False, True])
def test_convolutions_that_the_host_lays_out_are_stored_once(is_normalised, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 3, 12, 12))
    for seed, (filters, channels, groups) in enumerate([(96, 3, 1), (96, 1, 96), (124, 96, 1)]):
        x = net.Conv(x, noise(filters, channels, 5, 5) / 9, group=groups, pads=[2] * 4)
        if is_normalised:
            statistics = (noise(filters, seed=seed + i) for i in range(3))
            x = net.BatchNormalization(x, *statistics, 1 + noise(filters) ** 2)
    model = net.model(net.MatMul(x, noise(12, 16)))
    pins = {node.op_type: "ort" for node in model.graph.node[:-1]}
    saved_with_a_right_source(model, net.feeds, tmp_path, pin=pins)
    assert weights_in(tmp_path) < 1.05 * model.ByteSize()
    assert not (tmp_path / "source.onnx.data").exists()


def test_layers_that_a_kernel_joins_are_stored_once(tmp_path):
    net = Net()
    x = net.input("x", noise(1, 9, 256))
    products = (net.MatMul(x, noise(256, 128, seed=seed)) for seed in range(3))
    model = net.model(*(net.Add(y, noise(128, seed=i)) for i, y in enumerate(products)))
    saved_with_a_right_source(model, net.feeds, tmp_path)
    assert weights_in(tmp_path) < 1.05 * model.ByteSize()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_weights_that_are_halves_are_stored_so(dtype, tmp_path):
    net, halves = Net(), (noise(256, 256) / 16).astype(np.float16)
    x = net.input("x", noise(9, 256).astype(dtype))
    model = net.model(net.Softmax(net.MatMul(x, halves.astype(dtype))))
    saved_with_a_right_source(onnx.shape_inference.infer_shapes(model), net.feeds, tmp_path)
    assert weights_in(tmp_path) < 1.1 * halves.nbytes


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 9))
def test_weights_that_differ_in_one_place_are_not_derived(filters, channels, seed):
    stored = noise(filters, channels, 2, 1, seed=seed)
    wanted = stored * (2 + noise(filters, 1, 1, 1) ** 2)
    assert [move.op for move in derivation(stored, wanted)] == ["Mul"]
    wanted[-1, -1, -1] *= np.float32(1.00001)
    assert derivation(stored, wanted) == []


class PrefersRungs:
    def estimate(self, candidates):
        return {c: Seconds(9.0 if c.on_host else 1.0 if c.rung else 5.0) for c in candidates}


def test_a_lowered_bundle_without_its_fallback_is_smaller_than_the_model(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(24, 1024)), noise(1024, 1024)))
    samples = [{"x": noise(24, 1024, seed=seed)} for seed in range(9)]
    options = {"backends": "tvm", "estimator": PrefersRungs(), "accuracy": {"error": 0.05}}
    result = collage.build(model, collage.partition(model, inputs=samples[1:], **options))
    result.save(tmp_path / "whole")
    result.save(lean := tmp_path / "lean", fallback=False)
    assert sum(path.stat().st_size for path in lean.iterdir()) < 0.7 * model.ByteSize()
    session, whole = collage.load(lean, strict=True), collage.load(tmp_path / "whole")
    assert np.array_equal(session.run(None, samples[0]), whole.run(None, samples[0]))
    assert session.get_modelmeta().graph_name == model.graph.name
    with pytest.raises(Exception, match=r"(?s)declined.*without --no-fallback"):
        session.run(None, {"x": np.full((24, 1024), np.inf, np.float32)})


@pytest.mark.parametrize("kind", ["host", "kernel", "mixed"])
def test_any_bundle_answers_without_its_fallback(kind, tmp_path):
    built(kind).save(tmp_path, fallback=False)
    assert not list(tmp_path.glob("source*"))
    feeds = {"image": IMAGE}
    assert (
        worst_error(collage.load(tmp_path).run(None, feeds), on_host(convolutions(), feeds)) < 1e-4
    )


def test_what_needs_the_fallback_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(convolutions(), "model.onnx")
    built("kernel").plan.save("plan.json")
    assert main(["build", "model.onnx", "plan.json", "--no-fallback", "-o", "lean"]) == 0
    assert main(["bench", "lean"]) == 2
    assert "build it with its fallback" in capsys.readouterr().err
    monkeypatch.setattr("collage.runtime.manifest.fits_here", lambda isa: False)
    with pytest.raises(collage.InputError, match="does not fit this machine"):
        collage.load("lean")
