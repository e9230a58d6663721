"""Split bfloat16 and the rungs on AMX. Without AMX, its instructions trap into `amx_emulator.c`."""

import ctypes
import platform
import re
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collage.confirm.accuracy import error
from collage.kernels.codegen.gemm import table
from collage.kernels.codegen.gemm.scaling import MOST_DEPTH
from collage.kernels.library import c_compiler
from collage.plan.machine import ISAS, this_isa
from tests.kernels.harness import assert_agrees, backend_for, kernel, offered, reference
from tests.kernels.test_rungs import LINES, assert_rounds, convolution
from tests.nets import Net, noise, on_host

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")
NAME = "split_bfloat16"
TOLERANCE = 2e-5  # One product of bfloat16 is off by 3e-3, and any two of the three by 1e-3.
TILE = {"rows": 32, "vectors": 2}


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Like `kernel`, with this micro-kernel unless a rung is given."""

    def chosen(knobs):
        return knobs if "rung" in knobs else {"micro_kernel": NAME, **knobs}

    if this_isa().name == "amx":
        yield lambda *given, **knobs: kernel(*given, **chosen(knobs))
        return
    path, own = tmp_path_factory.mktemp("amx") / "emulator.so", this_isa()
    source = Path(__file__).with_name("amx_emulator.c")
    subprocess.run([*c_compiler(), "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
    emulator = ctypes.CDLL(str(path))
    products = ctypes.c_long.in_dll(emulator, "products")
    features = (*own.features, "amx_tile", "amx_bf16", "amx_int8")
    isa = replace(own, name="emulated amx", lanes=16, registers=32, block=0, features=features)
    rows = [replace(row, isas=(isa.name,)) for row in table.TABLE if row.isas == ("amx",)]

    @contextmanager
    def emulated(*given, **knobs):
        before = products.value
        with kernel(*given, isa=isa.name, **chosen(knobs)) as run:
            yield run
        assert products.value > before

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ISAS, isa.name, isa)
        patch.setattr(table, "TABLE", [*table.TABLE, *rows])
        emulator.install()
        yield emulated
        emulator.uninstall()


def dense(depth, columns):
    net = Net()
    x = net.input("x", noise(70, depth), [None, depth])
    y = net.Add(net.MatMul(x, noise(depth, columns) / np.float32(depth**0.5)), noise(columns))
    return net.model(net.Relu(y)), net.feeds


@settings(max_examples=4)
@given(st.sampled_from([5, 64, 100, 900]), st.sampled_from([7, 64, 90]), st.integers(1, 140))
def test_a_product(split, depth, columns, rows):
    model, feeds = dense(depth, columns)
    cases = [(f, reference(model, f)) for f in (feeds, {"x": noise(rows, depth)})]
    with split(model, feeds, "product", **TILE) as run:
        assert_agrees(run, cases, TOLERANCE)


def test_strassens_products(split):
    model, feeds = dense(130, 128)
    cases = [(f, reference(model, f)) for f in (feeds, {"x": noise(9, 130)})]
    with split(model, feeds, "product", algorithm="strassen", **TILE) as run:
        assert_agrees(run, cases, TOLERANCE)


@pytest.mark.parametrize(
    ("op", "weights", "attributes", "knobs"),
    [
        ("Conv", (40, 48, 3, 3), {"pads": [1] * 4}, {"tile": "2/3,2/3"}),
        ("Conv", (32, 7, 3, 3), {"strides": [2, 2]}, {"tile": "1/1,1/1"}),
        ("ConvTranspose", (48, 16, 4, 4), {"strides": [2, 2]}, {"tile": "3/2,3/2"}),
        ("Conv", (40, 51, 1, 1), {}, {"algorithm": "planar"}),
    ],
)
def test_a_convolution(split, op, weights, attributes, knobs):
    net = Net()
    x = net.input("x", noise(2, weights[op == "Conv"], 11, 13))
    model = net.model(getattr(net, op)(x, noise(*weights), **attributes))
    label, more = ("conv", {"late": 0, "units": 37}) if "tile" in knobs else ("product", {})
    with split(model, net.feeds, label, **knobs, **more, **TILE) as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_attention(split, is_transposed):
    net = Net()
    q, v = net.input("q", noise(2, 70, 40) / 6), net.input("v", noise(2, 301, 24))
    k = net.input("k", noise(2, 301, 40) if is_transposed else noise(2, 40, 301))
    k = net.Transpose(k, perm=[0, 2, 1]) if is_transposed else k
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, k)), v))
    with split(model, net.feeds, "attention") as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


def test_keeps_its_precision_at_any_scale_and_declines_what_is_not_finite(split):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(40, 64)), noise(64, 32)))
    with split(model, net.feeds, "product", **TILE) as run:
        for scale in (1e-25, 1e30):
            feeds = {"x": net.feeds["x"] * np.float32(scale)}
            assert error(run(feeds), reference(model, feeds)) < TOLERANCE
        for odd in (np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32), 3.4e38):
            x = net.feeds["x"].copy()
            x[39, 63] = odd
            with pytest.raises(Exception, match="declined"):
                run({"x": x})


def layer(label):
    net = Net()
    if label == "product":
        y = net.Conv(net.input("x", noise(1, 256, 14, 14)), noise(128, 256, 1, 1))
    elif label == "conv":
        y = net.Conv(net.input("x", noise(1, 64, 28, 28)), noise(64, 64, 3, 3))
    else:
        x = net.input("x", noise(2, 64, 64))
        y = net.MatMul(net.Softmax(net.MatMul(x, x)), x)
    return net.model(y), net.feeds


@pytest.mark.parametrize("label", ["product", "conv", "attention"])
def test_is_measured_first_and_its_loop_holds_twelve_products_for_eight_loads(label, tmp_path):
    backend = backend_for("amx")
    first, *others = offered(*layer(label), label, tmp_path, backend)
    assert ("micro_kernel", NAME) in first.variant
    assert any(("micro_kernel", "float32") in other.variant for other in others)
    (tmp_path / "kernel.o").write_bytes(backend.compile(backend.call(first).code))
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "kernel.o"], text=True)
    letters = {"tileloadd": "L", "tdpbf16ps": "P", "tilestored": "S", "ldtilecfg": "C"}
    found = "".join(letters[name] for name in re.findall("|".join(letters), listing))
    assert "LLPLPLPPLPPLPPLPLPPP" in found and found.count("C") == 1
    assert "tilerelease" not in listing


def test_a_few_rows_get_the_rungs_alone(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(4, 256)), noise(256, 256)))
    candidates = offered(model, net.feeds, "product", tmp_path, backend_for("amx"))
    assert {dict(c.variant)["micro_kernel"] for c in candidates} == {"float32"}
    assert offered(model, net.feeds, "product", tmp_path, backend_for("amx"), "int8")


@pytest.mark.parametrize("label", ["product", "conv", "attention"])
@pytest.mark.parametrize("rung", ["two_bytes", "int12", "bfloat16", "int8"])
def test_a_rung(split, rung, label):
    model, feeds = dense(300, 70) if label == "product" else layer(label)
    feeds = {"x": feeds["x"] / (3 if label == "attention" else 1)}
    with split(model, feeds, label, rung=rung) as run:
        assert_rounds(run(feeds), on_host(model, feeds)[0], rung)


def lines(split, model, feeds, rung, units=None):
    knobs = {"rung": rung} if rung else {"late": 0, **TILE}
    knobs |= {"algorithm": "lines", "tile": ",".join(["1/1"] * (feeds["x"].ndim - 2))}
    return split(model, feeds, "conv", **knobs, **({"units": units} if units else {}))


def assert_near(actual, expected, rung):
    if rung:
        assert_rounds(actual, expected, rung)
    else:
        assert error(actual, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("rung", "case"), list(zip(["int8", "two_bytes", "bfloat16", ""], LINES, strict=True))
)
def test_lines_are_rounded_once(split, rung, case):
    model, samples = convolution(*case)
    with lines(split, model, samples[0], rung) as run:
        for feeds in samples:
            assert_near(run(feeds), on_host(model, feeds)[0], rung)


@pytest.mark.parametrize(
    ("rung", "weights", "attributes", "units"),
    [
        ("int8", (48, 64, 3, 3), {"pads": [1, 0, 2, 1]}, 40),
        ("int12", (20, 128, 2, 3), {"strides": [3, 2], "dilations": [2, 1]}, 200),
        ("", (32, 32, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}, 2),
        ("bfloat16", (32, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, 90),
        ("two_bytes", (16, 32, 3, 5), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}, 64),
        ("int8", (32, 16, 2, 2, 3), {"pads": [1, 0, 1] * 2}, 50),
    ],
)
def test_blocks_of_lines_at_any_size(split, rung, weights, attributes, units):
    """Each block is a rectangle, whose rows have gaps, and whose taps may share lines."""
    net, axes, random = Net(), len(weights) - 2, np.random.default_rng(0)
    x = net.input("x", noise(1, weights[1], *[9] * axes), [None, weights[1], *[None] * axes])
    y = net.Conv(x, noise(*weights), noise(weights[0]), **attributes)
    model = net.model(net.Relu(y))
    with lines(split, model, net.feeds, rung, units) as run:
        for batch, most in [(1, 5), (3, 12), (1, 70 if axes == 2 else 9), (2, 20)]:
            feeds = {"x": noise(batch, weights[1], *random.integers(4, most + 1, axes)) + 0.5}
            assert_near(run(feeds), on_host(model, feeds)[0], rung)


@pytest.mark.parametrize(
    ("rung", "taps", "strides"), [("int12", 3, [1, 1]), ("int8", 1, [2, 3]), ("", 1, [1, 1])]
)
def test_pixels_meet_their_residual_and_their_images_gate(split, rung, taps, strides):
    def images(batch, height, width):
        outputs = -(-height // strides[0]), -(-width // strides[1])
        x, residual = noise(batch, 64, height, width), noise(batch, 80, *outputs) * 9
        return {"x": x, "residual": residual, "gate": noise(batch, 80, 1, 1)}

    net, pads = Net(), [taps // 2] * 4
    x, residual, gate = (
        net.input(name, array, [None, array.shape[1], *[None if name != "gate" else 1] * 2])
        for name, array in images(2, 13, 11).items()
    )
    y = net.Conv(x, noise(80, 64, taps, taps), pads=pads, strides=strides)
    model = net.model(net.Mul(net.Add(y, residual), gate))
    if this_isa().name != "amx":
        pytest.skip("the emulated target has no blocked layout")
    knobs = {"rung": rung} if rung else {"algorithm": "packed", **TILE}
    with split(model, net.feeds, "conv" if taps > 1 else "product", **knobs) as run:
        for feeds in (net.feeds, images(3, 2, 3), images(1, 37, 41)):
            assert_near(run(feeds), on_host(model, feeds)[0], rung)


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [0, 2, 3, 1]])
def test_rows_go_to_their_heads_with_operands_of_any_shape(split, order):
    def batch(count, rows):
        return {"x": noise(count, rows, 64), "rows": noise(rows, 1), "shared": noise(count, 1, 48)}

    net, dims = Net(), {"x": [None, None, 64], "rows": [None, 1], "shared": [None, 1, 48]}
    x, rows, shared = (net.input(name, own, dims[name]) for name, own in batch(2, 40).items())
    y = net.Add(net.Mul(net.MatMul(x, noise(64, 48)), rows), shared)
    model = net.model(net.Transpose(net.Reshape(y, np.array([0, 0, 3, 16])), perm=order))
    with split(model, net.feeds, "product", **TILE) as run:
        cases = [(f, reference(model, f)) for f in (net.feeds, batch(1, 1), batch(5, 67))]
        assert_agrees(run, cases, TOLERANCE)


@pytest.mark.parametrize("rung", ["", "int12"])
def test_attention_leaves_masked_keys_out_and_zeroes_a_row_that_has_no_other(split, rung):
    def heads(queries, keys):
        mask = np.where(noise(queries, keys) > 0, np.float32(0), np.float32(-np.inf))
        mask[:, 0], mask[2] = 0, -np.inf
        q, k, v = noise(2, queries, 32) / 6, noise(2, 32, keys), noise(2, keys, 40) + 1
        return {"q": q, "k": k, "v": v, "mask": mask}

    net = Net()
    dims = {"q": [2, None, 32], "k": [2, 32, None], "v": [2, None, 40], "mask": [None, None]}
    q, k, v, mask = (net.input(name, own, dims[name]) for name, own in heads(40, 50).items())
    weights = net.Softmax(net.Add(net.MatMul(q, k), mask))
    model = net.model(net.MatMul(net.Where(net.IsNaN(weights), np.float32(0), weights), v))
    with split(model, net.feeds, "attention", **({"rung": rung} if rung else {})) as run:
        for feeds in (net.feeds, heads(3, 7), heads(97, 129)):
            actual = run(feeds)
            assert not actual[:, 2].any()
            assert_near(actual, on_host(model, feeds)[0], rung)


@pytest.mark.parametrize("rung", ["two_bytes", "int12", "int8"])
def test_no_sum_of_the_deepest_rows_overflows(split, rung):
    """Every code of a row meets its like, and the largest ones have the largest lower parts."""
    ramp = np.linspace(0.99, 1, 8, dtype="f")[:, None]
    rows = np.concatenate([ramp, -ramp]) * np.ones(MOST_DEPTH, "f")
    rows[:, 0] = 1
    net = Net()
    model = net.model(net.MatMul(net.input("x", rows), rows.T.copy()))
    with split(model, net.feeds, "product", rung=rung, conditioned=0) as run:
        assert error(run(net.feeds), np.float32(rows.astype("d") @ rows.T)) < 1e-2
