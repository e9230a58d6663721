"""Kernels for other CPUs. Their vector widths are emulated here with this CPU's instructions."""

from dataclasses import replace

import pytest

from collage.plan.machine import ISAS, this_isa
from tests.kernels.harness import assert_agrees, backend_for, kernel, offered, reference
from tests.nets import Net, noise

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def example(label):
    net = Net()
    x = net.input("x", noise(2, 21, 50))
    y = {
        "conv": lambda: net.Relu(net.Conv(x, noise(40, 21, 5), noise(40), pads=[2, 2])),
        "product": lambda: net.Tanh(net.Mul(net.MatMul(x, noise(50, 70)), 0.1)),
        "attention": lambda: net.MatMul(
            net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x
        ),
        "chain": lambda: net.Softmax(net.Sin(x)),
    }[label]()
    return net.model(y), net.feeds


LABELS = pytest.mark.parametrize("label", ["conv", "product", "attention", "chain"])


@LABELS
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_compiles_for_every_instruction_set(label, isa, tmp_path):
    backend = backend_for(isa)
    candidate = offered(*example(label), label, tmp_path, backend)[0]
    code = backend.compile(backend.call(candidate).kernel)
    assert code[:4] == b"\x7fELF"
    assert code[18] == ELF_MACHINES[ISAS[isa].architecture]


@LABELS
@pytest.mark.parametrize("isa", ["avx512", "neon"])
def test_is_right_with_other_widths_and_tiles(label, isa, monkeypatch):
    widths = {"lanes": ISAS[isa].lanes, "registers": ISAS[isa].registers, "block": 0}
    monkeypatch.setitem(ISAS, "emulated", replace(this_isa(), name="emulated", **widths))
    monkeypatch.setattr("collage.kernels.library.generator_version", lambda: isa)
    model, feeds = example(label)
    with kernel(model, feeds, label, isa="emulated") as run:
        assert_agrees(run, [(feeds, reference(model, feeds))], 2e-5)
