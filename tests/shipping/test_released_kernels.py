"""A release's plans and bundle, with every family and algorithm in them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import collage
from collage.backends.registry import backends_of
from collage.confirm.accuracy import error
from collage.graph.prepare import open_model, prepare_again
from collage.pipeline.plans import cover_of
from collage.plan.machine import fits_here
from collage.plan.plan import read_plan
from collage.runtime.manifest import read_manifest
from tests.kernels.harness import reference
from tests.nets import noise

FIXTURES = Path(__file__).parents[1] / "fixtures" / "families"
MODEL = FIXTURES / "model.onnx"
ISAS = ["avx2", "avxvnni", "avx512", "avx512vnni", "neondot"]
# The regions are named after how they were computed.
ALGORITHMS = {
    "direct": ["first_layer", "direct"],
    "winograd": ["winograd", "plain_winograd", "transposed", "integer_winograd", "integer_bytes"],
    "packed": ["pointwise", "packed", "narrow", "integer_pointwise", "integer_product"],
    "planar": ["planar"],
    "strassen": ["strassen"],
}
pytestmark = pytest.mark.filterwarnings("error:.*(is not offered|no longer takes)")


def assert_right(session):
    random, model = np.random.default_rng(0), onnx.load(MODEL)
    feeds = {
        each.name: noise(*each.shape)
        if each.type == "tensor(float)"
        else random.integers(0, 256, each.shape, np.uint8)
        for each in session.get_inputs()
    }
    for position, found in enumerate(session.run(None, feeds)):
        expected = reference(model, feeds, position)
        if found.dtype == np.uint8:  # The reference rounds in float64.
            assert np.abs(found - expected).max() <= 1 and np.mean(found != expected) < 0.01
        else:
            assert error(found, expected) < 3e-5


@pytest.mark.parametrize("isa", ISAS)
def test_old_knobs_are_translated(isa, tmp_path):
    plan = read_plan(FIXTURES / f"{isa}.json")
    graph = prepare_again(open_model(MODEL, tmp_path), plan.shapes, freeze=False)
    cover = {
        c.region.names[-1]: dict(c.variant) for c in cover_of(plan, graph, backends_of(plan.target))
    }
    for algorithm, names in ALGORITHMS.items():
        if isa == "neondot":  # The host has no blocks there.
            names = set(names) - {"first_layer", "direct", "pointwise"}
        assert all(cover[name]["algorithm"] == algorithm for name in names)
    assert cover["narrow"]["micro_kernel"] == "bfloat16"
    for region in plan.regions:
        old, new = region.variant, cover[region.nodes[-1]]
        assert all(new[knob] == old[knob] for knob in old.keys() & new.keys())
        assert new.get("block") == old.get("block", old.get("span", old.get("panels")))
        if region.label == "quantized":
            assert new["micro_kernel"] == ("uint8" if old.get("bytes") else "int16")


def test_an_old_plan_is_built(tmp_path):
    isa = next(filter(fits_here, reversed(ISAS)), None) or pytest.skip("none is for this machine")
    plan = read_plan(FIXTURES / f"{isa}.json")
    result = collage.build(MODEL, replace(plan, target=replace(plan.target, threads=2)))
    assert {region.backend for region in result.plan.regions} == {"tvm"}
    result.save(tmp_path / "bundle")
    assert_right(collage.load(tmp_path / "bundle", strict=True))


def test_an_old_bundle_runs_its_kernels_where_it_fits_and_else_on_the_host():
    bundle = FIXTURES / "bundle"
    assert "source_needs" not in json.loads((bundle / "manifest.json").read_bytes())
    if read_manifest(bundle).misfit() is None:
        assert_right(collage.load(bundle, strict=True))
        return
    with pytest.warns(RuntimeWarning, match="runs on plain ONNX Runtime"):
        assert len(collage.load(bundle).get_outputs()) == 18
