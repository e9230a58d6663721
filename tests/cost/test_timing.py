import pytest

from collage.cost.timing import Ratio, paired_ratio, race


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [(5, Ratio(3, 1, 5)), (9, Ratio(5, 2, 8)), (25, Ratio(13, 8, 18))],
)
def test_the_interval_is_the_sign_tests(rounds, expected):
    assert paired_ratio(range(rounds, 0, -1), [1] * rounds) == expected


def test_a_slow_spell_that_hits_both_sides_cancels():
    assert paired_ratio([2, 2, 8, 8, 2], [1, 1, 4, 4, 1]) == Ratio(2, 2, 2)


def test_each_contender_runs_each_sample_in_each_round():
    seen = {"a": set(), "b": set()}
    contenders = {name: lambda feeds, name=name: seen[name].add(feeds["x"]) for name in seen}
    times = race(contenders, [{"x": 1}, {"x": 2}], seconds=0, least_rounds=4)
    assert {name: len(rounds) for name, rounds in times.items()} == {"a": 4, "b": 4}
    assert seen == {"a": {1, 2}, "b": {1, 2}}
