"""The GPU's backends where there is no GPU: plans, compiled source, and the emulated tests."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import collage
from collage.backends.registry import backends_of, with_backends
from collage.bundle.gpu_step import sources_alone
from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.cost import Seconds
from collage.errors import InputError
from collage.gpu.compilers import compile_all
from collage.plan.target import BackendSpec, Target
from collage.search.greedy import greedy_cover
from collage.search.offers import Offers
from tests.gpu import emulator
from tests.gpu.harness import gelu, weights
from tests.gpu.models import classifier, encoder
from tests.nets import Net, graph_of, noise, on_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA's packages are for Linux")

ROOT = Path(__file__).parents[2]
TARGET = """
[[backend]]
name = "cudnn"
[[backend]]
name = "cublas"
[[backend]]
name = "cutlass"
[[backend]]
name = "tensorrt"
version = "10.1"
"""


def placed(plan):
    """For each backend, the ops of its regions."""
    ops, found = {node.name: node.op for node in plan.survey.nodes}, {}
    for region in plan.regions:
        found.setdefault(region.backend, []).append(" ".join(map(ops.get, region.nodes)))
    return found


def greedily(net, output, *names):
    options = {"backends": names, "strategy": "greedy", "estimator": "mock"}
    return collage.partition(net.model(output), inputs=net.feeds, **options)


def test_a_model_is_placed_across_the_libraries_and_tensorrt_with_none_installed(tmp_path, capsys):
    net = Net()
    x = net.Relu(net.Conv(net.input("x", noise(1, 8, 6, 6)), weights(8, 8, 3, 3), noise(8)))
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    x = net.Relu(net.Add(net.MatMul(net.Tanh(x), weights(32, 16)), noise(16)))
    model = net.model(net.Softmax(gelu(net, net.MatMul(x, weights(16, 8)))))
    source, target, plan, parts = (
        str(tmp_path / n) for n in ("m.onnx", "t.toml", "p.json", "r.onnx")
    )
    onnx.save(model, source)
    Path(target).write_text(TARGET)
    assert not main(["partition", source, "--target", target, "--strategy", "greedy", "-o", plan])
    assert placed(collage.plan.plan.read_plan(Path(plan))) == {
        "cudnn": ["Conv Relu", "MaxPool", "Softmax"],
        "tensorrt": ["Flatten Tanh", "Div Erf Add Mul Mul"],
        "cublas": ["MatMul Add Relu", "MatMul"],
    }
    capsys.readouterr()
    assert not main(["explain", plan])
    assert "The GPU copies 4 tensors" in " ".join(capsys.readouterr().out.split())
    assert not main(["rewrite", source, plan, "-o", parts])
    rewritten = onnx.load(parts)
    assert {f.domain for f in rewritten.functions} == {
        "collage.cudnn",
        "collage.cublas",
        "collage.tensorrt",
    }
    assert worst_error(on_host(rewritten, net.feeds), on_host(model, net.feeds)) < 1e-6
    searched = placed(collage.partition(source, target=target, estimator="mock"))
    assert searched.keys() <= {"cudnn", "cublas", "cutlass", "tensorrt"}


def test_only_cutlass_fuses_an_exact_gelu():
    net = Net()
    y = gelu(net, net.Add(net.MatMul(net.input("x", noise(4, 16)), weights(16, 8)), noise(8)))
    assert placed(greedily(net, y, "cutlass")) == {"cutlass": ["MatMul Add Div Erf Add Mul Mul"]}
    assert placed(greedily(net, y, "cublas"))["cublas"] == ["MatMul Add"]


@pytest.mark.parametrize(
    ("backend", "filters", "attributes", "reason"),
    [
        ("cudnn", (8, 8, 3, 3), {"pads": [0, 0, 1, 1]}, "its padding differs between the sides"),
        ("cutlass", (8, 4, 3, 3), {"group": 2}, "it has groups"),
        ("cutlass", (6, 8, 3, 3), {}, "its columns are no multiple of 4"),
        ("cutlass", (8, 8, 33, 1), {}, "it has over 32 taps along an axis"),
        ("cublas", (8, 8, 1, 1), {"strides": [2, 2]}, "it is not pointwise"),
        ("nvrtc", (8, 4, 3, 3), {"group": 2}, "it is not depthwise"),
    ],
)
def test_a_library_refuses_what_is_past_its_limits(backend, filters, attributes, reason):
    net = Net()
    y = net.Conv(net.input("x", noise(1, 8, 40, 6)), weights(*filters), **attributes)
    plan = greedily(net, y, backend)
    assert placed(plan) == {"ort": ["Conv"]}
    assert [refusal.reason for refusal in plan.refused] == [reason]


def test_samples_of_too_many_shapes_are_refused():
    net = Net()
    model = net.model(net.Relu(net.input("x", noise(1), ["length"])))
    samples = [{"x": noise(length)} for length in range(1, 18)]
    plan = collage.partition(model, inputs=samples, backends=["nvrtc"], estimator="mock")
    assert [refusal.reason for refusal in plan.refused] == [
        "the samples have over 16 sets of shapes"
    ]


class Priced:
    """Microseconds for each op on the host. Any region takes 2 on the GPU."""

    def __init__(self, **on_host):
        self.on_host = on_host

    def estimate(self, candidates):
        return {
            c: Seconds(1e-6 * (self.on_host[c.region.nodes[0].op] if c.on_host else 2))
            for c in candidates
        }


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        (1000, {"nvrtc": ["MatMul", "Softmax", "MatMul"], "ort": ["CumSum Relu CumSum"]}),
        (5, {"ort": ["MatMul Softmax MatMul CumSum Relu CumSum"]}),
    ],
)
def test_copies_are_priced_as_cuts(product, expected):
    """Alone, Softmax is cheaper on the host, and Relu and the products are on the GPU."""
    net, axis = Net(), np.array(0)
    x = net.Softmax(net.MatMul(net.input("x", noise(4, 16)), weights(16, 16)))
    y = net.CumSum(net.Relu(net.CumSum(net.MatMul(x, weights(16, 16)), axis)), axis)
    estimator = Priced(MatMul=product, Softmax=1, Relu=10, CumSum=1)
    assert (
        placed(collage.partition(net.model(y), backends=["nvrtc"], estimator=estimator)) == expected
    )


def test_the_backends_of_a_target_share_one_architecture():
    def target(*archs):
        specs = (
            BackendSpec(n, settings={"arch": a})
            for n, a in zip(("cublas", "nvrtc"), archs, strict=True)
        )
        return backends_of(Target(backends=tuple(specs)))

    assert target(86, 0)["nvrtc"].arch == 86
    with pytest.raises(InputError, match="give them all the same arch"):
        assert target(80, 90)["nvrtc"].arch


def test_backends_says_what_each_lacks(monkeypatch):
    found = backends_of(with_backends(Target(), ["cublas", "cudnn", "cutlass"]))
    monkeypatch.setattr("collage.backends.gpu.installed_version", lambda name: None)
    monkeypatch.setattr("collage.gpu.compilers.nvcc", lambda: None)
    assert found["cudnn"].unavailable() == (
        "it is not installed: pip install cuda-bindings nvidia-cuda-nvrtc nvidia-cudnn-cu13"
    )
    assert re.search("nvidia-cutlass; nvcc was not found", found["cutlass"].unavailable())


@pytest.mark.parametrize("arch", [80, 90])
def test_nvrtc_compiles_the_generated_kernels(arch, tmp_path):
    specs = [BackendSpec(name, settings={"arch": arch}) for name in ("nvrtc", "cudnn", "cublas")]
    found, sources, labels = backends_of(Target(backends=tuple(specs))), set(), Counter()
    for number, (model, (feeds, *_)) in enumerate([classifier(), encoder()]):
        (folder := tmp_path / str(number)).mkdir()
        for candidate in greedy_cover(Offers(graph_of(model, feeds, folder), found, {})):
            sources.update(sources_alone(candidate, found))
            labels[candidate.backend, candidate.label] += 1
    assert labels["nvrtc", "attention"] and bool(labels["nvrtc", "product"]) == (arch == 90)
    assert [own for own in compile_all(list(sources), arch) if not isinstance(own, bytes)] == []


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return emulator.environment(tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("file", sorted(path.name for path in ROOT.glob("tests/gpu/test_*.py")))
def test_the_tests_that_need_a_gpu_pass_on_the_emulator(file, emulated):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not cutlass"]
    done = subprocess.run(
        [*command, f"tests/gpu/{file}"], env=emulated, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout
