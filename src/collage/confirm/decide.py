"""Races until it is settled which plan to keep, or the budget is spent."""

import time
from collections.abc import Mapping

from collage.confirm.judge import Judge
from collage.confirm.race import Times
from collage.confirm.racing import Racing
from collage.cost.runner import Runner
from collage.plan.target import HOST
from collage.workers.crowding import CROWDED

LEG_SECONDS = 12.0
_LEAST_GAIN = 1.01
_WORTH_RACING_FOR = 1.03  # a gain over the host
_TIE = 1.04  # between two plans
_TIE_BREAK_LEGS = 4
_SESSION_LUCK = 0.05  # Two sessions of one file differ by where their weights lie in memory.

Handicaps = Mapping[str, float]  # by plan: how much faster than the others it must be


def wins(times: Times, name: str) -> bool:
    """Whether it beats the host beyond the noise."""
    speedup, noise = times.speedup(name, over=HOST), times.noise.value
    return speedup.low > 1 and speedup.value > max(_LEAST_GAIN, noise, 1 / noise)


def leader(times: Times, plans: Handicaps) -> str:
    """The host, where there is no plan."""
    merits = {name: times.speedup(name, over=HOST).value / plans[name] for name in plans}
    return max(merits, key=merits.__getitem__, default=HOST)


def contested(times: Times, plans: Handicaps, *, breaks_ties: bool = True) -> list[str]:
    """The plans between which, or about which, another leg could change the verdict."""
    doubt = _SESSION_LUCK / times.legs**2
    hopeful = {
        name: handicap
        for name, handicap in plans.items()
        if wins(times, name) or times.speedup(name, over=HOST).high + doubt > _WORTH_RACING_FOR
    }
    if not hopeful:
        return []
    best = leader(times, hopeful)
    close = [
        name
        for name in hopeful
        if name != best
        and times.speedup(name, over=best).high * plans[best] / plans[name] + doubt > _TIE
    ]
    has_won = wins(times, best) and times.speedup(best, over=HOST).low > 1 + doubt
    is_tied = breaks_ties and close and times.legs < _TIE_BREAK_LEGS
    return [] if has_won and not is_tied else [best, *close]


def settle(
    judge: Judge,
    racing: Racing,
    runner: Runner,
    times: Times,
    plans: Handicaps,
    *,
    breaks_ties: bool,
) -> tuple[Times, bool]:
    """Further legs after the first, in which only those stay that matter. Also whether it ended."""
    longest = LEG_SECONDS
    while True:
        # One that has left the race cannot return: its rounds would pair with the wrong ones.
        rounds = len(times.rounds[HOST])
        remaining = [name for name, own in times.rounds.items() if len(own) == rounds]
        standing = {name: plans[name] for name in plans if name not in judge.problems}
        undecided = contested(times, standing, breaks_ties=breaks_ties)
        if not (among := [name for name in undecided if name in remaining]):
            return times, True
        if runner.seconds_left < 1.5 * longest:
            return times, False
        among += [name for name in [racing.rival(times)] if name in remaining]
        start = time.monotonic()
        leg = racing.run(LEG_SECONDS, among, decides=True)
        longest = time.monotonic() - start
        if _conditions(leg) == _conditions(times):
            times = times.then(leg)
        elif _conditions(leg) == (False, 0):  # It has become quiet, so what went before is void.
            times = racing.run(LEG_SECONDS, decides=True)


def _conditions(times: Times) -> tuple[bool, int]:
    return times.crowding > CROWDED, times.threads
