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
from tests.nets import on_host
from tests.pipeline.backends import BACKENDS, GREEDY
from tests.pipeline.planted import FAMILIES, planted
from tests.strict import Fault, allowing

SAMPLE = 40
OPTIONS = GREEDY | {"budget": 1, "threads": 1}
DECLINED_BY_DESIGN = r"on (openvino|mnn): \w+ declines .*(empty tensor|huge values or NaN)"
# A case for each family of kernels, as few cases reach one and a sample would miss them.
REACHING = {
    "attention": "test_flexattention_diff_head_sizes_expanded_ver26",
    "product": "test_matmul_2d",
    "conv": "test_conv_with_strides_and_asymmetric_padding",
    "depthwise": "test_causal_conv_with_state_basic_expanded",
    "quantized": "test_qlinearmatmul_2D_uint8_float32",
    "recurrent": "test_lstm_with_initial_bias",
    "chain": "test_sigmoid",
}
# These need several layers, open sizes or the host's own ops. The random graphs reach them.
UNREACHED = ("bottleneck", "cached", "nbits", "shapes", "siblings")

pytestmark = pytest.mark.usefixtures("onednn", "lasting_workers")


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
    if "number" in metafunc.fixturenames:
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


def check(case, model, feeds, backends, folder):
    """Returns the plan's regions."""
    result = collage.optimize(model, inputs=[feeds], backends=backends, **OPTIONS)
    result.save(folder)
    outputs = collage.load(folder).run(None, feeds)
    assert worst_error(outputs, case.data_sets[0][1]) <= case.rtol, (case.name, backends)
    return result.plan.regions


def test_node(number, tmp_path):
    case, given = passing(10 * SAMPLE if number < SAMPLE else None)[number]
    for trial in trials(case.model, given):
        with allowing(DECLINED_BY_DESIGN):
            check(case, *trial, tmp_path)


def deepened(model, feeds):
    """No quantised case is deep enough for a kernel. Terms that are zero leave its answer as is."""
    more = 64 - len(feeds["b"])
    a = np.pad(feeds["a"], [(0, 0), (0, more)], constant_values=feeds["a_zero_point"].item())
    b = np.pad(feeds["b"], [(0, more), (0, 0)], constant_values=feeds["b_zero_point"].item())
    model = copy.deepcopy(model)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 64
    return model, feeds | {"a": a, "b": b}


def check_family(backend, label, folder):
    ((case, feeds),) = passed_by_host(c for c in shuffled_cases() if c.name == REACHING[label])
    model, feeds = deepened(case.model, feeds) if label == "quantized" else (case.model, feeds)
    regions = check(case, *with_constants(model, feeds), [backend], folder)
    assert (backend, label) in {(region.backend, region.label) for region in regions}


@pytest.mark.parametrize(("backend", "label"), [f for f in FAMILIES if f[1] not in UNREACHED])
def test_a_family_passes_its_case_and_fails_it_when_wrong(backend, label, tmp_path):
    check_family(backend, label, tmp_path)
    with planted(backend, label), pytest.raises(Fault, match=f"on {backend}: .*output differs"):
        check_family(backend, label, tmp_path)
