from types import SimpleNamespace

import pytest

from collage.confirm.decide import LEG_SECONDS, contested, leader, settle, wins
from collage.confirm.race import TWIN, Times


def times_of(twin=1.0, crowding=0.0, **plans):
    count = len(next(iter(plans.values())))
    return Times({"ort": [1.0] * count, TWIN: [twin] * count, **plans}, crowding)


@pytest.mark.parametrize(
    ("seconds", "twin", "has_won"),
    [([0.9] * 7, 1.0, True), ([0.9] * 7, 0.8, False), ([0.9] * 5 + [1.2] * 2, 1.0, False)],
)
def test_a_mix_must_win_beyond_the_noise(seconds, twin, has_won):
    assert wins(times_of(twin, mix=seconds), "mix") == has_won


@pytest.mark.parametrize(
    ("plans", "racing_on"),
    [
        ({"a": [0.8] * 5}, []),
        ({"a": [1.1] * 5}, []),
        ({"a": [0.8] * 4 + [1.2]}, ["a"]),
        ({"a": [1.1] * 4 + [0.8]}, ["a"]),
        ({"a": [0.8] * 5, "b": [0.95] * 5}, []),
        ({"a": [0.8] * 5, "b": [0.82] * 4 + [0.7]}, ["a", "b"]),
    ],
)
def test_the_race_goes_on_while_it_could_change_the_verdict(plans, racing_on):
    assert contested(times_of(**plans), dict.fromkeys(plans, 1.0)) == racing_on


def test_without_breaking_ties_a_plan_must_still_beat_the_host():
    plans, tie = {"a": 1.0, "b": 1.0}, times_of(a=[0.8] * 5, b=[0.82] * 4 + [0.7])
    assert contested(tie, plans, breaks_ties=False) == []
    assert contested(times_of(a=[0.8] * 4 + [1.2]), {"a": 1.0}, breaks_ties=False) == ["a"]


def test_a_handicap_must_be_made_up_for():
    times = times_of(exact=[0.8] * 5, noisy=[0.78] * 5)
    assert leader(times, {"exact": 1.0, "noisy": 1.08}) == "exact"


def settled(first, legs, budget):
    runner, legs = SimpleNamespace(seconds_left=budget), iter(legs)

    def race(seconds, among=(), decides=False):
        runner.seconds_left -= seconds
        return next(legs)

    judge, racing = SimpleNamespace(problems={}), SimpleNamespace(run=race, rival=lambda _: "ort")
    return settle(judge, racing, runner, first, {"mix": 1.0}, breaks_ties=True)


NOISY = [0.8, 1.3] * 5 + [1.05]


def test_one_noisy_leg_does_not_decide():
    times, is_settled = settled(times_of(mix=NOISY), [times_of(mix=[0.8] * 11)] * 9, budget=200)
    assert is_settled and wins(times, "mix")


def test_an_open_question_is_raced_until_the_budget_is_spent():
    times, is_settled = settled(times_of(mix=NOISY), [times_of(mix=NOISY)] * 9, 4 * LEG_SECONDS)
    assert not is_settled and times.legs > 3


def test_a_crowded_leg_is_void_once_the_machine_is_quiet():
    quiet = times_of(mix=[0.8] * 7)
    assert settled(times_of(crowding=0.5, mix=NOISY), [quiet] * 2, budget=200) == (quiet, True)
