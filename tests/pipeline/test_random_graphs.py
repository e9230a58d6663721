"""Random graphs, greedily on each backend, on their sample and on other feeds."""

from functools import cache

import pytest

import collage
from collage.confirm.accuracy import worst_error
from tests.nets import on_host
from tests.pipeline.backends import BACKENDS, GREEDY
from tests.pipeline.planted import FAMILIES, planted
from tests.random_graphs import EVERY_FAMILY, random_graph
from tests.strict import Fault

pytestmark = pytest.mark.usefixtures("onednn", "lasting_workers")


def check(model, workload, backend, folder):
    """Returns the labels of the backend's regions."""
    options = GREEDY | {"backends": [backend], "threads": 1, "budget": 1}
    result = collage.optimize(model, inputs=workload[0], **options)
    result.save(folder)
    session = collage.load(folder)
    for feeds in workload:
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-4
    return {region.label for region in result.plan.regions if region.backend == backend}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_random_graph_is_right(backend, tmp_path):
    graph = random_graph(seed=BACKENDS.index(backend), layers=20, most_axes=2)
    assert check(*graph, backend, tmp_path)


@cache
def with_every_family():
    return random_graph(seed=5, layers=len(EVERY_FAMILY), most_axes=2, kinds=EVERY_FAMILY)


@pytest.mark.parametrize("backend", ["tvm", "dnnl"])
def test_a_graph_with_every_family_is_right(backend, tmp_path):
    labels = check(*with_every_family(), backend, tmp_path)
    assert labels == {label for name, label in FAMILIES if name == backend}


@pytest.mark.parametrize(("backend", "label"), FAMILIES)
def test_a_wrong_kernel_fails_the_check(backend, label, tmp_path):
    with planted(backend, label), pytest.raises(Fault, match=f"on {backend}: .*output differs"):
        check(*with_every_family(), backend, tmp_path)


@pytest.mark.parametrize("fault", ["does not compile", "declines"])
def test_a_kernel_that_leaves_its_work_to_the_host_fails_the_check(fault, tmp_path):
    """A declined call is met in the check on untuned shapes, or else when it is run."""
    caught = pytest.raises(Fault, match=fault.replace("declines", "declined"))
    with planted("tvm", "product", fault), caught:
        check(*with_every_family(), "tvm", tmp_path)
