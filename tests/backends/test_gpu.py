"""Plans across cuBLAS, cuDNN, CUTLASS and TensorRT, none of which is installed."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import collage
from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.cost import Seconds
from collage.errors import InputError
from tests.nets import Net, noise, on_host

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


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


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
    x = net.Relu(net.Conv(net.input("x", noise(1, 8, 6, 6)), noise(8, 8, 3, 3), noise(8)))
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    x = net.Relu(net.Add(net.MatMul(net.Tanh(x), noise(32, 16)), noise(16)))
    model = net.model(net.Softmax(gelu(net, net.MatMul(x, noise(16, 8)))))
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
    y = gelu(net, net.Add(net.MatMul(net.input("x", noise(4, 16)), noise(16, 8)), noise(8)))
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
        (
            "cudnn",
            (8, 8, 3, 2),
            {"auto_pad": "SAME_UPPER"},
            "its padding differs between the sides",
        ),
    ],
)
def test_a_library_refuses_what_is_past_its_limits(backend, filters, attributes, reason):
    net = Net()
    y = net.Conv(net.input("x", noise(1, 8, 40, 6)), noise(*filters), **attributes)
    plan = greedily(net, y, backend)
    assert placed(plan) == {"ort": ["Conv"]}
    assert [refusal.reason for refusal in plan.refused] == [reason]


def test_computed_matrices_go_to_cublas_unless_they_broadcast():
    net = Net()
    a, b = net.input("a", noise(2, 3, 4, 5)), net.input("b", noise(2, 3, 5, 6))
    plan = greedily(net, net.MatMul(net.MatMul(a, b), net.input("c", noise(3, 6, 2))), "cublas")
    assert placed(plan) == {"cublas": ["MatMul"], "ort": ["MatMul"]}
    assert [refusal.reason for refusal in plan.refused] == ["it broadcasts its matrices"]


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [({"ceil_mode": 1}, "it rounds its size up"), ({"dilations": [2, 1]}, "it is dilated")],
)
def test_cudnn_takes_only_plain_pools(attributes, reason):
    net = Net()
    y = net.MaxPool(
        net.input("x", noise(1, 2, 7, 7)), kernel_shape=[2, 2], strides=[2, 2], **attributes
    )
    assert [refusal.reason for refusal in greedily(net, y, "cudnn").refused] == [reason]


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
        (1000, {"cublas": ["MatMul"] * 2, "cudnn": ["Softmax"], "ort": ["CumSum Softmax CumSum"]}),
        (5, {"ort": ["MatMul Softmax MatMul CumSum Softmax CumSum"]}),
    ],
)
@pytest.mark.parametrize("softmax", [1, 10])
def test_copies_are_priced_as_cuts(product, expected, softmax):
    """Wherever a Softmax is cheaper by itself, it stays on its neighbours' side."""
    net, axis = Net(), np.array(0)
    x = net.Softmax(net.MatMul(net.input("x", noise(4, 16)), noise(16, 16)))
    y = net.CumSum(net.Softmax(net.CumSum(net.MatMul(x, noise(16, 16)), axis)), axis)
    estimator = Priced(MatMul=product, Softmax=softmax, CumSum=1)
    plan = collage.partition(net.model(y), backends=["cublas", "cudnn"], estimator=estimator)
    assert placed(plan) == expected


def test_they_say_what_they_lack_and_build_nothing(capsys):
    net = Net()
    y = net.Softmax(net.input("x", noise(2, 3)))
    with pytest.raises(InputError, match=r"'cudnn' cannot run: .*no GPU engine.*collage rewrite"):
        collage.build(net.model(y), greedily(net, y, "cudnn"))
    assert not main(["backends"])
    assert " ".join(capsys.readouterr().out.split()).count("it serves only to plan") == 3
