import os
import random
from types import SimpleNamespace

import pytest

from collage.cli.main import main
from collage.confirm import racing
from collage.confirm.decide import wins
from collage.confirm.race import TWIN, Times, combined, heats_of, run_race
from collage.confirm.racing import Racing
from collage.cost import timing
from collage.cost.runner import Runner
from collage.workers import crowding
from tests.nets import Net, noise


class MoodyMachine:
    """A clock on which calls jitter, and have slow spells of 2x that last for about a second."""

    def __init__(self, seed):
        self.now, self.is_slow, self.random = 0.0, False, random.Random(seed)
        self.monotonic = self.perf_counter = lambda: self.now
        self.process_time, self.sleep = lambda: 0.0, lambda seconds: None

    def contender(self, name, seconds):
        def run(feeds):
            self.is_slow ^= self.random.random() < seconds
            self.now += seconds * (1 + self.is_slow) * self.random.uniform(1, 1.3)

        return SimpleNamespace(name=name, load=lambda threads: run)


@pytest.mark.parametrize(("seconds", "victories"), [(0.105, 0), (0.07, 40)])
def test_slow_spells_make_no_false_winner_and_hide_no_true_one(seconds, victories, monkeypatch):
    found = 0
    for machine in map(MoodyMachine, range(40)):
        monkeypatch.setattr(timing, "time", machine)
        contenders = [machine.contender("ort", 0.1), machine.contender("mix", seconds)]
        found += wins(run_race(contenders, [{}], threads=1, seconds=50), "mix")
    assert found == victories


@pytest.mark.parametrize(
    ("threads", "others", "share"), [(4, 0, 0), (2, 2, 0), (4, 1, 0.25), (2, 3, 0.5), (9, 2, 0.5)]
)
def test_crowding_is_what_others_take_of_the_needed_cores(
    threads, others, share, tmp_path, monkeypatch
):
    now, counters = 0, tmp_path / "stat"

    def count(seconds):  # of work on each core; the last two are not ours
        ticks = round(seconds * os.sysconf("SC_CLK_TCK"))
        rows = (f"cpu{n} {ticks} 0 0 {ticks} 0 0 0 0 0 0\n" for n in ("", *range(6)))
        counters.write_text("".join(rows) + "ctxt 1\n")

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.delenv("COLLAGE_IGNORE_LOAD")
    clock = SimpleNamespace(monotonic=lambda: now, process_time=lambda: now)
    monkeypatch.setattr(crowding, "time", clock)
    count(0)
    watch = crowding.watch_crowding(threads, counters)
    now = 8
    count((1 + others) * now / 4)
    assert watch() == share


@pytest.fixture
def optimize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net = Net()
    model = net.model(net.Tanh(net.input("x", noise(4, 512))))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "t.toml").write_text('[[backend]]\nname = "openvino"\nmock_cost = 0.1')

    def run():
        line = "optimize m.onnx -o bundle --target t.toml --estimator mock --cache cache --budget 1"
        assert main(line.split()) == 0
        return capsys.readouterr().out

    return run


def test_a_crowded_race_warns_and_is_not_remembered(optimize, monkeypatch):
    paces = [0.4, 1.2]

    def race(self, seconds, decides):
        return Times({"ort": [1.0] * 7, TWIN: [1.0] * 7, "plan 1": [paces.pop(0)] * 7}, 0.5)

    monkeypatch.setattr(Racing, "run", race)
    for winner in ("openvino", "ort"):
        printed = optimize()
        assert "the machine was busy" in printed and f"Share of time: {winner} 100%" in printed


@pytest.mark.parametrize(
    ("gigabytes", "heats"),
    [
        ([0.1] * 6, [[0, 1, 2, 3, 4, 5]]),
        ([0.6, 0.6, 0.6, 1.05, 0.6], [[0, 1, 2], [0, 3, 4]]),
        ([4, 4, 4, 7, 20], [[0, 1], [0, 2], [0, 3], [0, 4]]),
        ([4], [[0]]),
    ],
)
def test_contenders_share_a_heat_while_they_fit_in_memory(gigabytes, heats):
    contenders = [
        SimpleNamespace(number=number, size=lambda size=size: size * 1e9)
        for number, size in enumerate(gigabytes)
    ]
    assert [[one.number for one in heat] for heat in heats_of(contenders)] == heats


def pairs(contenders):
    return [[contenders[0], one] for one in contenders[1:]]


def test_a_large_models_contenders_race_in_heats(optimize, monkeypatch):
    heats = []
    monkeypatch.setattr(racing, "heats_of", pairs)
    monkeypatch.setattr(racing, "combined", lambda raced: heats.extend(raced) or combined(raced))
    monkeypatch.setattr(Runner, "seconds_left", -3600)  # Such a model overruns its budget.
    optimize()
    raced = [set(heat.rounds) - {TWIN} for heat in heats]
    assert raced == [{"ort", "openvino"}, {"ort", "plan 1"}]


def test_heats_at_different_paces_are_comparable():
    first = Times({"ort": [2, 2, 4], TWIN: [2, 2, 4], "a": [1, 1, 2]}, 0.3)
    second = Times({"ort": [8, 16], TWIN: [8, 12], "b": [2, 4]})
    rounds = {"ort": [2, 2], TWIN: [2, 1.5], "a": [1, 1], "b": [0.5, 0.5]}
    assert combined([first, second]) == Times(rounds, 0.3)
