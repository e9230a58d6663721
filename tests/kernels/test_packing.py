"""Weights are stored as the model has them, and packed when a bundle is loaded."""

import gc
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import pytest

import collage
from collage.confirm.accuracy import worst_error
from collage.plan.machine import fits_here
from collage.runtime import ort
from tests.kernels.harness import kernel
from tests.nets import Net, noise, on_host

WEIGHTS = noise(2048, 2048) / 45


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    net, bundle = Net(), tmp_path_factory.mktemp("packing") / "bundle"
    y = net.MatMul(net.MatMul(net.input("x", noise(4, 2048)), WEIGHTS), WEIGHTS)
    model = net.model(net.Gemm(y, WEIGHTS, transB=1))
    options = {"strategy": "greedy", "estimator": "mock", "backends": "tvm,ort", "budget": 1}
    collage.optimize(model, inputs=net.feeds, **options).save(bundle)
    return bundle, net.feeds, on_host(model, net.feeds)


def test_a_bundle_holds_each_weight_once_and_in_the_models_order(built):
    bundle, feeds, expected = built
    files = [path.read_bytes() for path in bundle.iterdir()]
    assert sum(data.count(WEIGHTS.tobytes()) for data in files) == 1
    assert sum(map(len, files)) < 1.05 * WEIGHTS.nbytes
    assert worst_error(collage.load(bundle, strict=True).run(None, feeds), expected) < 1e-5
    assert worst_error(ort.HostSession(bundle / "source.onnx").run(None, feeds), expected) < 1e-5


def packed_copies():
    """In what the mappings that ask for huge pages have in memory."""
    gc.collect()
    found = re.findall(r"(?s)\nRss: +(\d+).*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text())
    return round(sum(int(size) for size, flags in found if " hg" in flags) * 1024 / WEIGHTS.nbytes)


def share_and_release(bundle, feeds, expected):
    assert packed_copies() == 0
    first, second = collage.load(bundle), collage.load(bundle)
    assert packed_copies() == 2  # as they are, and transposed
    del first
    assert worst_error(second.run(None, feeds), expected) < 1e-5
    del second
    assert packed_copies() == 0


def test_layers_and_sessions_share_what_is_packed_until_the_last_is_gone(built, monkeypatch):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("the mappings cannot be told from others here")
    # NumPy asks for huge pages too, and the heap stays marked so after its arrays are gone.
    monkeypatch.setenv("NUMPY_MADVISE_HUGEPAGE", "0")
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        fresh.submit(share_and_release, *built).result()


@pytest.mark.parametrize("isa", [None, *["sse4"] * fits_here("sse4")])
def test_every_finite_half_is_widened_exactly(isa):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    weights = halves[np.isfinite(halves)].astype(np.float32).reshape(62, -1)
    net = Net()
    model = net.model(net.MatMul(net.input("x", np.eye(62, dtype=np.float32)), weights))
    with kernel(model, net.feeds, "product", isa=isa, algorithm="packed") as run:
        assert np.array_equal(run(net.feeds), weights)


def test_weights_that_have_become_inputs_are_refused(built):
    bundle, feeds, _ = built
    model = onnx.load(bundle / "model.onnx")
    weights = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    model.graph.input.append(onnx.helper.make_tensor_value_info(weights.name, 1, weights.dims))
    options = ort.session_options(1, optimize=False, library=next(bundle.glob("libcollage-*.so")))
    with pytest.raises(Exception, match="must be initializers"):
        ort.HostSession(model.SerializeToString(), options).run(None, feeds)
