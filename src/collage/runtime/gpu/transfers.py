"""Moves arrays between the host and the arena, through pinned memory."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.plan.machine import usable_cpus
from collage.runtime.gpu.device import Pinned, Stream
from collage.runtime.gpu.schedule import Port

_PIECE_BYTES = 2 << 20
_MOST_COPIERS = 4  # One thread copies at a fraction of the bus's rate.
_MOST_LENT = 4  # buffers of one output. Pinned memory is scarce, so further results are copied.


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cpus(), _MOST_COPIERS), "collage-upload")


def _size(port: Port) -> int:
    return math.prod(port.shape) * np.dtype(port.dtype).itemsize


class Upload:
    def __init__(self, port: Port, arena: int, stream: Stream) -> None:
        self._to, self._stream, self._staged = arena + port.offset, stream, Pinned(_size(port))
        self._elements = np.asarray(self._staged).view(port.dtype)
        self._step = _PIECE_BYTES // self._elements.itemsize

    def start(self, array: NDArray[Any]) -> None:
        """A large array goes in pieces, each of which travels while the next are staged."""
        staged, elements, step = self._elements, array.reshape(-1), self._step

        def stage(first: int) -> int:
            staged[first : first + step] = elements[first : first + step]
            return first

        starts = range(0, staged.size, step)
        for first in (_copiers().map if starts[1:] else map)(stage, starts):
            offset, size = first * staged.itemsize, min(step, staged.size - first) * staged.itemsize
            self._stream.upload(self._to + offset, self._staged.address + offset, size)


class _Loan:
    """Owns an array's memory for as long as any view of that array lives."""

    def __init__(self, pinned: Pinned) -> None:
        self.pinned, self.__array_interface__ = pinned, pinned.__array_interface__


class Download:
    """Results are handed out in the memory that they arrive in, which then returns for reuse."""

    def __init__(self, port: Port, arena: int, stream: Stream) -> None:
        self._port, self._source, self._stream = port, arena + port.offset, stream
        self._size, self._unmade = _size(port), _MOST_LENT
        self._free: list[Pinned] = []

    def start(self) -> NDArray[Any]:
        """The array is filled once the stream has finished."""
        if not self._free and self._unmade:
            self._free.append(Pinned(self._size))
            self._unmade -= 1
        if self._free:
            loan = _Loan(self._free.pop())
            weakref.finalize(loan, self._free.append, loan.pinned).atexit = False
            array, address = np.asarray(loan), loan.pinned.address
        else:
            array = np.empty(self._size, np.uint8)
            address = array.ctypes.data
        self._stream.download(address, self._source, self._size)
        return array.view(self._port.dtype).reshape(self._port.shape)
