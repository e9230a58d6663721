"""ONNX's own node tests, greedily on each backend: whatever the plain host passes, a bundle does.

A seeded sample runs by default; COLLAGE_NODE_TESTS=all runs every one.
"""

import copy
import os
import random
import warnings
from functools import cache

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.numpy_helper import from_array

import collage
from collage.confirm.accuracy import worst_error
from collage.cost.workers import Workers
from tests.nets import on_host
from tests.pipeline.backends import BACKENDS, GREEDY

SAMPLE = 40
OPTIONS = GREEDY | {"budget": 1, "threads": 1}


@cache
def shuffled_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(collect_testcases(), key=lambda case: case.name)
    return random.Random(0).sample(cases, len(cases))


def passed_by_host(cases):
    for case in cases:
        inputs, expected = case.data_sets[0]
        feeds = {
            value.name: np.asarray(given) if isinstance(given, np.generic) else given
            for value, given in zip(case.model.graph.input, inputs, strict=False)
        }
        try:
            outputs = on_host(case.model, feeds)
        except Exception:
            continue
        if worst_error(outputs, expected) <= case.rtol:
            yield case, feeds


def pytest_generate_tests(metafunc):
    is_full = os.environ.get("COLLAGE_NODE_TESTS") == "all"
    metafunc.parametrize("number", range(len(passing()) if is_full else SAMPLE))


@cache
def passing(count=None):
    return list(passed_by_host(shuffled_cases()[:count]))


def with_constants(model, feeds):
    """Kernels take only constant weights, which the node tests pass as inputs."""
    changed, rest = copy.deepcopy(model), dict(feeds)
    for value in changed.graph.input[1:]:
        if isinstance(rest.get(value.name), np.ndarray) and model.ir_version >= 4:
            changed.graph.initializer.append(from_array(rest.pop(value.name), value.name))
            changed.graph.input.remove(value)
    try:
        on_host(changed, rest)
    except Exception:  # The host is stricter about constants.
        return model, feeds
    return changed, rest


def trials(model, feeds):
    """One for each backend that takes a part. The others would all give the host's bundle."""
    found = []
    for backend in (backends := [*BACKENDS, "dnnl"]):
        own, sample = with_constants(model, feeds) if backend in ("tvm", "dnnl") else (model, feeds)
        plan = collage.partition(own, inputs=[sample], backends=[backend], **OPTIONS)
        if any(region.backend == backend for region in plan.regions):
            found.append((own, sample, [backend]))
    return found or [(model, feeds, backends)]


@pytest.fixture(scope="module")
def lasting_workers(onednn, tmp_path_factory):
    """Starting a worker takes longer than a case does."""
    workers = Workers(tmp_path_factory.mktemp("workers"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "close", lambda: None)
        patch.setattr("collage.cost.lab.Workers", lambda folder, count: workers)
        yield
    workers.close()


@pytest.mark.usefixtures("lasting_workers")
def test_node(number, tmp_path):
    case, given = passing(10 * SAMPLE if number < SAMPLE else None)[number]
    for model, feeds, backends in trials(case.model, given):
        collage.optimize(model, inputs=[feeds], backends=backends, **OPTIONS).save(tmp_path)
        outputs = collage.load(tmp_path).run(None, feeds)
        assert worst_error(outputs, case.data_sets[0][1]) <= case.rtol, (case.name, backends)
