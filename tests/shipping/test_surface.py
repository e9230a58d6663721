"""Every released function, class, argument, command and flag is still there."""

from pathlib import Path

import pytest

from tests.shipping.surface import surface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("surface-*.txt"))
NO_LONGER_NEEDED = {"collage optimize needs argument -o"}  # A store takes no -o.


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_surface_is_a_subset_of_todays(release):
    assert sorted(set(release.read_text().splitlines()) - set(surface()) - NO_LONGER_NEEDED) == []


def test_optimize_needs_nothing_new():
    assert "collage optimize needs argument" in set(surface())
