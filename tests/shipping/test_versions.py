"""A bundle keeps its kernels on other versions of ONNX Runtime than the one that built it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import collage
from collage.confirm.accuracy import worst_error
from collage.runtime import ort
from tests.bundles import IMAGE, convolutions, saved
from tests.nets import on_host
from tests.shipping.environments import run
from tests.tools import require

ROOT = Path(__file__).parents[2]
SERVE = """
import collage, numpy, onnxruntime
session = collage.load("kernel", strict=True)
numpy.savez("y.npz", *session.run(None, dict(numpy.load("x.npz"))))
print(onnxruntime.__version__, "libcollage" in open("/proc/self/maps").read())
"""
BUILD = "import pathlib, tests.bundles as bundles; bundles.saved('kernel', pathlib.Path())"


def with_floors(name, script, folder):
    require((ROOT / "build" / name).is_dir(), f"build/{name}")
    return run(sys.executable, "-c", script, cwd=folder, PYTHONPATH=f"{ROOT}/build/{name}:{ROOT}")


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., :9, :13]], ids=["tuned", "other"])
def test_the_oldest_serves_it(image, tmp_path):
    saved("kernel", tmp_path)
    np.savez(tmp_path / "x.npz", image=image)
    assert with_floors("serving-floors", SERVE, tmp_path).split() == ["1.20.0", "True"]
    outputs = list(np.load(tmp_path / "y.npz").values())
    assert worst_error(outputs, on_host(convolutions(), {"image": image})) < 1e-4


def test_a_newer_one_serves_it(tmp_path):
    with_floors("floors", BUILD, tmp_path)
    manifest = json.loads((tmp_path / "kernel/manifest.json").read_bytes())
    assert manifest["host_version"] != ort.VERSION and manifest["steps"][0]["library"]
    outputs = collage.load(tmp_path / "kernel", strict=True).run(None, {"image": IMAGE})
    assert worst_error(outputs, on_host(convolutions(), {"image": IMAGE})) < 1e-4
