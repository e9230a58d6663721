"""Jobs that the nodes' workers import."""

import os
import time
from typing import NamedTuple


class Stay(NamedTuple):
    start: float
    end: float
    node: int  # its station's process


def occupy():
    start = time.monotonic()
    time.sleep(1)
    return Stay(start, time.monotonic(), os.getppid())


def read_at_second_try(path, started):
    if not started.exists():
        started.touch()
        time.sleep(600)
    return path.read_text()
