"""The result of a race between a bundle and the single engines, as a plan stores it."""

from dataclasses import dataclass, field, replace
from typing import Any

from collage.cost.timing import Ratio
from collage.plan.accuracy import Score
from collage.plan.decode import decoded
from collage.workers.crowding import CROWDED

BUNDLE = "bundle"
_BUSY = 0.1  # The host is this far from itself only on a busy machine.


@dataclass(frozen=True)
class Entry:
    name: str
    seconds: float | None = None  # for one pass over the samples
    error: float | None = None  # None also where it is infinite
    problem: str | None = None  # why it does not count
    speedup: Ratio | None = None  # of the bundle over it


@dataclass(frozen=True)
class Comparison:
    engines: list[Entry]  # each alone
    bundle: Entry
    rival: str  # the fastest engine that counts
    speedup: Ratio  # of the bundle over the rival
    noise: Ratio  # of the host against itself
    rounds: int
    error_limit: float
    error_rule: str  # "tolerance", "noise" or "budget"
    crowding: float = 0.0  # the share of the needed cores that other programs took
    mixes: list[Entry] = field(default_factory=list)  # those that were built and not kept
    host_error: float = 0.0  # of the host against itself, when its rounding is disturbed
    scores: tuple[Score, ...] = ()  # of a bundle that an accuracy budget judges

    @property
    def amplifies_rounding(self) -> bool:
        """Whether other inputs may differ by about `host_error`, however close the samples are."""
        return self.error_rule == "noise" or self.host_error > self.error_limit / 3

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Comparison":
        comparison: Comparison = decoded(Comparison, fields, "race")
        return comparison

    def pace(self, engine: str) -> float:
        """An engine's speed over the host's, which is the first."""
        host, (own,) = self.engines[0], (entry for entry in self.engines if entry.name == engine)
        assert host.seconds and own.seconds
        return host.seconds / own.seconds

    def with_engines_of(self, earlier: "Comparison") -> "Comparison":
        """For a race against the host alone. The others keep their pace, and its uncertainty."""
        host, own = self.engines[0], self.speedup

        def carried(entry: Entry) -> Entry:
            if entry.seconds is None or host.seconds is None:
                return entry
            pace, (low, high) = earlier.pace(entry.name), _spread(entry.speedup)
            speedup = Ratio(own.value / pace, own.low / pace * low, own.high / pace * high)
            return replace(entry, seconds=host.seconds / pace, speedup=speedup)

        engines = [host, *map(carried, earlier.engines[1:])]
        speedup = next(entry.speedup for entry in engines if entry.name == earlier.rival)
        return replace(self, engines=engines, rival=earlier.rival, speedup=speedup or own)

    @property
    def is_busy(self) -> bool:
        return self.crowding > CROWDED or (
            not 1 - _BUSY < self.noise.value < 1 + _BUSY or self.noise.high > 1.5 * self.noise.low
        )


def _spread(ratio: Ratio | None) -> tuple[float, float]:
    """The ends of its interval, as multiples of its value."""
    return (ratio.low / ratio.value, ratio.high / ratio.value) if ratio else (1, 1)
