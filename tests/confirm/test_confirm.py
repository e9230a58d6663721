import numpy as np
import pytest

import collage
from collage.confirm.confirm import _wins
from collage.confirm.race import Times
from collage.confirm.untuned import untuned_sample
from collage.cost.timing import Ratio
from tests.nets import Net, graph_of, noise


@pytest.mark.parametrize(
    ("seconds", "host_against_itself", "wins"),
    [([0.9] * 7, 1.0, True), ([0.9] * 7, 0.8, False), ([0.9] * 5 + [1.2] * 2, 1.0, False)],
)
def test_a_mix_must_win_beyond_the_noise(seconds, host_against_itself, wins):
    times = Times({"ort": [1.0] * 7, "mix": seconds}, Ratio(*[host_against_itself] * 3))
    assert _wins(times, "mix") == wins


@pytest.mark.parametrize(
    ("shape", "dims", "other"),
    [((1, 9), ["n", "m"], (1, 5)), ((1, 9), ["n", 9], (2, 9)), ((1, 9), [1, 9], None)],
)
def test_the_untuned_sample_changes_only_open_sizes(shape, dims, other, tmp_path):
    net = Net()
    model = net.model(net.Neg(net.input("x", noise(*shape), dims)))
    untuned = untuned_sample(graph_of(model, net.feeds, tmp_path), [net.feeds])
    assert (untuned and untuned["x"].shape) == other


@pytest.mark.parametrize("backend", ["tvm", "openvino"])
def test_random_ops_are_fixed_for_the_checks_and_live_in_the_bundle(backend, tmp_path):
    net = Net()
    x = net.input("x", noise(4, 512))
    model = net.model(net.Tanh(net.Mul(net.RandomNormalLike(net.Add(x, noise(512))), x)))
    options = {"strategy": "greedy", "estimator": "mock", "budget": 1}
    result = collage.optimize(model, inputs=net.feeds, backends=[backend], **options)
    assert backend in result.shares and result.comparison.bundle.error < 1e-5
    result.save(tmp_path)
    session = collage.load(tmp_path)
    assert not np.array_equal(session.run(None, net.feeds), session.run(None, net.feeds))
    assert not any(b"seed" in path.read_bytes() for path in tmp_path.glob("*.onnx"))
