import numpy as np
import pytest

from benchmarks.agreement import COSINE, PEAK, SPECTRAL
from benchmarks.sections import with_section

TIME = np.arange(16_000, dtype=np.float32) / 16_000


def tone(hertz, phase=0.0):
    return [[np.sin(2 * np.pi * hertz * TIME + phase)]]


def test_the_spectral_measure_allows_another_phase_and_no_other_pitch():
    assert PEAK.between(tone(440, 1), tone(440)) > 0.9
    assert SPECTRAL.between(tone(440, 1), tone(440)) < SPECTRAL.limit(0)
    assert SPECTRAL.between(tone(445), tone(440)) > SPECTRAL.limit(0)


@pytest.mark.parametrize("measure", [PEAK, COSINE, SPECTRAL])
@pytest.mark.parametrize("found", [TIME[1:], TIME * np.nan, TIME * 0])
def test_no_measure_passes_another_shape_nan_or_silence(measure, found):
    assert measure.between([[TIME], [found]], [[TIME], [TIME]]) >= 1


def test_a_run_replaces_only_the_results_of_its_kind_of_cpu():
    page = with_section("# Results\n\n## avx512\n\nold\n\n### Part\n\nold\n", "avx2", "first")
    page = with_section(page, "avx512", "second")
    assert page == "# Results\n\n## avx2\n\nfirst\n\n## avx512\n\nsecond\n"
    assert with_section("# R\n\n## Method\n\nm\n", "amx", "a").endswith("a\n\n## Method\n\nm\n")


def test_a_run_under_budgets_keeps_the_exact_results():
    page = with_section("# R\n\n## avx2\n\na\n\n## avx512\n\nb\n", "avx2 under budgets", "c")
    assert page == "# R\n\n## avx2\n\na\n\n## avx2 under budgets\n\nc\n\n## avx512\n\nb\n"
