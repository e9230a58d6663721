"""Notices other programs' steady load, which a race of the host against itself cannot show."""

import os
import time
from collections.abc import Callable
from pathlib import Path

CROWDED = 0.2  # Other programs take this share of the cores only on a busy machine.
_WORKING = (0, 1, 2, 5, 6, 7)  # of a CPU's counters: user, nice, system, irq, softirq, steal
_SHORTEST = 1.0  # seconds; the counters are too coarse for less


def watch_crowding(threads: int, counters: Path = Path("/proc/stat")) -> Callable[[], float]:
    """A function for the share of `threads` cores that others have taken since. 0 if unknown."""
    can_see = hasattr(os, "sched_getaffinity") and counters.exists()
    if not can_see or os.environ.get("COLLAGE_IGNORE_LOAD") == "1":
        return lambda: 0.0
    cpus = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    needed = min(threads, len(cpus))

    def seconds_of_others() -> float:
        rows = (line.split() for line in counters.read_text().splitlines())
        ticks = sum(int(row[1 + i]) for row in rows if row[0] in cpus for i in _WORKING)
        own = os.times()  # A linker or a converter that this process ran is no other program.
        helpers = own.children_user + own.children_system
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time() - helpers

    start, before = time.monotonic(), seconds_of_others()

    def crowding() -> float:
        taken = (seconds_of_others() - before) / max(time.monotonic() - start, _SHORTEST)
        return min(max(1 - (len(cpus) - taken) / needed, 0.0), 1.0)

    return crowding
