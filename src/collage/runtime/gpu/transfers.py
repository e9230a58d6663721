"""Moves arrays between the host and the arena, through pinned memory that all shapes share."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.plan.machine import usable_cpus
from collage.runtime.gpu.device import Pinned, Stream
from collage.runtime.gpu.schedule import Port, repeats_along

_PIECE_BYTES = 2 << 20
_MOST_COPIERS = 4  # One thread copies at a fraction of the bus's rate.
_MOST_LENT = 4  # buffers of one output. Pinned memory is scarce, so further results are copied.


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cpus(), _MOST_COPIERS), "collage-upload")


def _with_room(size: int) -> Pinned:
    return Pinned(1 << size.bit_length())


class Upload:
    """Of one input."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._staged = stream, np.empty(0, np.uint8)

    def start(self, array: NDArray[Any], port: Port, arena: int) -> None:
        """A large array goes in pieces, each of which travels while the next are staged."""
        if not all(repeats_along(array, axis) for axis in port.uniform_axes):
            raise ValueError("the GPU has no code for a mask that differs so from the samples'")
        data = np.ascontiguousarray(array, port.dtype).reshape(-1).view(np.uint8)
        if data.size > self._staged.size:
            self._staged = np.asarray(pinned := _with_room(data.size))
            self._address = pinned.address
        staged, starts = self._staged[: data.size], range(0, data.size, _PIECE_BYTES)

        def stage(first: int) -> int:
            staged[first : first + _PIECE_BYTES] = data[first : first + _PIECE_BYTES]
            return first

        for first in (_copiers().map if starts[1:] else map)(stage, starts):
            size = min(_PIECE_BYTES, data.size - first)
            self._stream.upload(arena + port.offset + first, self._address + first, size)


class _Loan:
    """Owns an array's memory for as long as any view of that array lives."""

    def __init__(self, pinned: Pinned, port: Port) -> None:
        self.pinned = pinned
        form = {"shape": port.shape, "typestr": np.dtype(port.dtype).str}
        self.__array_interface__ = pinned.__array_interface__ | form


class Download:
    """Of one output. A result is handed out in the memory that it arrives in, until it is freed."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._unmade = stream, _MOST_LENT
        self._free: list[Pinned] = []

    def start(self, port: Port, arena: int) -> NDArray[Any]:
        """The array is filled once the stream has finished."""
        size = math.prod(port.shape) * np.dtype(port.dtype).itemsize
        if pinned := self._buffer(size):
            loan = _Loan(pinned, port)
            weakref.finalize(loan, self._free.append, pinned).atexit = False
            array, address = np.asarray(loan), pinned.address
        else:
            array = np.empty(port.shape, port.dtype)
            address = array.ctypes.data
        self._stream.download(address, arena + port.offset, size)
        return array

    def _buffer(self, size: int) -> Pinned | None:
        if self._free:
            return pinned if (pinned := self._free.pop()).size >= size else _with_room(size)
        self._unmade -= 1
        return _with_room(size) if self._unmade >= 0 else None
