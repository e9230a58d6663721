"""A portable bundle runs in stock ONNX Runtime, given only its library."""

import platform
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import collage
from collage.cli.main import main
from collage.confirm.accuracy import worst_error
from collage.kernels.library import link
from collage.plan.machine import ISAS, this_isa
from collage.runtime import ort
from tests.bundles import IMAGE, convolutions
from tests.nets import noise, on_host
from tests.shipping.environments import environment, run
from tests.shipping.manual import blocks
from tests.tools import conda_file, program

PROGRAM = Path(__file__).parents[2] / "examples" / "run_bundle.cc"
UNTUNED = noise(2, 32, 17, 11)
GREEDY = {"inputs": {"image": IMAGE}, "strategy": "greedy", "estimator": "mock"}
[RECIPE] = (block.code for block in blocks("docs/shipping.md") if block.language == "python")
AFTERWARDS = """
from importlib.util import find_spec

assert not any(map(find_spec, ["collage", "onnx", "openvino", "tvm"]))
np.savez("outputs.npz", *outputs)
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """Only the files that the manual says to ship."""
    folder = tmp_path_factory.mktemp("portable")
    onnx.save(convolutions(), folder / "model.onnx")
    np.save(folder / "image.npy", IMAGE)
    words = ["optimize", folder / "model.onnx", "--inputs", folder / "image.npy", "--portable"]
    words += ["--strategy", "greedy", "--estimator", "mock", "--budget", 1, "--threads", 2]
    assert main([*map(str, words), "-o", str(folder / "bundle")]) == 0
    unneeded = shutil.ignore_patterns("source.onnx*", "plan.json", "manifest.json")
    shutil.copytree(folder / "bundle", folder / "shipped", ignore=unneeded)
    shutil.rmtree(folder / "bundle")
    nodes = onnx.load(folder / "shipped/model.onnx", load_external_data=False).graph.node
    assert sum(node.domain.startswith("collage.") for node in nodes) >= 2
    return folder / "shipped"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    headers = conda_file("include/**/onnxruntime_cxx_api.h").parent
    code = tmp_path_factory.mktemp("program") / "run_bundle.o"
    flags = ["-std=c++17", "-Wall", "-Werror", "-isystem", headers]
    subprocess.run([program("c++"), *flags, "-c", PROGRAM, "-o", code], check=True)
    return code


def run_program(compiled, runtime, bundle, folder):
    """Link the program with one ONNX Runtime, and run it on the untuned image."""
    (folder / "libonnxruntime.so.1").symlink_to(runtime)
    # conda-forge's build needs the newer C++ library that lies beside it.
    paths = f"-Wl,-rpath,{folder}:{runtime.parent},--allow-shlib-undefined"
    subprocess.run([program("c++"), compiled, runtime, paths, "-o", folder / "run"], check=True)
    command = [folder / "run", bundle, *map(str, UNTUNED.shape)]
    return subprocess.run(command, input=UNTUNED.tobytes(), capture_output=True)


def test_portable_leaves_the_engines_out():
    def backends(**options):
        plan = collage.partition(convolutions(), **GREEDY, **options)
        return {region.backend for region in plan.regions}

    assert "openvino" in backends(pin={"head": "openvino"})
    with pytest.raises(collage.InputError, match="head=openvino names no backend in use"):
        backends(pin={"head": "openvino"}, portable=True)
    with pytest.raises(collage.InputError, match="'openvino' does not run in stock ONNX Runtime"):
        backends(backends="tvm,openvino", portable=True)


def test_a_target_of_engines_alone_leaves_the_host(tmp_path):
    (tmp_path / "target.toml").write_text('[[backend]]\nname = "openvino"')
    plan = collage.partition(
        convolutions(), **GREEDY, target=tmp_path / "target.toml", portable=True
    )
    assert [region.backend for region in plan.regions] == ["ort"]


def test_it_runs_from_python_with_only_onnxruntime(shipped, tmp_path):
    programs = environment(tmp_path / "venv", ["onnxruntime"])
    (tmp_path / "portable.collage").symlink_to(shipped)
    np.savez(tmp_path / "sample.npz", image=UNTUNED)
    run(programs / "python", "-c", RECIPE + AFTERWARDS, cwd=tmp_path)
    outputs = list(np.load(tmp_path / "outputs.npz").values())
    assert worst_error(outputs, on_host(convolutions(), {"image": UNTUNED})) < 1e-4


def default_session(shipped):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(*shipped.glob("libcollage-*.so")))
    return onnxruntime.InferenceSession(shipped / "model.onnx", options)


def test_being_optimised_again_does_no_harm(shipped):
    feeds = {"image": UNTUNED}
    outputs = default_session(shipped).run(None, feeds)
    assert worst_error(outputs, on_host(convolutions(), feeds)) < 1e-4


def test_a_kernel_that_declines_still_answers(shipped):
    image = IMAGE.copy()
    image[0, 0, 5, 5] = np.inf
    outputs = default_session(shipped).run(None, {"image": image})
    assert worst_error(outputs, on_host(convolutions(), {"image": image})) < 1e-4


def own_runtime():
    return next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))


def older_runtime():
    runtime = conda_file("lib/libonnxruntime.so.*.*")
    assert not runtime.name.endswith(onnxruntime.__version__)
    return runtime


@pytest.mark.parametrize("runtime", [own_runtime, older_runtime])
def test_it_runs_from_cpp(shipped, compiled, runtime, tmp_path):
    done = run_program(compiled, runtime(), shipped, tmp_path)
    assert done.returncode == 0, done.stderr
    expected = on_host(convolutions(), {"image": UNTUNED})[0]
    assert worst_error([np.frombuffer(done.stdout, np.float32)], [expected.ravel()]) < 1e-4


def stub_library(isa, folder):
    stub = [program("cc"), "-c", "-xc", "-", "-o", folder / "kernel.o"]
    subprocess.run(stub, input=b"int kernel(void) { return 0; }", check=True)
    return str(link({"kernel": (folder / "kernel.o").read_bytes()}, isa, folder).path)


@pytest.mark.skipif(not this_isa().block, reason="the host has no blocks here")
def test_a_newer_version_is_refused_only_if_its_blocks_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(ort, "VERSION", "0.1")
    onnxruntime.SessionOptions().register_custom_ops_library(stub_library(this_isa(), tmp_path))
    monkeypatch.setattr(ort, "VERSION", "0.2")  # which gives the library another name
    library = stub_library(replace(this_isa(), block=32), tmp_path)
    with pytest.raises(Exception, match=r"needs ONNX Runtime 0\.2: optimise"):
        onnxruntime.SessionOptions().register_custom_ops_library(library)


def test_its_library_needs_no_recent_c_library(shipped):
    [library] = shipped.glob("libcollage-*.so")
    minors = [int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", library.read_bytes())]
    assert max(minors) <= 28


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs two kinds of one architecture")
def test_another_kind_of_cpu_is_refused(tmp_path):
    library = stub_library(ISAS["avx2" if this_isa().block == 16 else "avx512"], tmp_path)
    with pytest.raises(Exception, match="built for another kind of CPU"):
        onnxruntime.SessionOptions().register_custom_ops_library(library)


def test_without_its_library_it_does_not_load(shipped):
    with pytest.raises(Exception, match=r"collage\.\w+:Kernel.* is not a registered"):
        onnxruntime.InferenceSession(shipped / "model.onnx")
