"""Plans that were made for another CPU."""

import json
import platform
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import collage
from collage.backends.registry import backends_of
from collage.bundle.steps import Toolchain, write_steps
from collage.cli.main import main
from collage.pipeline.foreign import buildable_here
from collage.pipeline.plans import cover_of
from collage.plan.machine import ISAS, this_isa
from collage.plan.plan import read_plan
from collage.runtime import manifest, ort
from collage.runtime.steps import load_steps
from tests.bundles import IMAGE, PINS, convolutions
from tests.nets import graph_of, noise, on_host

MODEL, FEEDS = convolutions(), {"image": IMAGE}
OTHER_BLOCKS = "avx2" if this_isa().block == 16 else "avx512"
OTHER_ARCHITECTURE = ISAS["neon" if platform.machine() == "x86_64" else "avx2"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it would need a cross-linker")


def plan_for(isa, pins, folder):
    (target := folder / "target.toml").write_text(f"cpu = 'Other 9000'\nisa = '{isa}'")
    options = {"strategy": "greedy", "estimator": "mock", "threads": 2, "backends": "tvm,openvino"}
    return collage.partition(MODEL, inputs=FEEDS, target=target, pin=pins, **options)


def kernels_of(plan):
    return [region for region in plan.regions if region.backend == "tvm"]


def assert_right(run):
    for feeds in (FEEDS, {"image": noise(2, 32, 9, 13)}):
        for found, expected in zip(run(feeds), on_host(MODEL, feeds), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


def assert_runs_compiled(bundle):
    session = collage.load(bundle, strict=True)
    assert_right(lambda feeds: session._collage_bundle._run(feeds, None))  # with no fallback


def test_another_cpu_of_this_kind_gets_its_tuned_variants(tmp_path):
    plan = plan_for(this_isa().name, PINS["mixed"], tmp_path)
    collage.build(MODEL, plan).save(tmp_path / "bundle")
    assert read_plan(tmp_path / "bundle").regions == plan.regions
    assert_runs_compiled(tmp_path / "bundle")


@pytest.mark.skipif(this_isa().lanes != 8, reason="only AVX2 machines can run such a bundle")
def test_a_bundle_for_narrower_vectors_is_right(tmp_path, monkeypatch):
    plan = plan_for("sse4", PINS["kernel"], tmp_path)
    collage.build(MODEL, plan).save(tmp_path / "bundle")
    assert read_plan(tmp_path / "bundle").regions == plan.regions
    monkeypatch.setattr(manifest, "fits_here", lambda isa: isa == "sse4")
    optimized, session_options = [], ort.session_options

    def spy(threads, optimize=True, library=None):
        optimized.append(optimize)
        return session_options(threads, optimize=optimize, library=library)

    monkeypatch.setattr(ort, "session_options", spy)
    assert_runs_compiled(tmp_path / "bundle")
    assert optimized[-1]  # The first call only tries the library.


@on_x86
def test_a_bundle_for_other_blocks_holds_none_of_this_cpus(tmp_path, capsys):
    plan, bundle = plan_for(OTHER_BLOCKS, PINS["kernel"], tmp_path), tmp_path / "bundle"
    assert [region.variant["blocked"] for region in kernels_of(plan)] == [1]
    plan.save(tmp_path / "plan.json")
    onnx.save(MODEL, tmp_path / "model.onnx")
    files = [str(tmp_path / name) for name in ("model.onnx", "plan.json")]
    assert main(["build", *files, "-o", str(bundle)]) == 0
    assert "1 of its kernels cannot keep the host's blocked layout" in capsys.readouterr().err

    assert [region.variant["blocked"] for region in kernels_of(read_plan(bundle))] == [0]
    assert json.loads((bundle / "manifest.json").read_text())["isa"] == OTHER_BLOCKS
    nodes = onnx.load(bundle / "model.onnx").graph.node
    assert [node.op_type for node in nodes if node.domain] == ["Kernel"]
    with pytest.warns(RuntimeWarning, match=f"built for an {OTHER_BLOCKS} CPU"):
        session = collage.load(bundle)
    assert_right(lambda feeds: session.run(None, feeds))
    with pytest.raises(Exception, match="another kind of CPU"):
        ort.session_options(1, library=next(bundle.glob("*.so")))


@on_x86
def test_what_replaces_blocked_kernels_is_right(tmp_path, monkeypatch):
    """AVX-512's widths and blocks, with this CPU's instructions."""
    wide = replace(this_isa(), name="emulated", lanes=16, registers=32, block=16)
    monkeypatch.setitem(ISAS, "emulated", wide)
    monkeypatch.setattr("collage.pipeline.foreign.fits_here", lambda isa: False)  # on AVX-512 too
    plan = plan_for("emulated", {"first*": "tvm", "second*": "tvm", "head*": "ort"}, tmp_path)
    graph, backends = graph_of(MODEL, FEEDS, tmp_path), backends_of(plan.target)
    tvm = backends["tvm"]
    with pytest.warns(UserWarning, match="2 of its kernels"):
        built, cover = buildable_here(plan, cover_of(plan, graph, backends), {"tvm": tvm})
    assert set(cover_of(built, graph, backends)) == set(cover)
    kernels = [code for c in cover if not c.on_host for code in tvm.call(c).codes]
    toolchain = Toolchain(backends, {tvm.symbol(kernel): tvm.compile(kernel) for kernel in kernels})
    (step,) = write_steps(graph, cover, toolchain, tmp_path)
    assert step.library
    assert_right(load_steps(tmp_path, [step], step.outputs, 2))


def test_kernels_in_blocks_of_their_own_build_as_planned(tmp_path, monkeypatch):
    monkeypatch.setattr("collage.pipeline.foreign._links_for", lambda architecture: True)
    monkeypatch.setattr("collage.pipeline.foreign.fits_here", lambda isa: False)
    plan = plan_for("neon", PINS["kernel"], tmp_path)
    backends = backends_of(plan.target)
    cover = cover_of(plan, graph_of(MODEL, FEEDS, tmp_path), backends)
    assert [bool(backends["tvm"].call(c).blocked) for c in cover if not c.on_host] == [True]
    assert buildable_here(plan, cover, {"tvm": backends["tvm"]}) == (plan, cover)


def test_a_plan_for_the_host_alone_builds_for_any_cpu(tmp_path):
    plan = plan_for(OTHER_ARCHITECTURE.name, PINS["host"], tmp_path)
    collage.build(MODEL, plan).save(tmp_path / "bundle")
    assert_runs_compiled(tmp_path / "bundle")


def test_an_engine_is_not_compiled_for_the_wrong_cpu(tmp_path):
    with pytest.raises(collage.InputError, match=r"'openvino' compiles only for .* --ray"):
        collage.build(MODEL, plan_for(OTHER_BLOCKS, PINS["mixed"], tmp_path))


def test_another_architecture_asks_for_its_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(collage.InputError, match=f"CC .* {OTHER_ARCHITECTURE.architecture}-linux"):
        collage.build(MODEL, plan_for(OTHER_ARCHITECTURE.name, PINS["kernel"], tmp_path))


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="no cross-compiler")
def test_builds_for_aarch64_with_its_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc")
    collage.build(MODEL, plan_for("neon", PINS["kernel"], tmp_path)).save(tmp_path / "bundle")
    (library,) = (tmp_path / "bundle").glob("*.so")
    assert library.read_bytes()[18] == 183  # ELF's number for the architecture


@pytest.mark.filterwarnings("ignore:.*is not offered")
def test_a_plan_whose_isa_is_edited_runs_here(tmp_path):
    plan = plan_for(OTHER_BLOCKS, PINS["kernel"], tmp_path)
    edited = replace(plan, target=replace(plan.target, isa=this_isa().name))
    collage.build(MODEL, edited).save(tmp_path / "bundle")
    assert_runs_compiled(tmp_path / "bundle")
