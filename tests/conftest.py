from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings

import collage  # noqa: F401  (turns the engines' telemetry off before a test imports them)
from collage.workers.local import Workers
from tests import strict, tools

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],  # Shrinking would compile hundreds of kernels.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_environment(tmp_path_factory):
    """The developer's own cache and oneDNN, and other tests' load, would change the plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLLAGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DNNLROOT", str(tmp_path_factory.mktemp("no-onednn")))
        patch.setenv("COLLAGE_IGNORE_LOAD", "1")
        yield


@pytest.fixture(autouse=True, scope="session")
def faults_are_errors():
    fallbacks = ("This call ran on plain ONNX Runtime", "The bundle")
    with pytest.MonkeyPatch.context() as patch:
        strict.watch(patch)
        # For the programs that tests start. Those for this one are in pyproject.toml.
        filters = (f"error:{start}:RuntimeWarning" for start in fallbacks)
        patch.setenv("PYTHONWARNINGS", ",".join(filters))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with ExitStack() as stack:
        for marker in item.iter_markers("expects_fault"):
            stack.enter_context(strict.expecting(*marker.args))
        return (yield)


@pytest.fixture(scope="module")
def onednn():
    """Only the tests that ask for it have the dnnl backend, so the others need not measure it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DNNLROOT", str(tools.conda_file("lib/libdnnl.so.3").parents[1]))
        yield


@pytest.fixture(scope="module")
def lasting_workers(tmp_path_factory):
    """Starting a worker takes longer than a small model does."""
    workers = Workers(tmp_path_factory.mktemp("workers"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "close", lambda: None)
        patch.setattr("collage.cost.runner.Workers", lambda folder, count: workers)
        yield
    workers.close()
