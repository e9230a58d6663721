from types import SimpleNamespace

import pytest

from collage.workers import timer
from collage.workers.timer import Timer, Timing


class Machine:
    """Another program takes one of two cores until a given time. A job takes 2 s."""

    def __init__(self, busy_until):
        self.now, self.busy_until = 0.0, busy_until

    def call_within(self, patience, watched):
        _, threads, _ = watched.args
        crowding, self.now = 0.5 * (self.now < self.busy_until), self.now + 2
        return Timing(None, 2.0, threads, crowding)


@pytest.mark.parametrize(
    ("busy_until", "budget", "threads", "is_fair", "latest"),
    [(0, 300, 2, True, 2), (60, 300, 2, True, 64), (999, 300, 1, False, 96), (9, 30, 1, False, 4)],
)
def test_a_crowded_timing_is_taken_again_when_quiet_or_else_on_the_free_cores(
    busy_until, budget, threads, is_fair, latest, monkeypatch
):
    machine = Machine(busy_until)
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=lambda: machine.now))
    clock = Timer(machine, 2, budget, print)
    timing = clock.fairly(print, 60)
    assert (timing.threads, clock.was_crowded) == (threads, not is_fair)
    assert machine.now <= latest
