"""From a model to a bundle that runs on the GPU, and what that does where it cannot."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import collage
from collage.confirm.accuracy import worst_error
from collage.cost import MockEstimator
from tests.gpu.harness import backends, is_emulated, weights
from tests.gpu.models import classifier, encoder
from tests.nets import Net, noise, on_host

LIBRARIES = ["cublas", "cudnn", "nvrtc"]
ON_GPU = {"estimator": MockEstimator({"ort": 9.0}), "backends": LIBRARIES}


@pytest.fixture(autouse=True)
def needs_a_gpu(lasting_workers):
    backends(*LIBRARIES)


def built(model, inputs, folder, **options):
    plan = collage.partition(model, inputs=inputs, **ON_GPU | options)
    collage.build(model, plan).save(folder / "bundle")
    return folder / "bundle"


def steps_of(bundle):
    return [
        step["backend"] for step in json.loads((bundle / "manifest.json").read_bytes())["steps"]
    ]


def is_right(session, model, feeds):
    return worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-4


@pytest.fixture(scope="module")
def encoding(tmp_path_factory, lasting_workers):
    backends(*LIBRARIES)
    model, samples = encoder()
    return model, samples, built(model, samples, tmp_path_factory.mktemp("encoder"))


@pytest.mark.parametrize("make", [classifier, encoder])
def test_every_candidate_is_measured_and_checked(make, tmp_path):
    model, (feeds, *_) = make()
    options = {
        "inputs": feeds,
        "backends": LIBRARIES,
        "pin": {"*": "nvrtc"} if is_emulated() else None,
    }
    result = collage.optimize(model, freeze=True, **options)
    assert result.plan.search.measured == result.plan.search.distinct > 10
    result.save(tmp_path / "bundle")
    assert is_right(collage.load(tmp_path / "bundle", strict=True), model, feeds)


def test_backends_share_one_step_with_a_graph_for_each_of_the_samples_shapes(encoding):
    model, samples, bundle = encoding
    plan = json.loads((bundle / "plan.json").read_bytes())
    assert {region["backend"] for region in plan["regions"]} == {"cublas", "nvrtc"}
    assert steps_of(bundle) == ["gpu"]
    session = collage.load(bundle, strict=True)
    assert all(is_right(session, model, feeds) for feeds in (*samples, *samples))


def test_another_shape_runs_on_the_host_with_a_warning(encoding):
    model, (feeds, _), bundle = encoding
    with pytest.warns(RuntimeWarning, match="the GPU has no code for 1x3"):
        assert is_right(collage.load(bundle), model, {n: x[:, :3] for n, x in feeds.items()})


def test_an_index_out_of_range_is_the_hosts_error_and_the_session_goes_on(encoding):
    model, (feeds, _), bundle = encoding
    session = collage.load(bundle)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, feeds | {"ids": feeds["ids"] + 1000})
    assert is_right(session, model, feeds)


def test_results_stay_the_callers_however_many_threads_call(encoding):
    model, (feeds, _), bundle = encoding
    session = collage.load(bundle)
    calls = [feeds | {"ids": (feeds["ids"] + shift) % 30} for shift in range(12)]
    with ThreadPoolExecutor(3) as threads:
        rows = list(threads.map(lambda own: session.run(None, own)[0][0], calls))
    assert worst_error(rows, [on_host(model, own)[0][0] for own in calls]) < 1e-4


def test_without_a_gpu_the_bundle_runs_on_the_host_with_a_warning(encoding, tmp_path):
    model, (feeds, _), bundle = encoding
    np.savez(tmp_path / "x.npz", **feeds)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": "", "PYTHONWARNINGS": ""}
    command = [sys.executable, "-m", "collage", "run", bundle, "--inputs", "x.npz", "-o", "y.npz"]
    hidden["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    done = subprocess.run(command, env=hidden, cwd=tmp_path, capture_output=True, text=True)
    assert "does not fit this machine: no NVIDIA" in " ".join(done.stderr.split())
    assert worst_error([*np.load(tmp_path / "y.npz").values()], on_host(model, feeds)) < 1e-6


@pytest.mark.parametrize("extreme", [np.nan, np.inf, -np.inf, 1e30])
def test_extreme_values_are_left_to_the_host(extreme, tmp_path):
    model, (feeds,) = classifier()
    session, image = collage.load(built(model, feeds, tmp_path)), feeds["image"].copy()
    image[1, 2, 5, 7] = extreme
    with pytest.warns(RuntimeWarning, match="the GPU declines"):
        assert is_right(session, model, {"image": image})


def test_the_host_takes_what_nothing_else_does_and_sizes_cross_both_ways(tmp_path):
    net = Net()
    x = net.input("x", noise(6, 16), ["rows", 16])
    y = net.Relu(net.MatMul(x, weights(16, 16)))
    sizes = net.Shape(y, out="sizes")
    summed = net.CumSum(y, np.array(0))
    model = net.model(
        net.Reshape(net.MatMul(summed, weights(16, 16)), net.Shape(summed, out="again")), sizes
    )
    bundle = built(model, net.feeds, tmp_path, pin={"again": "ort", "sizes": "nvrtc"})
    assert steps_of(bundle) == ["gpu", "ort", "gpu"]
    assert is_right(collage.load(bundle), model, net.feeds)


def test_a_size_that_was_compiled_in_is_checked_in_each_call(tmp_path):
    net = Net()
    x, other = net.input("x", noise(4)), net.input("other", noise(3), ["count"])
    model = net.model(net.Mul(net.Relu(x), net.Cast(net.Shape(other), to=1)))
    session = collage.load(built(model, net.feeds, tmp_path, pin={"Shape": "ort"}))
    assert is_right(session, model, net.feeds)
    with pytest.warns(RuntimeWarning, match="the GPU has no code"):
        assert is_right(session, model, net.feeds | {"other": noise(5)})


def test_large_arrays_travel_in_pieces(tmp_path):
    net = Net()
    model = net.model(net.Relu(net.input("x", noise(1100, 1001)[:, :1000])))
    assert is_right(collage.load(built(model, net.feeds, tmp_path)), model, net.feeds)


def test_rungs_are_chosen_under_a_budget(tmp_path):
    class PrefersHalves:
        def estimate(self, candidates):
            prices = {"fp16": 0.5, "": 1.0}
            return {
                c: collage.cost.Seconds(9 * len(c.region) if c.on_host else prices.get(c.rung, 2.0))
                for c in candidates
            }

    model, (feeds,) = classifier()
    samples = [{"image": noise(*feeds["image"].shape, seed=seed)} for seed in range(8)]
    bundle = built(model, samples, tmp_path, accuracy={"error": 0.01}, estimator=PrefersHalves())
    regions = json.loads((bundle / "plan.json").read_bytes())["regions"]
    assert sum(region.get("variant", {}).get("rung") == "fp16" for region in regions) >= 3
    assert 3e-5 < worst_error(collage.load(bundle).run(None, feeds), on_host(model, feeds)) < 5e-3
