"""A call's answer depends on that call alone, whatever good and bad calls came before it."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import collage
from collage.backends.openvino import OpenVino
from collage.confirm.accuracy import worst_error
from collage.runtime import ort
from tests.backends.engines import compiled
from tests.nets import Net, noise, on_host
from tests.pipeline.backends import GREEDY
from tests.strict import allowing

STORED = Path(__file__).parents[1] / "fixtures/format1/engine_bundle"
WIDTH = 32


def two_branches():
    """It fails in the middle, for rows that do not broadcast."""
    net = Net()
    a, b = (net.input(name, noise(4, WIDTH), [f"{name} rows", WIDTH]) for name in "ab")
    weights = [noise(WIDTH, WIDTH, seed=seed) / 6 for seed in range(3)]
    total = net.Add(net.Softmax(net.MatMul(a, weights[0])), net.MatMul(b, weights[1]))
    return net.model(net.MatMul(total, weights[2])), net.feeds


@cache
def result_on(backend):
    model, feeds = two_branches()
    result = collage.optimize(
        model, inputs=feeds, backends=[backend], threads=2, budget=1, **GREEDY
    )
    assert backend in {region.backend for region in result.plan.regions}
    return result


def calls(count):
    draw = random.Random(0)
    return [
        {name: noise(draw.choice([0, 1, 3, 3, 4, 4]), WIDTH, seed=seed) for name in "ab"}
        for seed in range(count)
    ]


def outcome(session, feeds):
    try:
        return session.run(None, feeds)
    except Exception:
        return None


def assert_same(ours, theirs):
    assert (ours is None) == (theirs is None)
    assert theirs is None or worst_error(ours, theirs) < 1e-5


def host_for(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), ort.session_options(1))


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("backend", ["openvino", "mnn", "tvm", "dnnl"])
def test_good_and_bad_calls_in_turn_end_as_on_the_host(backend, threads, tmp_path):
    result_on(backend).save(tmp_path / "bundle")
    session = collage.load(tmp_path / "bundle", threads=threads, strict=True)
    host = host_for(two_branches()[0])
    for feeds in calls(80):
        with ExitStack() as leave:
            if len(feeds["a"]) != len(feeds["b"]) or not len(feeds["a"]):
                # The host may answer these, and no others.
                leave.enter_context(warnings.catch_warnings(action="ignore"))
                leave.enter_context(allowing("Kernels declined"))
            assert_same(outcome(session, feeds), outcome(host, feeds))


@pytest.mark.filterwarnings("ignore:This call ran on plain ONNX Runtime.*empty tensor")
@pytest.mark.parametrize("threads", [1, 2])
def test_one_callers_bad_calls_spoil_no_others(threads, tmp_path):
    result_on("openvino").save(tmp_path / "bundle")
    session = collage.load(tmp_path / "bundle", threads=threads, strict=True)
    host, workload = host_for(two_branches()[0]), calls(120)
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda feeds: outcome(session, feeds), workload))
    for feeds, ours in zip(workload, outcomes, strict=True):
        assert_same(ours, outcome(host, feeds))


def attend(net, queries, memory):
    scores = net.MatMul(queries, net.Transpose(memory, perm=[0, 1, 3, 2]))
    return net.MatMul(net.Softmax(net.Mul(scores, 0.25)), memory)


ONE, END, LENGTH = np.int64([1]), np.int64([99]), np.int64([2])
READERS = {
    "attention": attend,
    "convolution": lambda n, _, x: n.Conv(x, noise(2, 2, 1, 1), noise(2), pads=[1] * 4),
    "pool": lambda n, _, x: n.GlobalAveragePool(x),
    "resize": lambda n, _, x: n.Resize(x, "", "", np.int64([1, 2, 3, 3]), mode="linear"),
    "largest": lambda n, _, x: n.ArgMax(x, axis=2),
}


def all_but_the_last(net, x):
    count = net.Sub(net.Gather(net.Shape(x), np.int64(2)), np.int64(1))
    return net.Gather(x, net.Range(np.int64(0), count, np.int64(1)), axis=2)


# Each with the length of an input that leaves nothing.
MEMORIES = {
    "input": (0, lambda n, x: x),
    "inputs joined": (0, lambda n, x: n.Concat(x, x, axis=2)),
    "slice": (1, lambda n, x: n.Slice(x, ONE, END, LENGTH)),
    "slices joined": (1, lambda n, x: n.Concat(*[n.Slice(x, ONE, END, LENGTH)] * 2, axis=2)),
    "crop": (1, lambda n, x: n.Pad(x, np.int64([0, 0, -1, 0, 0, 0, 0, 0]))),
    "range": (1, all_but_the_last),
}
PAIRS = [("attention", memory) for memory in MEMORIES]
PAIRS += [(reader, memory) for reader in list(READERS)[1:] for memory in ("input", "slice")]


@pytest.mark.parametrize(("reader", "memory"), PAIRS)
def test_openvino_declines_an_empty_tensor_for_which_it_skips_a_layer(reader, memory, tmp_path):
    net, (length, add_memory) = Net(), MEMORIES[memory]
    queries, x = (net.input(name, noise(1, 2, 8, 16), [1, 2, name, 16]) for name in "qx")
    model = net.model(READERS[reader](net, queries, add_memory(net, x)))
    run = compiled(OpenVino, model, tmp_path, threads=2)
    for _ in range(2):
        assert_same(run(net.feeds), on_host(model, net.feeds))
        with pytest.raises(ValueError, match=r"OpenVINO declines .*empty tensor"):
            run(net.feeds | {"x": noise(1, 2, length, 16)})


@pytest.mark.parametrize("memory", ["input", "slice"])
def test_openvino_serves_an_empty_cache_that_is_appended_to(memory, tmp_path):
    net, (length, add_memory) = Net(), MEMORIES[memory]
    queries, x = (net.input(name, noise(1, 2, 8, 16), [1, 2, name, 16]) for name in "qx")
    model = net.model(attend(net, queries, net.Concat(add_memory(net, x), queries, axis=2)))
    run = compiled(OpenVino, model, tmp_path)
    for feeds in (net.feeds, net.feeds | {"x": noise(1, 2, length, 16)}):
        assert_same(run(feeds), on_host(model, feeds))
