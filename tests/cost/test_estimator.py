import math

import numpy as np
import pytest

import collage
from collage.cost import AnalyticEstimator, Candidate, MockEstimator, Seconds
from collage.plan.target import Target
from tests.search import tiny


def seconds(estimator, text, names, backend="npu"):
    [(_, cost)] = estimator.estimate([Candidate(tiny.region(tiny.graph(text), names), backend)])
    return cost.value


def test_mock_costs_are_a_geometric_series():
    assert seconds(MockEstimator({"npu": 2}), tiny.CHAIN, "abc") == pytest.approx(5.42)


@pytest.mark.parametrize(
    ("gflops", "gbytes", "backend", "expected"),
    [
        (1e-6, 1e3, "npu", 2.1 + 0.5),  # 2,100 operations
        (1e3, 1e-6, "npu", 1.2 + 0.5),  # three tensors of 400 bytes cross the border
        (1e3, 1e-6, "kernel", 1.2 + 0.25),
    ],
)
def test_analytic_takes_the_longer_of_computing_and_moving(gflops, gbytes, backend, expected):
    target = Target(threads=1, gflops=gflops, gbytes_per_second=gbytes)
    estimator = AnalyticEstimator(target, frozenset({"kernel"}), 0.25, 0.5)
    assert seconds(estimator, "a=MatMul(x,y) b=Relu(a)", "ab", backend) == pytest.approx(expected)


@pytest.fixture
def partition(tmp_path):
    target = tmp_path / "target.toml"
    target.write_text(tiny.target_text({"name": "npu", "ops": ["Relu"]}, {"name": "ort"}))
    model, _ = tiny.model_of(tiny.CHAIN)
    return lambda **keywords: collage.partition(model, target=target, cache=tmp_path, **keywords)


def test_a_machine_that_is_not_at_hand_is_priced_analytically(partition):
    assert partition().search.estimator == "analytic"


def test_a_users_estimator_decides_and_is_cached_if_it_has_a_key(partition):
    estimator = tiny.Priced(lambda c: Seconds(np.float32(5 if c.on_host else 1)))
    estimator.cache_key = "mine"
    first = partition(estimator=estimator)
    estimator.asked.clear()
    second = partition(estimator=estimator)
    assert [region.backend for region in first.regions] == ["npu"]
    assert (first.estimated_cost, first.search.measured) == (1, 1)
    assert (second.regions, second.search.measured, estimator.asked) == (first.regions, 0, [])


def test_what_an_estimator_leaves_out_is_unknown(partition):
    class Silent:
        def estimate(self, candidates):
            return []

    plan = partition(estimator=Silent())
    assert ([region.backend for region in plan.regions], plan.estimated_cost) == (["ort"], None)


@pytest.mark.parametrize("cost", [1.0, None, Seconds(math.nan), Seconds(-1), Seconds(math.inf)])
def test_a_cost_that_is_none_is_refused_and_not_cached(partition, cost):
    estimator = tiny.Priced(lambda _: cost)
    estimator.cache_key = "mine"
    with pytest.raises(collage.InputError, match="The estimator priced"):
        partition(estimator=estimator)
    estimator.price = lambda _: Seconds(1)
    assert partition(estimator=estimator).estimated_cost == 1
