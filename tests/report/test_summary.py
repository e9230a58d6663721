from dataclasses import replace

import pytest

from collage.confirm.comparison import Entry
from collage.cost.timing import Ratio
from collage.report.summary import EXEC, of_race
from collage.report.text import percent
from tests.report.plans import RACE, against_host, plan_for


@pytest.fixture(scope="module")
def plans():
    whole = plan_for("a=Tanh(x)")
    return {
        "mix": plan_for(),
        "host": plan_for(pin={"*": "ort"}),
        "engine": replace(whole, survey=replace(whole.survey, kinds={"slow": "engine"})),
    }


def rivalled(value, low, high):
    """The bundle beats the host, but `slow` is the fastest engine."""
    speedup = Ratio(value, low, high)
    engines = [RACE.engines[0], replace(RACE.engines[1], speedup=speedup)]
    return replace(RACE, engines=engines, rival="slow", speedup=speedup)


BUSY = {"crowding": 0.5}


@pytest.mark.parametrize(
    ("race", "kind", "speed", "step"),
    [
        (RACE, "mix", "is 1.25x as fast as ONNX Runtime, the fastest single", "collage.load"),
        (against_host(1.02, 0.95, 1.1), "mix", "not measurably faster", "Only a new search"),
        (against_host(1.02, 0.95, 1.1), "mix", "0.95-1.10, which includes 1", "collage optimize"),
        (against_host(0.8, 0.7, 0.9), "mix", "is slower than ONNX Runtime", "Only a new search"),
        (against_host(1.05, 1.01, 1.1), "host", "alone, so it is no faster.", "gains nothing"),
        (rivalled(0.8, 0.7, 0.9), "mix", "It is slower than slow", "no gain over slow"),
        (rivalled(1.0, 0.9, 1.1), "mix", "1.25x as fast as ONNX Runtime (", "collage.load"),
        (rivalled(0.97, 0.96, 0.99), "engine", "is slow alone. It is 1.25x", "collage.load"),
        (against_host(1, 1, 1, **BUSY), "host", "busy", "`collage optimize` again when"),
        (replace(RACE, **BUSY), "mix", "busy", "`. Run `collage optimize` again when"),
    ],
)
def test_it_says_how_much_faster_and_what_to_do(plans, race, kind, speed, step):
    summary = of_race(race, plans[kind])
    assert speed in summary.speed and step in summary.next
    assert "collage bench" not in summary.next  # It cannot change a plan.


def test_a_store_is_served_by_exec(plans):
    step = of_race(RACE, plans["mix"], usage=EXEC).next
    assert "collage exec" in step and "collage.load" not in step


def test_bench_is_advised_only_to_repeat_a_busy_bench(plans):
    busy = replace(RACE, **BUSY)
    assert "`collage bench` again" in of_race(busy, plans["mix"], is_rerun=True).next
    assert "bench" not in of_race(busy, plans["host"], is_rerun=True).next
    assert "bench" not in of_race(against_host(0.8, 0.7, 0.9), None, is_rerun=True).next


@pytest.mark.parametrize(
    ("error", "fields", "words", "noise"),
    [
        (0.0, {}, "They equal", None),
        (2e-6, {"host_error": 1e-6}, "They match", None),
        (2e-7, {"host_error": 0.06}, "the error is 2.0e-07", "6e-02"),
        (0.05, {"error_rule": "noise", "error_limit": 0.12}, "They differ", "4e-02"),
        (0.05, {"error_rule": "noise"}, "do not match", None),
        (None, {}, "do not match", None),
    ],
)
def test_it_says_whether_the_answers_match(error, fields, words, noise):
    summary = of_race(replace(RACE, bundle=Entry("bundle", 0.04, error), **fields), None)
    assert words in summary.answers and ("amplifies" in summary.answers) == bool(noise)
    assert not noise or f"on other inputs they may differ by about {noise}" in summary.answers
    assert ("collage.load" in summary.next) == (words != "do not match")


def test_only_nothing_and_all_are_0_and_100_percent():
    shares = 0, 0.003, 0.5, 0.997, 1
    assert list(map(percent, shares)) == ["0%", "<1%", "50%", ">99%", "100%"]
