"""Kernels for other CPUs. Their vector widths are emulated here with this CPU's instructions."""

import re
from contextlib import nullcontext

import numpy as np
import pytest

from collage.plan.machine import ISAS, fits_here, this_isa
from collage.runtime import ort
from tests.kernels.harness import assert_agrees, backend_for, emulated, kernel, offered, reference
from tests.kernels.test_quantized import codes
from tests.nets import Net, noise

ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
# Finds vpdpbusd behind its EVEX or VEX prefix, and sdot on four words.
DOT_PRODUCTS = {
    "avx512vnni": re.compile(rb"\x62...\x50", re.DOTALL).findall,
    "avxvnni": re.compile(rb"\xc4[\x42\x62\xc2\xe2].\x50", re.DOTALL).findall,
    "neondot": re.compile(
        rb"[\x94-\x97][\x80-\x9f]\x4e|[\xe0-\xe3\xe8-\xeb][\x80-\xbf]\x4f"
    ).findall,
}


def example(label):
    net = Net()
    if label == "quantized":
        x = net.input("x", codes(np.uint8, 30, 64))
        y = net.Cast(net.MatMulInteger(x, codes(np.int8, 64, 40) >> 1, np.uint8(9)), to=1)
        return net.model(y), net.feeds
    x = net.input("x", noise(2, 21, 50))
    y = {
        "conv": lambda: net.Relu(net.Conv(x, noise(40, 21, 5), noise(40), pads=[2, 2])),
        "product": lambda: net.Tanh(net.Mul(net.MatMul(x, noise(50, 70)), 0.1)),
        "attention": lambda: net.MatMul(
            net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x
        ),
        "depthwise": lambda: net.Conv(x, noise(21, 1, 5), group=21),
        "recurrent": lambda: net.LSTM(x, noise(1, 36, 50) / 7, noise(1, 36, 9) / 3, hidden_size=9),
        "chain": lambda: net.Softmax(net.Sin(net.Transpose(x, perm=[0, 2, 1]))),
    }[label]()
    return net.model(y), net.feeds


LABELS = pytest.mark.parametrize(
    "label", ["conv", "product", "attention", "depthwise", "quantized", "recurrent", "chain"]
)


def compiled(label, isa, folder):
    backend = backend_for(isa)
    candidate = offered(*example(label), label, folder, backend)[0]
    return backend.compile(backend.call(candidate).code)


@LABELS
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_compiles_for_every_instruction_set(label, isa, tmp_path):
    code = compiled(label, isa, tmp_path)
    assert code[:4] == b"\x7fELF"
    assert code[18] == ELF_MACHINES[ISAS[isa].architecture]


@pytest.mark.parametrize(
    ("isa", "plain"), [("avx512vnni", "avx512"), ("avxvnni", "avx2"), ("neondot", "neon")]
)
def test_bytes_are_multiplied_by_the_dot_product_instruction(isa, plain, tmp_path):
    found = [len(DOT_PRODUCTS[isa](compiled("quantized", n, tmp_path))) for n in (isa, plain)]
    assert found[0] >= 12 > found[1]


@LABELS
@pytest.mark.parametrize("isa", ["avx512", "neon"])
def test_is_right_with_other_widths_and_tiles(label, isa, monkeypatch):
    model, feeds = example(label)
    with kernel(model, feeds, label, isa=emulated(isa, monkeypatch)) as run:
        assert_agrees(run, [(feeds, reference(model, feeds))], 2e-5)


@pytest.mark.parametrize("isa", ["amx", "avx512vnni", "avxvnni", "neondot"])
def test_a_library_loads_only_where_its_instructions_are(isa, tmp_path):
    if ISAS[isa].architecture != this_isa().architecture:
        pytest.skip("it cannot be linked here")
    backend = backend_for(isa)
    code = backend.call(offered(*example("quantized"), "quantized", tmp_path, backend)[0]).code
    library = backend.link({backend.symbol(code): backend.compile(code)}, tmp_path, ())
    with nullcontext() if fits_here(isa) else pytest.raises(Exception, match="another kind of CPU"):
        ort.session_options(1, library=library.path)
