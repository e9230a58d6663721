"""Runs timings on a machine that others may be using.

Threads that wait for a core wait for each other too, and engines suffer unequally from that. So a
timing that was crowded is taken again: once the machine is quiet, or else on the free cores.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from collage.workers.cluster.cluster import Cluster
from collage.workers.crowding import CROWDED, watch_crowding
from collage.workers.local import Workers

T = TypeVar("T")

_ATTEMPTS = 3
_LOOK_SECONDS = 2.0
_NEEDED_SECONDS = 120.0  # of a budget; half of the rest may go on waiting
_LONGEST_WAIT = 120.0


@dataclass(frozen=True)
class Timing(Generic[T]):
    result: T
    seconds: float  # that the job took
    threads: int
    crowding: float  # the share of the target's cores that other programs took


class Timer:
    """A job is a function of the number of threads, and runs in a worker."""

    def __init__(
        self,
        workers: Workers | Cluster,
        threads: int,
        deadline: float,
        progress: Callable[[str], None],
    ) -> None:
        self._workers, self._threads, self._progress = workers, threads, progress
        self._deadline = deadline
        self._may_wait = min((deadline - time.monotonic() - _NEEDED_SECONDS) / 2, _LONGEST_WAIT)
        self._crowding = 0.0  # when last seen
        self.was_crowded = False  # for a timing that had to be used all the same

    def once(self, job: Callable[[int], T], patience: float, threads: int = 0) -> Timing[T]:
        """On the target's threads unless told, however busy the machine is."""
        watched = partial(_watched, job, threads or self._threads, self._threads)
        timing: Timing[T] = self._workers.call_within(patience, watched)
        self._crowding = timing.crowding
        return timing

    def fairly(self, job: Callable[[int], T], patience: float) -> Timing[T]:
        for _ in range(1 if self.was_crowded else _ATTEMPTS):  # Repeats have not helped before.
            timing = self.once(job, patience, self._free_threads)
            if self.is_fair(timing):
                return timing
            self._wait_for_quiet()
            would_differ = self._crowding <= CROWDED or self._free_threads < timing.threads
            if not would_differ or time.monotonic() + 2 * timing.seconds > self._deadline:
                break
        self.was_crowded = True
        return timing

    def is_fair(self, timing: Timing[T]) -> bool:
        return timing.crowding <= CROWDED and timing.threads == self._threads

    @property
    def _free_threads(self) -> int:
        if self._crowding <= CROWDED:
            return self._threads
        return max(math.floor(self._threads * (1 - self._crowding) + 0.25), 1)

    def _wait_for_quiet(self) -> None:
        if self._crowding > CROWDED and self._may_wait > 0:
            self._progress(
                f"Other programs take {self._crowding:.0%} of the cores: "
                f"waiting up to {self._may_wait:.0f} s for them"
            )
        while self._crowding > CROWDED and min(self._may_wait, self._spare_seconds) > 0:
            self._may_wait -= self.once(_look, 60).seconds

    @property
    def _spare_seconds(self) -> float:
        return self._deadline - time.monotonic() - _NEEDED_SECONDS / 4


def _watched(job: Callable[[int], T], threads: int, wanted: int) -> Timing[T]:
    start, crowding = time.monotonic(), watch_crowding(wanted)
    result = job(threads)
    return Timing(result, time.monotonic() - start, threads, crowding())


def _look(threads: int) -> None:
    time.sleep(_LOOK_SECONDS)
