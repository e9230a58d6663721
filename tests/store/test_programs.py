"""Records, optimises and runs programs that know nothing of Collage, in a Python that lacks it."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.store.folder import Store
from collage.store.samples import Samples
from tests.bundles import convolutions
from tests.nets import Net, noise
from tests.shipping.environments import environment

COLLAGE = [sys.executable, "-m", "collage"]
QUICKLY = ["--strategy=greedy", "--estimator=mock", "--budget=1", "--backends=tvm", "--threads=2"]
START = """
import json, multiprocessing, os, pickle, random, signal, sys
import numpy as np
import onnxruntime
from onnxruntime import InferenceSession

def image(seed, height=12):
    return {"image": np.random.default_rng(seed).standard_normal((1, 32, height, 9), "f")}

def has_kernels():
    return "libcollage" in open("/proc/self/maps").read()
"""
APP = """
class Pickable(InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=onnxruntime.get_available_providers())
        self.path = path
    def __getstate__(self):
        return {"path": self.path}
    def __setstate__(self, state):
        self.__init__(state["path"])
    def run(self, *arguments):
        return [2 * y for y in super().run(*arguments)]

def in_child(session):
    return session.run(None, image(9, 20))[0], has_kernels()

if __name__ == "__main__":
    random.seed(0)
    session = Pickable("model.onnx")
    assert type(session) is Pickable and session._model_path == "model.onnx"
    results = [session.run(None, image(n))[0] for n in range(3)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result, child_has_kernels = pool.apply(in_child, [session])
    from_bytes = InferenceSession(open("model.onnx", "rb").read())
    binding, x = from_bytes.io_binding(), image(5, 7)["image"]
    binding.bind_input("image", "cpu", 0, np.float32, x.shape, buffer_ptr=x.ctypes.data)
    binding.bind_output("head")
    from_bytes.run_with_iobinding(binding)
    try:
        from_bytes.run(None, {"image": x.astype("d")})
    except Exception as error:
        print(type(error), error, random.random())
    np.savez("results.npz", *results, result, *binding.copy_outputs_to_cpu())
    print(has_kernels(), child_has_kernels)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("venv"), ["onnxruntime"]) / "python"


def under(command, python, folder, script, *, status=0, **variables):
    """The lines of its output and of its errors."""
    (folder / "app.py").write_text(START + script)
    words = [*COLLAGE, command, "store", "--"] if command else []
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [*words, python, "app.py"], cwd=folder, env=inherited | variables, capture_output=True
    )
    assert done.returncode == status, done.stderr.decode()
    return done.stdout.decode().splitlines(), done.stderr.decode().splitlines()


def results(folder):
    return list(np.load(folder / "results.npz").values())


@pytest.fixture(scope="module")
def recorded(python, tmp_path_factory):
    """Also what the program prints and computes without Collage."""
    folder = tmp_path_factory.mktemp("app")
    onnx.save(convolutions(), folder / "model.onnx")
    printed, expected = under(None, python, folder, APP)[0], results(folder)
    assert under("record", python, folder, APP)[0] == printed
    np.testing.assert_equal(results(folder), expected)
    assert main(["optimize", str(folder / "store"), *QUICKLY]) == 0
    return folder, printed, expected


@pytest.fixture
def app(recorded, tmp_path):
    return shutil.copytree(recorded[0], tmp_path / "app")


def test_it_gives_the_same_results_on_kernels(python, recorded, app):
    _, printed, expected = recorded
    output, errors = under("exec", python, app, APP)
    assert (output[:-1], output[-1], printed[-1]) == (printed[:-1], "True True", "False False")
    assert worst_error(results(app), expected) < 1e-4
    assert [line.endswith("runs on its bundle.") for line in errors] == [True] * 2  # one a process


def test_every_process_and_kind_of_call_is_recorded_for_the_owner_alone(recorded):
    [entry] = Store.open(recorded[0] / "store").entries()
    heights = [np.load(file)["image"].shape[2] for file in Samples(entry.samples).files()]
    assert sorted(heights) == [7, 12, 12, 12, 20]
    for path in (entry.model.parent, entry.samples, *entry.samples.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    secret = np.load(Samples(entry.samples).files()[0])["image"].tobytes()[:64]
    assert not any(secret in path.read_bytes() for path in entry.bundles.glob("*/*"))


RUN = "InferenceSession('model.onnx', *more).run(None, image(0)); print(has_kernels())"
OPTIONS = "more = [options := onnxruntime.SessionOptions()]\n"
WEIGHT = "onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(1, 'f'))"


def change_model(app):
    model = convolutions()
    model.doc_string = "changed"
    onnx.save(model, app / "model.onnx")


@pytest.mark.parametrize(
    ("change", "script", "reason"),
    [
        (change_model, "", "the store lacks it"),
        (lambda app: shutil.rmtree(*app.glob("store/*/bundles")), "", "has no bundle yet"),
        (lambda app: next(app.rglob("*.kernels")).write_bytes(b""), "", "cut short or changed"),
        (str, f"options.add_initializer('unused', kept := {WEIGHT})\n", "weights of its own"),
        (str, "options.optimized_model_filepath = 'saved.onnx'\n", "saves the optimised model"),
    ],
)
def test_one_line_says_why_a_model_runs_on_the_plain_host(python, app, change, script, reason):
    change(app)
    output, errors = under("exec", python, app, OPTIONS + script + RUN)
    [line] = (line for line in errors if line.startswith("collage:"))
    assert output == ["False"] and "plain ONNX Runtime" in line and reason in line


def test_enable_reaches_classes_that_were_imported_before_and_child_processes(app):
    script = f"""
import collage, subprocess
more = []
if not sys.argv[1:]:
    collage.enable("store")
    subprocess.run([sys.executable, "app.py", "child"], check=True)
{RUN}
"""
    assert under(None, sys.executable, app, script)[0] == ["True", "True"]


def test_a_program_that_loads_a_bundle_itself_is_left_alone(app):
    [bundle] = app.glob("store/*/bundles/*")
    script = f"collage.load({str(bundle)!r}).run(None, image(0)); print(has_kernels())"
    (app / "first.py").write_text("import collage.runtime.session, app")
    (app / "app.py").write_text(f"import collage\n{START}{script}")
    command = [*COLLAGE, "record", "store", "--", sys.executable, "first.py"]
    done = subprocess.run(command, cwd=app, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_recording_survives_a_kill(python, tmp_path):
    onnx.save(convolutions(), tmp_path / "model.onnx")
    script = f"more = []\n{RUN}\nos.kill(os.getpid(), signal.SIGKILL)"
    under("record", python, tmp_path, script, status=-signal.SIGKILL)
    [entry] = Store.open(tmp_path / "store").entries()
    assert len(Samples(entry.samples).mix(8)) == 1


def test_a_store_that_goes_away_does_not_stop_the_program(python, tmp_path):
    onnx.save(convolutions(), tmp_path / "model.onnx")
    script = """
import shutil
session = InferenceSession("model.onnx")
shutil.rmtree("store")
print(len([session.run(None, image(n)) for n in range(3)]))
"""
    output, errors = under("record", python, tmp_path, script)
    assert output == ["3"] and sum("was not recorded" in line for line in errors) == 1


def test_the_status_the_arguments_and_the_environments_own_start_up_are_kept(python, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import sys; sys.is_customised = True")
    script = "sys.exit(7 * sys.is_customised)"
    under("record", python, tmp_path, script, status=7, PYTHONPATH=str(tmp_path / "own"))
    words = ["--json", "--", "$HOME", "-h"]
    printed = subprocess.check_output(
        [*COLLAGE, "exec", "store", "--", "echo", *words], cwd=tmp_path
    )
    assert printed.decode().split() == words


def test_a_budget_lowers_a_store_and_a_model_without_calls_is_passed_over(python, tmp_path, capsys):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(64, 256)), noise(256, 256)))
    onnx.save(model, tmp_path / "product.onnx", save_as_external_data=True, location="weights")
    onnx.save(convolutions(), tmp_path / "model.onnx")
    script = """
idle, session = InferenceSession("model.onnx"), InferenceSession("product.onnx")
for n in range(12):
    session.run(None, {"x": np.random.default_rng(n).standard_normal((64, 256), "f")})
"""
    under("record", python, tmp_path, script)
    (tmp_path / "weights").unlink()
    words = ["--accuracy=cosine=0.999", "--estimator=analytic", "--budget=5", "--backends=tvm"]
    assert main(["optimize", str(tmp_path / "store"), *words]) == 0
    assert "No call of it was recorded" in capsys.readouterr().err
    [plan] = tmp_path.glob("store/*/bundles/*/plan.json")
    assert '"held_out_samples"' in plan.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("exec absent -- python", "absent is not a store"),
        ("record . -- python", "neither a store nor empty"),
        ("record store", "No program is named"),
        ("exec store -- no-such-program", "Cannot run 'no-such-program'"),
        ("optimize store -o bundle", "leave out -o"),
        ("optimize store --inputs x.npz", "has its own samples"),
        ("optimize store --backends openvino", "does not run in stock ONNX Runtime"),
        ("optimize model.onnx", "add -o"),
    ],
)
def test_a_wrong_call_says_what_to_do(app, words, message, capsys, monkeypatch):
    monkeypatch.chdir(app)
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is damaged"), ('{"collage_store": 99}', "upgrade Collage")]
)
def test_a_damaged_or_newer_store_is_named(app, text, message, capsys):
    Path(app, "store/store.json").write_text(text)
    assert main(["optimize", str(app / "store")]) == 2
    assert message in capsys.readouterr().err
