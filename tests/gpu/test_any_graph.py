"""Random graphs and ONNX's node tests, greedily on the GPU. A wrong kernel fails (tests/strict.py).

COLLAGE_NODE_TESTS=all runs many more of both.
"""

import os

import pytest

import collage
from collage.confirm.accuracy import worst_error
from tests.gpu.harness import backends
from tests.nets import on_host
from tests.pipeline.test_onnx_nodes import OPTIONS, passing, with_constants
from tests.random_graphs import random_graph
from tests.strict import allowing

IS_FULL = os.environ.get("COLLAGE_NODE_TESTS") == "all"
ORDERS = [["nvrtc", "cudnn", "cublas"], ["cublas", "cudnn", "nvrtc"]]


@pytest.fixture(autouse=True)
def needs_a_gpu(lasting_workers):
    backends(*ORDERS[0])


def on_gpu(model, feeds, names, folder):
    """A session, or None if the GPU takes nothing."""
    result = collage.optimize(model, inputs=[feeds], backends=names, **OPTIONS)
    if all(region.backend == "ort" for region in result.plan.regions):
        return None
    result.save(folder)
    return collage.load(folder)


@pytest.mark.filterwarnings("ignore:.* as its axes do not lie together")
@pytest.mark.parametrize("seed", range(120 if IS_FULL else 4))
def test_a_random_graph_is_right_on_its_sample_and_on_other_shapes(seed, tmp_path):
    model, workload = random_graph(seed, most_axes=2)
    with allowing("not tuned on .* as (its padding differs|its axes do not|a tensor is empty)"):
        session = on_gpu(model, workload[0], ORDERS[seed % 2], tmp_path)
    for feeds in workload:
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-4


@pytest.mark.parametrize("part", range(16 if IS_FULL else 1))
def test_the_nodes_that_the_gpu_takes_are_right(part, tmp_path):
    taken = 0
    for case, given in passing()[part::16] if IS_FULL else passing(60):
        model, feeds = with_constants(case.model, given)
        with allowing("the GPU declines huge values"):
            session = on_gpu(model, feeds, ORDERS[0], tmp_path)
        if session:
            error = worst_error(session.run(None, feeds), case.data_sets[0][1])
            assert error <= case.rtol, case.name
            taken += 1
    assert taken >= 10
