"""Collage's own blocks, on a target whose host has none that fit: SSE4 here, or Arm."""

import numpy as np
import onnx
import pytest

from collage.backends.registry import backends_of
from collage.bundle.layouts import is_own_reorder
from collage.bundle.steps import Toolchain, write_steps
from collage.confirm.accuracy import worst_error
from collage.cost.profile import _Profiled
from collage.plan.machine import ISAS
from collage.plan.target import BackendSpec
from collage.runtime.steps import load_steps
from collage.search.greedy import greedy_cover
from collage.search.offers import Offers
from tests.kernels.harness import _Linker, backend_for, objects_of, runnable_isas
from tests.nets import Net, graph_of, noise, on_host

ISA = next(name for name in runnable_isas() if not ISAS[name].shares_blocks)


def network(channels):
    """Its residual and its Shape read a value a second time."""
    net = Net()
    x = net.input("x", noise(1, channels, 24, 20), [None, channels, None, None])
    y = net.Relu(net.Conv(x, abs(noise(channels, channels, 3, 3)) / 9, pads=[1] * 4))
    y = net.Add(net.Conv(y, noise(channels, 1, 3, 3), group=channels, pads=[1] * 4), x)
    pooled = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2])
    return net.model(net.Conv(pooled, noise(10, channels, 1, 1)), net.Shape(y)), net.feeds


def placed_on(model, feeds, folder):
    backend, graph = backend_for(ISA), graph_of(model, feeds, folder)
    host = backends_of(backend.target)["ort"]
    cover = greedy_cover(Offers(graph, {"tvm": backend, "ort": host}, {}))
    placed = [candidate for candidate in cover if not candidate.on_host]
    objects = {symbol: code for c in placed for symbol, code in objects_of(c, backend).items()}
    linker = _Linker(BackendSpec("tvm"), backend.target)
    return graph, placed, Toolchain({"tvm": linker}, objects, has_plain_paths=True)


@pytest.mark.parametrize(("channels", "reorders"), [(16, 2), (13, 3)])
def test_a_stretch_of_kernels_is_reordered_only_at_its_ends(channels, reorders, tmp_path):
    model, feeds = network(channels)
    graph, placed, toolchain = placed_on(model, feeds, tmp_path)
    (step,) = write_steps(graph, placed, toolchain, tmp_path)
    nodes = onnx.load(tmp_path / step.file, load_external_data=False).graph.node
    assert {node.op_type for node in nodes} == {"Kernel", "Shape"}
    assert sum(is_own_reorder(node.name) for node in nodes) == reorders

    run, spoilt = load_steps(tmp_path, [step], step.outputs, 2), noise(2, channels, 9, 11)
    spoilt[1, 2, 3, 3] = np.inf  # It takes the plain path.
    for x in (noise(3, channels, 61, 47), noise(1, channels, 2, 2), spoilt):
        assert worst_error(run({"x": x}), on_host(model, {"x": x})) < 1e-5


def test_a_kernels_price_leaves_its_reorders_to_the_search(tmp_path):
    model, feeds = network(16)
    graph, placed, toolchain = placed_on(model, feeds, tmp_path)
    (step,) = write_steps(graph, placed, toolchain, tmp_path)
    profiled = _Profiled(tmp_path / step.file, 1, tmp_path / step.library)
    for _ in range(2):
        profiled.session.run(None, feeds)
    groups = profiled.finish(graph, [candidate.region for candidate in placed], [feeds]).groups
    assert groups.count([]) == 2
