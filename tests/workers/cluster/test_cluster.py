"""On a real Ray cluster of two nodes."""

import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import collage
from collage.backends.registry import with_backends
from collage.cli.main import main
from collage.plan.target import Target
from collage.workers import local
from collage.workers.cluster.cluster import Cluster, open_cluster
from collage.workers.cluster.nodes import Node, _connected
from collage.workers.local import JobFailed
from tests.nets import Net, noise, on_host
from tests.workers.cluster import jobs
from tests.workers.cluster.loopback import loopback_cluster

HOST_ONLY = with_backends(Target(threads=1), ["ort"])


@pytest.fixture(scope="module")
def running():
    with loopback_cluster() as cluster:
        yield cluster


@pytest.fixture
def loopback(running, monkeypatch):
    def look_up_own_address(*_):
        pytest.fail("Ray would point a socket at a public DNS server")

    lookup = "ray._private.services.node_ip_address_from_perspective"
    monkeypatch.setattr(lookup, look_up_own_address)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(running.token_path))
    return running


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_optimizes_on_the_cluster_and_outlives_a_node(loopback, tmp_path, monkeypatch):
    loopback.start_second_node()
    net = Net()
    weights = noise(256, 256) / 16
    value = net.MatMul(net.input("x", noise(64, 256)), weights)
    model = net.model(net.Mul(net.Sin(value, out="wave"), value, out="wave product"))
    options = {"inputs": net.feeds, "backends": "tvm,openvino", "threads": 1, "cache": tmp_path}
    options |= {"pin": {"wave*": "tvm"}, "budget": 3000}
    said, sent, at_once = [], Counter(), []
    ask, together = Node.ask, Cluster.side_by_side

    def progress(message):
        said.append(message)
        if message.startswith("Racing"):  # All contenders have been built, on that node alone.
            loopback.kill_second_node()

    def counting(node, method, *arguments):
        if method == "append":
            sent[node.name] += len(arguments[1])
        elif method == "call":
            assert weights[0].tobytes() not in arguments[1]
        return ask(node, method, *arguments)

    def counting_trials(cluster, trials):
        at_once.append(len(trials))
        return together(cluster, trials)

    monkeypatch.setattr(Node, "ask", counting)
    monkeypatch.setattr(Cluster, "side_by_side", counting_trials)
    monkeypatch.setattr("collage.workers.cluster.cluster._CHUNK_BYTES", 100_000)
    monkeypatch.setattr(local, "_Worker", lambda _: pytest.fail("a job ran on this side"))
    handler = signal.getsignal(signal.SIGTERM)
    result = collage.optimize(model, ray=loopback.address, progress=progress, **options)

    assert sum(message.startswith("Lost") for message in said) == 1
    assert list(sent.values()) == [weights.nbytes] * 2
    assert max(at_once) == 2
    assert "tvm" in result.shares and result.plan.search.measured > 0
    assert all(entry.seconds for entry in (*result.comparison.engines, result.comparison.bundle))
    assert signal.getsignal(signal.SIGTERM) == handler
    result.save(tmp_path / "bundle")
    (found,) = collage.load(tmp_path / "bundle", strict=True).run(None, net.feeds)
    np.testing.assert_allclose(found, on_host(model, net.feeds)[0], atol=1e-4)

    # A local run finds all that it needs in the cache, since it still cannot start a worker.
    assert collage.partition(model, **options).search.measured == 0
    wait_until(lambda: not list(loopback.folder.glob("collage-*")))


def test_jobs_take_turns_fail_alone_and_are_retried(loopback, tmp_path):
    loopback.start_second_node()
    (workspace := tmp_path / "workspace").mkdir()
    with open_cluster(loopback.address, HOST_ONLY, workspace, print) as cluster:
        # The two nodes share this machine.
        first, second = sorted(cluster.together([partial(cluster.call, jobs.occupy)] * 2))
        assert first.node != second.node and first.end <= second.start

        one, crashed, two = cluster.map(eval, ["1", "__import__('os')._exit(3)", "2"])
        assert (one, two) == (1, 2) and "crashed (exit status 3)" in str(crashed)
        with pytest.raises(JobFailed, match="did not finish"):
            cluster.call_within(0.1, time.sleep, 600)
        assert cluster.size == 2

        cluster.write(partial(Path.write_text, workspace / "note", "written once"))
        assert not (workspace / "note").exists()
        started = tmp_path / "started"

        def kill_during_the_job():
            wait_until(started.exists)
            loopback.kill_second_node()

        job = partial(cluster.call, jobs.read_at_second_try, workspace / "note", started)
        assert cluster.together([job, kill_during_the_job])[0] == "written once"
        assert cluster.size == 1

        def interrupt_the_job():
            wait_until(started.exists)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        started.unlink()
        usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # as Ctrl-C
        threading.Thread(target=interrupt_the_job).start()
        with pytest.raises(KeyboardInterrupt):
            cluster.together([job])
        signal.signal(signal.SIGUSR1, usual)
        wait_until(lambda: not list(loopback.folder.glob("collage-*")))
        with pytest.raises(collage.CollageError, match=r"Every machine .* was lost") as error:
            cluster.call(os.getpid)
        assert not isinstance(error.value, JobFailed)  # which would be held against a candidate


def test_builds_only_on_machines_that_fit_the_plan(loopback, tmp_path):
    net = Net()
    model = net.model(net.Sin(net.input("x", noise(8, 8))))
    plan = collage.partition(model, backends="ort", estimator="mock", threads=1)
    foreign = replace(plan, target=replace(plan.target, cpu="Other 9000"))
    with _connected(loopback.address) as ray:  # as a program that uses Ray itself
        with pytest.raises(collage.InputError, match="is connected to the Ray cluster at"):
            collage.build(model, plan, ray="127.0.0.1:1")
        with pytest.raises(collage.InputError, match=r"No machine .* Other 9000.*pass --target"):
            collage.build(model, foreign, ray=loopback.address)
        collage.build(model, plan, ray=loopback.address).save(tmp_path / "bundle")
        assert ray.is_initialized()
    (found,) = collage.load(tmp_path / "bundle").run(None, net.feeds)
    np.testing.assert_array_equal(found, on_host(model, net.feeds)[0])


@pytest.mark.parametrize(
    "address", ["", "local", "auto", "127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:1"]
)
def test_an_address_that_is_not_the_heads_is_refused(address, capsys, tmp_path):
    assert main(["partition", "model.onnx", "-o", str(tmp_path / "plan"), "--ray", address]) == 2
    assert "must be the head's HOST:PORT" in capsys.readouterr().err


def test_a_cluster_that_is_not_there_is_refused():
    with socket.socket() as closed, pytest.raises(collage.InputError, match="No Ray cluster"):
        closed.bind(("127.0.0.1", 0))
        collage.optimize("model.onnx", ray=f"127.0.0.1:{closed.getsockname()[1]}")


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(collage.InputError, match="pip install 'ray>="):
        collage.optimize("model.onnx", ray="127.0.0.1:6379")
