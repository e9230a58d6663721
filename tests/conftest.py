import pytest
from hypothesis import HealthCheck, Phase, settings

import collage  # noqa: F401  (turns the engines' telemetry off before a test imports them)
from tests import tools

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
    """The developer's own cache and oneDNN would change the plans."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLLAGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DNNLROOT", str(tmp_path_factory.mktemp("no-onednn")))
        yield


@pytest.fixture(scope="module")
def onednn():
    """Only the tests that ask for it have the dnnl backend, so the others need not measure it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DNNLROOT", str(tools.conda_file("lib/libdnnl.so.3").parents[1]))
        yield
