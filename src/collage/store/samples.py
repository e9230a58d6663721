"""A bounded, varied set of a model's inputs, and how often each shape came.

A sample's file is named by the hash of its content, and its size. The lowest hashes are kept, which
is a fair draw that needs no agreement between processes. So is the lowest of each class of sizes,
and so are some of a decoder's prompts, which are rare among its steps and have an empty past.
"""

import hashlib
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.runtime.arrays import write_arrays

MOST_SAMPLES, MOST_BYTES = 64, 512 << 20
_MOST_SHAPES = 4096  # that one process counts
_STEP = 16  # A count is written when it has grown by one part in so many.
_CALLS, _OPENING = "calls.jsonl", ".first.npz"

Arrays = Mapping[str, NDArray[Any]]


class Samples:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: set[str] = set()  # as the folder was when last seen
        self._calls: Counter[str] = Counter()
        self._written: Counter[str] = Counter()

    def add(self, arrays: Arrays) -> None:
        size = sum(array.nbytes for array in arrays.values())
        shapes = json.dumps({name: array.shape for name, array in arrays.items()}, sort_keys=True)
        self._count(shapes, size)
        if size > MOST_BYTES:
            return
        checksum = hashlib.sha256(shapes.encode())
        for _, array in sorted(arrays.items()):
            checksum.update(np.ravel(array).view(np.uint8).data)
        suffix = ".npz" if all(array.size for array in arrays.values()) else _OPENING
        name = f"{checksum.hexdigest()[:16]}-{size}{suffix}"
        if name not in self._known and name in _kept({*self._known, name}):
            self._keep(name, arrays)

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("?" * 16 + "-[0-9]*.npz"))

    def mix(self, count: int) -> list[Path]:
        """So many files at most, each of which stands for an equal part of the calls, by size."""
        files, calls = self.files(), self._calls_by_size()
        if not (files and calls):
            return files[:count]
        sizes = sorted(calls)
        totals = np.cumsum([calls[size] for size in sizes])
        uses: Counter[Path] = Counter()
        for part in np.searchsorted(totals, (np.arange(count) + 0.5) * totals[-1] / count):
            uses[min(files, key=lambda f: (abs(_size(f.name) - sizes[part]), uses[f]))] += 1
        common = math.gcd(*uses.values())
        return [file for file, times in uses.items() for _ in range(times // common)]

    def _keep(self, name: str, arrays: Arrays) -> None:
        there = {file.name for file in self.files()}
        self._known = _kept({*there, name})
        if name in self._known - there:
            descriptor, unfinished = tempfile.mkstemp(".partial", ".", self._folder)
            os.close(descriptor)
            try:
                write_arrays(Path(unfinished), arrays)
                Path(unfinished).replace(self._folder / name)
            finally:
                Path(unfinished).unlink(missing_ok=True)
        for dropped in there - self._known:
            (self._folder / dropped).unlink(missing_ok=True)

    def _count(self, shapes: str, size: int) -> None:
        """Nothing waits for the process to end, and the file grows ever more slowly."""
        if shapes not in self._calls and len(self._calls) >= _MOST_SHAPES:
            return
        self._calls[shapes] += 1
        if _STEP * (new := self._calls[shapes] - self._written[shapes]) >= self._calls[shapes]:
            self._written[shapes] += new
            with open(self._folder / _CALLS, "a", opener=partial(os.open, mode=0o600)) as file:
                file.write(f'{{"calls": {new}, "bytes": {size}, "shapes": {shapes}}}\n')

    def _calls_by_size(self) -> Counter[int]:
        calls: Counter[int] = Counter()
        with suppress(FileNotFoundError):
            for line in (self._folder / _CALLS).read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # A full disk cuts a line short.
                    record = json.loads(line)
                    calls[int(record["bytes"])] += int(record["calls"])
        return calls


def _size(name: str) -> int:
    return int(name[17:].partition(".")[0])


def _kept(names: Iterable[str]) -> set[str]:
    by_hash = sorted(names)
    firsts = {int(2 * math.log2(1 + _size(name))): name for name in reversed(by_hash)}
    openings = [name for name in by_hash if name.endswith(_OPENING)][: MOST_SAMPLES // 4]
    order = list(dict.fromkeys([*openings, *sorted(firsts.values(), key=_size), *by_hash]))[
        :MOST_SAMPLES
    ]
    totals = accumulate(map(_size, order))
    return {name for name, total in zip(order, totals, strict=True) if total <= MOST_BYTES}
