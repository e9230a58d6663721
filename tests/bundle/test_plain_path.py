"""A kernel that declines a call answers by its plain path, and the rest of the bundle goes on."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collage
from collage.confirm.accuracy import worst_error
from tests.nets import Net, noise, on_host
from tests.strict import expecting

KERNELS = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "threads": 2}


def session_for(model, feeds, folder):
    result = collage.build(model, collage.partition(model, inputs=feeds, **KERNELS))
    result.save(folder)
    return collage.load(folder, strict=True)


@pytest.mark.parametrize("channels", [32, 20, 6])  # in whole blocks, with spare ones, and plain
def test_an_infinity_reaches_only_its_own_pixels(channels, tmp_path):
    net = Net()
    y = x = net.input("x", noise(1, channels, 30, 30), ["batch", channels, "height", "width"])
    for seed in range(2):
        weights = abs(noise(channels, channels, 3, 3, seed=seed)) / 50
        y = net.Add(net.Conv(y, weights, noise(channels), pads=[1] * 4), x)
    session = session_for(model := net.model(y), net.feeds, tmp_path)
    feeds = {"x": noise(2, channels, 21, 34)}
    feeds["x"][1, 3, 9, 9] = np.inf
    with expecting("Kernels declined"), ThreadPoolExecutor(4) as threads:
        for found in threads.map(session.run, [None] * 8, [feeds] * 8):
            assert worst_error(found, on_host(model, feeds)) < 1e-5
    assert worst_error(session.run(None, net.feeds), on_host(model, net.feeds)) < 1e-5


def test_it_widens_weights_that_are_stored_as_halves(tmp_path):
    net, halves = Net(), (abs(noise(32, 32, 3, 3)) / 50).astype(np.float16)
    model = net.model(net.Conv(net.input("x", noise(1, 32, 30, 30)), halves.astype(np.float32)))
    session, feeds = session_for(model, net.feeds, tmp_path), {"x": noise(1, 32, 30, 30)}
    assert (tmp_path / "model.onnx.kernels").read_bytes().count(halves.tobytes()) == 1
    feeds["x"][0, 3, 9, 9] = np.inf
    with expecting("Kernels declined"):
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-5


def test_a_shape_that_is_declined_gets_all_its_outputs(tmp_path):
    net = Net()
    x, lengths = net.input("x", noise(5, 2, 40), [None, 2, 40]), net.input("n", np.int32([5, 5]))
    weights = noise(1, 64, 40) / 6, noise(1, 64, 16) / 4
    model = net.model(*net.LSTM(x, *weights, "", lengths, hidden_size=16, out=["y", "h", "c"]))
    session, feeds = session_for(model, net.feeds, tmp_path), net.feeds | {"n": np.int32([0, 4])}
    with expecting("declined 1 layers"):
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-5


def test_what_the_model_cannot_run_gives_the_hosts_error(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(4, 32), [None, None]), noise(32, 32)))
    with pytest.raises(Exception, match="MatMul dimension mismatch"):
        session_for(model, net.feeds, tmp_path).run(None, {"x": noise(4, 31)})


def test_the_weights_are_still_stored_once(tmp_path):
    net, weights = Net(), noise(512, 512)
    model = net.model(net.MatMul(net.input("x", noise(4, 512)), weights))
    session_for(model, net.feeds, tmp_path)
    sizes = [path.stat().st_size for path in tmp_path.iterdir() if path.suffix != ".so"]
    assert sum(sizes) < 1.1 * weights.nbytes
