import ctypes
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from collage.backends.dnnl import Dnnl
from collage.bundle.steps import Toolchain, write_steps
from collage.cli.main import main
from collage.confirm.accuracy import error
from collage.files import sha256
from collage.graph.region import Region
from collage.kernels.family import Routine
from collage.plan.candidate import Candidate
from collage.plan.machine import this_isa
from collage.plan.target import BackendSpec, Target
from collage.rules import Offer
from collage.runtime.steps import load_steps
from tests.bundles import IMAGE, convolutions
from tests.kernels.harness import assert_agrees, reference
from tests.kernels.test_conv import convolve
from tests.nets import Net, graph_of, noise, on_host

pytestmark = [
    pytest.mark.skipif(this_isa().architecture != "x86_64", reason="dnnl is for x86-64"),
    pytest.mark.usefixtures("onednn"),
]

TOLERANCE = 1e-5
BACKEND = Dnnl(BackendSpec("dnnl"), Target(threads=2))


@cache
def linked():
    """One library serves every layer, so it is made once."""
    folder = tempfile.TemporaryDirectory()
    objects = {BACKEND.symbol(Routine()): BACKEND.compile(Routine())}
    return Toolchain({"dnnl": BACKEND}, objects).link(Path(folder.name)), folder


class Linked(Toolchain):
    def link(self, folder):
        library = linked()[0]
        if not (folder / library.path.name).exists():
            for path in (library.path, *library.needs):
                (folder / path.name).symlink_to(path)
        return library


def whole_offer(model, feeds, folder):
    region = Region.whole(graph_of(model, feeds, folder))
    return next((offer for offer in BACKEND.rule().offers(region) if offer.region == region), None)


@contextmanager
def layers(model, feeds):
    """The whole model as one node, in each variant. A declined call raises."""
    with tempfile.TemporaryDirectory() as name:
        offer = whole_offer(model, feeds, Path(name))
        assert offer and BACKEND.check(offer) is None
        runs = []
        for number, variant in enumerate(BACKEND.variants(offer)):
            (folder := Path(name, f"variant{number}")).mkdir()
            candidate = Candidate(offer.region, "dnnl", offer.label, variant)
            toolchain = Linked({"dnnl": BACKEND}, {})
            steps = write_steps(offer.region.graph, [candidate], toolchain, folder)
            run = load_steps(folder, steps, steps[0].outputs, threads=2)
            runs.append(lambda inputs, run=run: run(inputs)[0])
        yield runs


def check(model, cases):
    with layers(model, cases[0][0]) as runs:
        for run in runs:
            assert_agrees(run, cases, TOLERANCE)


@st.composite
def convolution_attributes(draw):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    taps, dilations = per_axis(1, (9, 5, 3)[rank - 1]), per_axis(1, 3)
    group = draw(st.sampled_from([1, 1, 1, 2, 3, 16]))
    channels, filters = (draw(st.sampled_from([1, 3, 8, 16, 20])) for _ in range(2))
    if group == 16:
        channels, filters = 1, draw(st.sampled_from([1, 1, 2]))
    pads = per_axis(0, 4) + per_axis(0, 4)
    least = [(k - 1) * d + 1 for k, d in zip(taps, dilations, strict=True)]
    least = [max(1, n - pads[i] - pads[rank + i]) for i, n in enumerate(least)]
    shapes = [
        (draw(st.integers(1, 3)), group * channels, *np.add(least, per_axis(0, 40 // rank**2)))
        for _ in range(2)
    ]
    attributes = {"strides": per_axis(1, 3), "dilations": dilations, "pads": pads, "group": group}
    return shapes, noise(group * filters, channels, *taps), attributes


@settings(max_examples=40)
@given(convolution_attributes())
def test_convolutions_of_any_attributes_shape_and_infinities(layer):
    shapes, weights, attributes = layer
    inputs = [noise(*shape) for shape in (*shapes, shapes[0])]
    inputs[2].flat[[0, inputs[2].size // 2, -1]] = np.inf, -np.inf, np.inf
    bias, cases = noise(len(weights)), []
    for x in inputs:
        with np.errstate(invalid="ignore"):
            y = convolve(x, weights, **attributes) + bias.reshape(-1, *[1] * (x.ndim - 2))
        residual = noise(*y.shape, seed=1)
        y = np.where(y > 0, y, y / 4) + residual
        cases.append(({"x": x, "r": residual}, y.astype(np.float32)))
    net = Net()
    x, residual = (
        net.input(name, array, [None, array.shape[1], *[None] * (array.ndim - 2)])
        for name, array in cases[0][0].items()
    )
    y = net.LeakyRelu(net.Conv(x, weights, bias, **attributes), alpha=0.25)
    check(net.model(net.Add(residual, y)), cases)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_padding_follows_the_size_of_each_call(auto_pad):
    net = Net()
    x = net.input("x", noise(1, 16, 9, 9), [1, 16, None, None])
    model = net.model(net.Conv(x, noise(16, 16, 4, 3), strides=[3, 2], auto_pad=auto_pad))
    samples = [{"x": noise(1, 16, size, 20 - size)} for size in (9, 10, 11)]
    check(model, [(feeds, on_host(model, feeds)[0]) for feeds in samples])


def erf_gate(net, x, op="Div", number=2**0.5):
    return net.Add(net.Erf(getattr(net, op)(x, number)), 1.0)


ACTIVATIONS = {
    **{
        name: lambda net, x, name=name: getattr(net, name)(x)
        for name in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu")
    },
    "clip": lambda net, x: net.Clip(x, 0.0, 6.0),
    "clip from below": lambda net, x: net.Clip(x, -1.0),
    "tanh gelu": lambda net, x: net.Gelu(x, approximate="tanh"),
    "swish": lambda net, x: net.Mul(net.Sigmoid(x), x),
    "hard swish": lambda net, x: net.Mul(x, net.HardSigmoid(x, alpha=0.3, beta=0.4)),
    "gelu halved last": lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x)), 0.5),
    "gelu halved first": lambda net, x: net.Mul(net.Mul(0.5, x), erf_gate(net, x)),
    "gelu halved gate": lambda net, x: net.Mul(x, net.Mul(erf_gate(net, x, "Mul", 0.5**0.5), 0.5)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_activations_are_right_for_small_large_and_infinite_values(op, name):
    net = Net()
    shape, weights = ((1, 1, 3, 7), (16, 1, 1, 1)) if op == "Conv" else ((21, 1), (1, 16))
    x = net.input("x", noise(*shape))
    y = getattr(net, op)(x, np.linspace(-1, 1, 16, dtype=np.float32).reshape(weights))
    model = net.model(ACTIVATIONS[name](net, y))
    samples = [{"x": noise(*shape) * np.float32(s)} for s in (0.1, 3, 100, 1e15, 1e38, np.inf)]
    may_decline = this_isa().lanes == 16 and "gelu" in name.lower() and "tanh" not in name
    with layers(model, net.feeds) as runs:
        for run, feeds in product(runs, samples):
            try:
                output = run(feeds)
            except Exception as refusal:
                assert may_decline and abs(feeds["x"]).max() > 1e37 and "declined" in str(refusal)
            else:
                assert error(output, on_host(model, feeds)[0]) <= TOLERANCE, feeds["x"].max()


def test_normalisation_and_biases_are_folded():
    net = Net()
    x, residual = net.input("x", noise(2, 3, 9, 9)), net.input("r", noise(2, 16, 7, 7))
    variance = net._named(noise(16, seed=3) ** 2)  # It is the scale too: one value read twice.
    statistics = variance, noise(16, seed=1), noise(16, seed=2), variance
    y = net.BatchNormalization(net.Conv(x, noise(16, 3, 3, 3), noise(16)), *statistics, epsilon=0.1)
    model = net.model(net.Relu(net.Add(net.Tanh(net.Add(noise(16, 1, 1), y)), residual)))
    check(model, [(net.feeds, reference(model, net.feeds))])


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 9), max_size=3), st.integers(1, 70), st.integers(1, 70), st.booleans()
)
def test_products_of_any_shape(rows, depth, columns, transposed):
    net, open_sizes = Net(), [None] * len(rows)
    x = net.input("x", noise(*rows, depth), [*open_sizes, depth])
    residual = net.input("r", noise(*rows, columns, seed=1), [*open_sizes, columns])
    weights, bias = noise(depth, columns), noise(columns, seed=2)
    if len(rows) == 1:
        given = weights.T.copy() if transposed else weights
        y = net.Gemm(x, given, bias, alpha=0.5, beta=2.0, transB=int(transposed))
    else:
        y = net.Add(net.MatMul(x, weights), bias)
    model = net.model(net.Add(y, residual))
    later = [size + 13 for size in rows]
    samples = [net.feeds, {"x": noise(*later, depth), "r": noise(*later, columns)}]
    samples[1]["x"].flat[-1] = np.inf
    if rows:
        samples.append({name: array[:0] for name, array in net.feeds.items()})
    check(model, [(feeds, reference(model, feeds)) for feeds in samples])


def test_blocks_of_16_channels_on_any_cpu(monkeypatch):
    """The host's reorders are as wide as this CPU has them, so the test does that part."""

    def blocked(x):
        return x.reshape(len(x), -1, 16, x[0, 0].size).swapaxes(2, 3).reshape(x.shape)

    def without_reorders(candidate):
        call = Dnnl(BACKEND.spec, replace(BACKEND.target, isa="avx512")).call(candidate)
        assert call.blocked == {"input", "residual", "output"}
        return replace(call, blocked=frozenset())

    net = Net()
    x, residual = net.input("x", noise(2, 32, 7, 9)), net.input("r", noise(2, 48, 5, 7))
    model = net.model(net.Add(net.Conv(x, noise(48, 32, 3, 3), noise(48)), residual))
    monkeypatch.setattr(BACKEND, "call", without_reorders)
    monkeypatch.setattr(BACKEND, "variants", lambda offer: [(("blocked", 1),)])
    feeds = {name: blocked(array) for name, array in net.feeds.items()}
    check(model, [(feeds, blocked(on_host(model, net.feeds)[0]))])


def test_concurrent_calls_with_more_shapes_than_a_node_keeps():
    net = Net()
    x = net.input("x", noise(1, 16, 5, 5), [1, 16, 5, None])
    model = net.model(net.Relu(net.Conv(x, noise(16, 16, 3, 3), pads=[1] * 4)))
    samples = [{"x": noise(1, 16, 5, width)} for width in range(1, 41)]
    check(model, [(feeds, on_host(model, feeds)[0]) for feeds in samples])


@pytest.mark.parametrize(
    "tail",
    [
        lambda net, y: net.Mul(net.Mul(y, erf_gate(net, y, number=1.5)), 0.5),
        lambda net, y: net.Mul(net.Mul(y, erf_gate(net, y)), 0.4),
        lambda net, y: net.Mul(y, net.Sigmoid(net.input("other", noise(4, 6)))),
        lambda net, y: net.Add(y, y),
        lambda net, y: net.LeakyRelu(y, alpha=0.0),
        lambda net, y: net.Add(y, noise(4, 1)),
        lambda net, y: net.Add(y, noise(1, 1, 6)),
        lambda net, y: net.Clip(y, 1.0, -1.0),
        lambda net, y: net.Clip(y, net.input("low", noise())),
    ],
)
def test_what_only_looks_like_a_post_op_is_refused(tail, tmp_path):
    net = Net()
    y = tail(net, net.MatMul(net.input("x", noise(4, 5)), noise(5, 6)))
    region = Region.whole(graph_of(net.model(y), net.feeds, tmp_path))
    assert BACKEND.check(Offer(region, "product"))


def test_a_residual_that_broadcasts_in_a_later_call_is_declined():
    net = Net()
    x, residual = net.input("x", noise(4, 5)), net.input("r", noise(4, 6), [None, 6])
    model = net.model(net.Add(net.MatMul(x, noise(5, 6)), residual))
    with layers(model, net.feeds) as (run,), pytest.raises(Exception, match="declined"):
        run(net.feeds | {"r": noise(1, 6)})


@cache
def mixed():
    pins = {"first*": "tvm", "second*": "dnnl", "head*": "ort"}
    options = {"strategy": "greedy", "estimator": "mock", "budget": 1, "threads": 2}
    return collage.optimize(convolutions(), inputs={"image": IMAGE}, pin=pins, **options)


STOCK = """
import glob, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(glob.glob(f"{sys.argv[1]}/libcollage-*.so")[0])
session = onnxruntime.InferenceSession(f"{sys.argv[1]}/model.onnx", options)
numpy.savez("outputs.npz", *session.run(None, {"image": numpy.load("image.npy")}))
assert "collage" not in sys.modules
print(open("/proc/self/maps").read())
"""


def test_a_bundle_of_dnnl_and_tvm_regions_runs_in_stock_onnx_runtime(tmp_path):
    mixed().save(tmp_path / "built")
    bundle = (tmp_path / "built").rename(tmp_path / "moved: $x é")
    nodes = onnx.load(bundle / "model.onnx", load_external_data=False).graph.node
    assert [node.op_type for node in nodes][:3] == ["ReorderInput", "Kernel", "Kernel"]
    image = noise(2, 32, 11, 17)
    np.save(tmp_path / "image.npy", image)
    environment = {name: value for name, value in os.environ.items() if name != "DNNLROOT"}
    command = [sys.executable, "-c", STOCK, bundle]
    maps = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert f"{bundle}/dnnl-" in maps and os.environ["DNNLROOT"] + "/lib/libdnnl" not in maps
    outputs = list(np.load(tmp_path / "outputs.npz").values())
    assert error(outputs, on_host(convolutions(), {"image": image})) < 1e-4


def test_a_bundle_has_the_terms_of_its_copy_and_says_what_was_changed(tmp_path):
    mixed().save(tmp_path)
    notices = (tmp_path / "NOTICES.txt").read_text()
    assert all(words in notices for words in ("has changed", "END OF TERMS", "Xbyak"))
    mixed().save(tmp_path)


def test_the_copy_does_not_take_the_place_of_the_users_own_onednn():
    ctypes.CDLL(str(linked()[0].path))
    with pytest.raises(OSError):
        ctypes.CDLL("libdnnl.so.3", os.RTLD_NOLOAD)


@pytest.mark.parametrize("problem", ["missing", "cut short"])
def test_a_bundle_with_a_damaged_copy_is_refused(problem, tmp_path):
    mixed().save(tmp_path / "bundle")
    (copy,) = (tmp_path / "bundle").glob("dnnl-*.so")
    copy.unlink() if problem == "missing" else os.truncate(copy, 1 << 20)
    with pytest.raises(collage.InputError, match=f"{copy.name} is {problem}"):
        collage.load(tmp_path / "bundle")


def test_where_the_copy_needs_a_newer_system_the_model_runs_on_the_host(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS")
    mixed().save(bundle := tmp_path / "bundle")
    (copy,) = bundle.glob("dnnl-*.so")
    digest = sha256(copy)
    copy.write_bytes(copy.read_bytes().replace(b"GLIBCXX_3.4.21", b"GLIBCXX_3.4.99", 1))
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace(digest, sha256(copy)))
    np.savez(tmp_path / "x.npz", image=IMAGE)
    command = [sys.executable, "-m", "collage", "run", "bundle", "--inputs", "x.npz", "-o", "y.npz"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "GLIBCXX_3.4.99" in ran.stderr and "plain" in ran.stderr
    outputs = list(np.load(tmp_path / "y.npz").values())
    assert error(outputs, on_host(convolutions(), {"image": IMAGE})) < 1e-5


def test_a_bundle_without_dnnl_regions_carries_no_copy(tmp_path):
    assert not BACKEND.carry(["kernel_of_another_backend"], tmp_path)
    assert not list(tmp_path.iterdir())


def listed(capsys):
    assert main(["backends", "--json"]) == 0
    return next(row for row in json.loads(capsys.readouterr().out) if row["name"] == "dnnl")


@pytest.mark.parametrize("place", ["DNNLROOT", "CONDA_PREFIX", "sys.prefix"])
def test_it_is_found(place, monkeypatch, capsys):
    root = os.environ["DNNLROOT"]
    monkeypatch.delenv("DNNLROOT")
    monkeypatch.setattr(place, root) if "." in place else monkeypatch.setenv(place, root)
    row = listed(capsys)
    assert row["available"] and row["version"].startswith("3.")


@pytest.mark.parametrize(("runtime", "cause"), [(None, "is not in"), ("OMP", "not a threadpool")])
def test_another_build_or_none_gets_the_install_command(
    runtime, cause, tmp_path, monkeypatch, capsys
):
    if runtime:
        real, headers = Path(os.environ["DNNLROOT"]), "include/oneapi/dnnl"
        (tmp_path / "lib").symlink_to(real / "lib")
        (tmp_path / headers).mkdir(parents=True)
        for name in ("dnnl_config.h", "dnnl_version.h"):
            text = (real / headers / name).read_text()
            text = text.replace(
                "RUNTIME DNNL_RUNTIME_THREADPOOL", f"RUNTIME DNNL_RUNTIME_{runtime}"
            )
            (tmp_path / headers / name).write_text(text)
    monkeypatch.setenv("DNNLROOT", str(tmp_path))
    reason = listed(capsys)["reason"]
    assert cause in reason and "conda install -c conda-forge 'onednn=3=threadpool*'" in reason
