"""Installs Collage as a user would, and runs it away from the checkout."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from collage.confirm.accuracy import worst_error
from tests.bundles import IMAGE, convolutions, saved
from tests.nets import on_host
from tests.shipping.environments import environment, link, run
from tests.tools import program

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of the checkout as it is now, committed or not."""
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init", "--bare", "collage.git", cwd=folder)
    git += [f"--git-dir={folder / 'collage.git'}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "The checkout", cwd=ROOT)
    return f"git+{(folder / 'collage.git').as_uri()}"


def files_in(package):
    paths = (path.relative_to(package) for path in package.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


# Both install the same files, so only one pays for compiling a kernel.
@pytest.mark.parametrize(("source", "backends"), [(wheel, "tvm,openvino"), (git_url, "openvino")])
def test_it_installs_and_runs_with_only_its_declared_dependencies(source, backends, tmp_path):
    programs = environment(tmp_path / "venv", PROJECT["dependencies"])
    link(tmp_path / "installers", ["pip", "hatchling"])
    pip = [programs / "python", "-m", "pip"]
    installers = {"PYTHONPATH": str(tmp_path / "installers")}
    run(*pip, "install", *OFFLINE, source(tmp_path), cwd=tmp_path, **installers)
    run(*pip, "check", cwd=tmp_path, **installers)

    script = "import collage; print(*collage.__path__)"
    package = Path(run(programs / "python", "-c", script, cwd=tmp_path).strip())
    assert package.resolve().is_relative_to(tmp_path.resolve())
    assert files_in(package) == files_in(ROOT / "src/collage")

    onnx.save(convolutions(), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", image=IMAGE)
    optimize = "optimize model.onnx --inputs x.npz --strategy greedy --estimator mock --budget 1"
    options = f"--backends {backends} --pin second*=ort --pin head*=openvino --threads 2 -o bundle"
    run(programs / "collage", *optimize.split(), *options.split(), cwd=tmp_path)
    regions = json.loads((tmp_path / "bundle/plan.json").read_bytes())["regions"]
    assert {region["backend"] for region in regions} == {"ort", *backends.split(",")}
    run(programs / "collage", "run", "bundle", "--inputs", "x.npz", "-o", "y.npz", cwd=tmp_path)
    outputs = list(np.load(tmp_path / "y.npz").values())
    assert worst_error(outputs, on_host(convolutions(), {"image": IMAGE})) < 1e-4


def test_the_serving_wheel_is_small_and_needs_only_numpy_and_any_onnx_runtime(tmp_path):
    serving = tomllib.loads((ROOT / "serving/pyproject.toml").read_text())["project"]
    assert serving["version"] == PROJECT["version"]
    assert [text.split(">")[0] for text in serving["dependencies"]] == ["numpy"]
    programs = environment(tmp_path / "venv", ["onnxruntime"])
    link(tmp_path / "installers", ["pip", "hatchling"])
    pip = [programs / "python", "-m", "pip", "install", *OFFLINE, ROOT / "serving"]
    run(*pip, cwd=tmp_path, PYTHONPATH=str(tmp_path / "installers"))
    [package] = (tmp_path / "venv").glob("lib/*/site-packages/collage")
    whole = files_in(ROOT / "src/collage")
    assert set(files_in(package)) == {
        file for file in whole if not str(file).startswith(("kernels", "gpu"))
    }
    assert sum(path.stat().st_size for path in package.rglob("*")) < 5e6

    np.savez(tmp_path / "x.npz", image=IMAGE)
    words = ["run", saved("kernel", tmp_path), "--strict", "--inputs", "x.npz", "-o", "y.npz"]
    run(programs / "collage", *words, cwd=tmp_path)
    outputs = list(np.load(tmp_path / "y.npz").values())
    assert worst_error(outputs, on_host(convolutions(), {"image": IMAGE})) < 1e-4
    assert run(programs / "collage", "record", "store", "--", "echo", "on", cwd=tmp_path) == "on\n"
    done = subprocess.run([programs / "collage", "backends"], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("install collage-onnx, the whole tool.\n")
