import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import collage
from collage.bundle.host_step import write_optimized
from collage.cli.main import main
from collage.confirm.regions import RegionCheck
from collage.cost.trials import Trials
from collage.graph import prepare
from collage.graph.extract import whole_model
from tests.nets import Net, graph_of, noise
from tests.pipeline import faulty

X = noise(256, 256)


@pytest.fixture
def model(tmp_path, monkeypatch):
    faulty.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HUNG_WORKER", str(tmp_path / "hung"))
    net = Net()
    onnx.save(net.model(net.Neg(net.Tanh(net.input("x", X, [None, 256])))), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def optimize(model, fault, **options):
    cache = model.parent / "cache"
    return collage.optimize(
        model, inputs={"x": X}, backends=[fault], threads=1, cache=cache, **options
    )


def assert_on_host(result, folder):
    assert {region.backend for region in result.plan.regions} == {"ort"}
    result.save(folder / "bundle")
    [y] = collage.load(folder / "bundle").run(None, {"x": X})
    np.testing.assert_allclose(y, -np.tanh(X), atol=1e-6)


@pytest.mark.parametrize(
    ("fault", "reason", "retries"),
    [("crash", "crashed", 0), ("hang", "not finish", 1), ("starve", "MemoryError", 1)],
)
@pytest.mark.expects_fault("on (crash|hang|starve):")
def test_a_failure_is_remembered_unless_time_or_memory_ran_out(
    fault, reason, retries, model, monkeypatch
):
    if fault == "hang":
        monkeypatch.setattr(Trials, "_patience", lambda _: 2)
    first = optimize(model, fault)
    assert_on_host(first, model.parent)
    assert any("was refused, so the bundle is ort alone" in note for note in first.notes)
    again = collage.partition(
        model, inputs={"x": X}, backends=[fault], threads=1, cache=model.parent / "cache"
    )
    assert (first.plan.search.measured, again.search.measured) == (1, retries)
    assert [reason in plan.refused[0].reason for plan in (first.plan, again)] == [True, True]


@pytest.mark.expects_fault("on wrong: its output differs")
def test_a_wrong_region_is_named_and_no_pin_forces_it(model):
    result = optimize(model, "wrong", strategy="greedy", estimator="mock", budget=1)
    assert_on_host(result, model.parent)
    [refusal] = result.plan.refused
    assert refusal.nodes == ("tanh0",) and "by 2.0e-02 of its peak" in refusal.reason
    assert "went wrong starts at 'tanh0' on wrong" in result.notes[0]
    with pytest.raises(collage.InputError, match="differs from ONNX Runtime"):
        optimize(model, "wrong", pin={"Tanh": "wrong"}, estimator="mock")


@pytest.mark.parametrize(("fault", "reason"), [("late", "crashed"), ("stuck", "not tuned on")])
@pytest.mark.expects_fault("crashed|not tuned on")
def test_a_plan_that_fails_only_when_it_is_confirmed_is_dropped(fault, reason, model, monkeypatch):
    monkeypatch.setattr(RegionCheck, "__call__", lambda *_: {})
    result = optimize(model, fault, strategy="greedy", estimator="mock", budget=1)
    assert_on_host(result, model.parent)
    assert any("was dropped" in note and reason in note for note in result.notes)


@pytest.mark.expects_fault("on stuck: on a shape it was not tuned on")
def test_a_region_that_is_wrong_only_on_another_shape_is_refused(model):
    result = optimize(model, "stuck", strategy="greedy", estimator="mock", budget=1)
    assert_on_host(result, model.parent)
    assert "(x=255x256) its output differs" in result.plan.refused[0].reason


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_no_bundle_and_the_next_resumes(stop, model):
    folder, hung = model.parent, model.parent / "hung"
    (folder / "tmp").mkdir()
    # A shell's background jobs inherit an ignored Ctrl-C.
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from collage.cli.main import main; sys.exit(main())"
    )
    options = ["--backends=hang", f"--cache={folder / 'cache'}"]
    with subprocess.Popen(
        [sys.executable, "-c", script, "optimize", model, "-o", folder / "bundle", *options],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(folder / "tmp")},
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        started = wait_until(lambda: hung.exists() and hung.read_text())
        run.send_signal(stop)
        printed = run.communicate()[1]
    assert started and wait_until(lambda: has_ended(int(hung.read_text())))
    assert not list(folder.glob("*bundle*"))
    if stop != signal.SIGKILL:
        assert run.returncode == 1 and "Interrupted" in printed and "Traceback" not in printed
    assert not list((folder / "tmp").iterdir())
    said = []
    collage.partition(model, backends="ort", cache=folder / "cache", progress=said.append)
    assert said == ["Preparing the model"]  # The profile is not taken again.


needs_a_full_device = pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")


@needs_a_full_device
def test_the_hosts_failure_to_save_is_put_down_to_a_full_disk(tmp_path, monkeypatch):
    net = Net()
    graph = graph_of(net.model(net.MatMul(net.input("x", X), X)), net.feeds, tmp_path)
    (tmp_path / "saved.onnx.data").symlink_to("/dev/full")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(OSError, match="No space left on device"):
        write_optimized(whole_model(graph), tmp_path, tmp_path / "saved.onnx")


@needs_a_full_device
def test_a_full_disk_ends_the_command_with_advice(model, monkeypatch, capsys):
    monkeypatch.setattr(prepare, "load_model", lambda *_: Path("/dev/full").write_text("weights"))
    assert main(["optimize", str(model), "-o", str(model.parent / "bundle")]) == 1
    assert "No space left on device. Free some space" in capsys.readouterr().err
    assert not list(model.parent.glob("*bundle*"))


@pytest.mark.parametrize("call", [collage.optimize, collage.partition])
def test_a_model_that_the_host_cannot_optimise_is_the_inputs_fault(call):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        counting (int64[3] x) => (int64[3] y) <bool yes = {1}, int64 zero = {0}, int64 one = {1}> {
            not_a_scalar = If (yes) <
                then_branch = first () => (int64[1] a) { a = Constant <value_ints = [3]> () },
                else_branch = second () => (int64[1] b) { b = Constant <value_ints = [3]> () }>
            steps = Range (zero, not_a_scalar, one)
            y = Add (x, steps)
        }""")
    with pytest.raises(collage.InputError, match=r"once it optimises it: export it again.*Range"):
        call(model, backends="ort", budget=1)
