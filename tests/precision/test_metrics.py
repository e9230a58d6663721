import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collage.precision.metrics import METRICS, WORST
from tests.nets import noise


def log_softmax(x):
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def by_definition(name, actual, expected):
    a, e = (np.concatenate(x).astype("d") for x in (actual, expected))
    return {
        "error": np.sqrt(np.mean((a - e) ** 2) / np.mean(e**2)),
        "cosine": np.mean(
            (a * e).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(e, axis=-1)
        ),
        "top1": np.mean(a.argmax(-1) == e.argmax(-1)),
        "kl": np.mean((np.exp(log_softmax(e)) * (log_softmax(e) - log_softmax(a))).sum(-1)),
    }[name]


def judged(name, actual, expected):
    return METRICS[name].judge(list(map(METRICS[name].compare, actual, expected)))


@pytest.mark.parametrize("name", METRICS)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.sampled_from([1e-4, 0.03, 1.0]))
def test_a_score_is_what_its_definition_says(name, lengths, scale):
    expected = [3 * noise(n, 2, 11, seed=i) for i, n in enumerate(lengths)]
    actual = [x + np.float32(scale) * noise(*x.shape, seed=99) for x in expected]
    loss, bound = judged(name, actual, expected)
    wanted = METRICS[name].loss(by_definition(name, actual, expected))
    assert loss == pytest.approx(wanted, rel=5e-3, abs=1e-15)
    assert bound >= loss


@pytest.mark.parametrize("name", METRICS)
def test_the_bound_holds_for_other_samples_and_is_not_idle(name):
    def batch(seed):
        random = np.random.default_rng(seed)
        expected = 3 * random.standard_normal((12, 40, 10))
        sizes = 0.1 * np.exp(0.3 * random.standard_normal((12, 1, 1)))
        return judged(name, expected + sizes * random.standard_normal(expected.shape), expected)

    losses, bounds = np.transpose([batch(seed) for seed in range(100)])
    assert np.mean(losses[1:] <= bounds[:-1]) >= 0.95
    assert np.median(bounds) < 2.2 * losses.mean()


@pytest.mark.parametrize("name", METRICS)
def test_masks_must_stay_and_then_count_for_nothing(name):
    expected = noise(4, 9)
    actual = expected + noise(4, 9, seed=1) / 10
    plain = judged(name, [actual], [expected])
    masked, wanted = (
        np.pad(x, [(0, 0), (0, 1)], constant_values=-np.inf) for x in (actual, expected)
    )
    assert judged(name, [masked], [wanted]) == pytest.approx(plain, rel=1e-4)
    for wrong in (np.nan_to_num(masked, neginf=-5), masked[:, 1:], masked * np.nan):
        assert judged(name, [wrong], [wanted]) == (WORST, WORST)


@pytest.mark.parametrize("name", METRICS)
def test_equal_outputs_lose_nothing_even_if_they_are_zero_or_empty(name):
    outputs = [np.zeros((3, 4), "f"), np.zeros((0, 4), "f"), noise(2, 4)]
    assert judged(name, outputs, outputs) == (0, 0)
