"""Whatever happens to a bundle's folder, its sessions go on as they were."""

import errno
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import collage
from tests.bundles import IMAGE, built, convolutions, saved, with_failing_steps
from tests.nets import on_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs kernels and /proc.")


def assert_falls_back(session):
    feeds = {"image": IMAGE}
    with pytest.warns(RuntimeWarning, match="This call ran on plain ONNX Runtime"):
        found = with_failing_steps(session).run(None, feeds)
    np.testing.assert_equal(found, on_host(convolutions(), feeds))


# In a process of its own, since a failure is a crash.
OVERWRITTEN = """
import pathlib, sys, warnings
import collage, numpy
from tests.bundles import IMAGE, convolutions, with_failing_steps
from tests.nets import on_host

declined = {"image": numpy.where(IMAGE > 3, numpy.float32("inf"), IMAGE)}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    print(folder.name, flush=True)
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    session = collage.load(folder, strict=True)
    expected = session.run(None, {"image": IMAGE})
    for change in (bytes, lambda data: data[::-1], lambda data: b""):
        for path, data in contents.items():
            path.write_bytes(change(data))
        numpy.testing.assert_equal(session.run(None, {"image": IMAGE}), expected)
    assert session.get_modelmeta().graph_name == "net"
    with warnings.catch_warnings(action="ignore"):
        found = session.run(None, declined)
        if folder.name != "host":
            found = with_failing_steps(session).run(None, declined)
    numpy.testing.assert_equal(found, on_host(convolutions(), declined))
"""


def survives_overwriting(bundles):
    command = [sys.executable, "-c", OVERWRITTEN, bundles]
    return subprocess.run(command, cwd=Path(__file__).parents[2], timeout=300).returncode == 0


def test_the_same_other_or_no_bytes_are_written_over_a_served_bundle(tmp_path):
    for kind in ("host", "kernel", "mixed"):
        saved(kind, tmp_path)
    assert survives_overwriting(tmp_path)


def test_so_with_the_optional_backends(onednn, tmp_path):
    for backend in ("dnnl", "mnn"):
        pins = {"first*": backend, "second*": "ort", "head*": "ort"}
        options = {"pin": pins, "backends": backend, "strategy": "greedy", "estimator": "mock"}
        plan = collage.partition(convolutions(), inputs={"image": IMAGE}, threads=1, **options)
        collage.build(convolutions(), plan).save(tmp_path / backend)
    assert survives_overwriting(tmp_path)


def test_a_link_is_repointed_and_the_old_release_removed(tmp_path):
    current = tmp_path / "current"
    current.symlink_to(saved("kernel", tmp_path))
    session = collage.load(current)
    current.unlink()
    current.symlink_to(saved("host", tmp_path))
    shutil.rmtree(tmp_path / "kernel")
    assert_falls_back(session)


def test_another_bundle_is_saved_in_a_served_bundles_place(tmp_path):
    bundle = saved("mixed", tmp_path)
    session = collage.load(bundle)
    built("host").save(bundle)
    assert_falls_back(session)


def test_copies_have_no_names_and_go_with_their_session(tmp_path, monkeypatch):
    def in_use(listing):
        return sorted(Path(line.split()[-2]).name for line in listing if str(temporary) in line)

    def mapped():
        return set(in_use(Path("/proc/self/maps").read_text().splitlines()))

    def held():
        return in_use(os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())

    bundle = saved("kernel", tmp_path)
    collage.load(bundle)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    session = collage.load(bundle)
    assert not list(temporary.iterdir())
    # The library is not loaded twice, and the model for the host takes no memory.
    assert "model.onnx.kernels" in mapped() <= {"model.onnx.data", "model.onnx.kernels"}
    assert held() == ["model.onnx.data", "model.onnx.kernels", "source.onnx"]
    del session
    gc.collect()
    assert not mapped() and not held()


def test_without_room_for_copies_a_bundle_is_served_in_place(tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bundle = saved("engine", tmp_path)
    monkeypatch.setattr(shutil, "copyfile", no_room)
    with pytest.warns(RuntimeWarning, match="must not change while it is served") as warned:
        first, second = collage.load(bundle, strict=True), collage.load(bundle)
    assert len(warned) == 2
    assert_falls_back(first)
    (bundle / "source.onnx.data").unlink()
    with pytest.raises(collage.InputError, match=r"source\.onnx\.data is missing"):
        with_failing_steps(second).run(None, {"image": IMAGE})
