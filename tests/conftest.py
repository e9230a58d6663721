import pytest
from hypothesis import HealthCheck, Phase, settings

import collage  # noqa: F401  (turns the engines' telemetry off before a test imports them)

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
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLLAGE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
