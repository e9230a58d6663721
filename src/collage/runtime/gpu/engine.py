"""A loaded GPU step. Each set of input shapes has one CUDA graph, and a call replays it."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import DeviceError
from collage.runtime.feeds import shape_text
from collage.runtime.gpu.device import Graph, Memory, Pinned, this_device
from collage.runtime.gpu.lane import Lane
from collage.runtime.gpu.launchers import LAUNCHERS
from collage.runtime.gpu.schedule import (
    ARENA,
    FLAG,
    WEIGHTS,
    Compiled,
    Schedule,
    beside,
    contents_of,
)
from collage.runtime.gpu.transfers import Download, Upload


class Engine:
    """Calls take turns, as they share the arena."""

    def __init__(self, path: Path, threads: int) -> None:
        compiled, self._device = Compiled.read(path), this_device()
        if compiled.arch != self._device.arch:
            raise DeviceError(
                f"it was built for a GPU of compute capability {compiled.arch / 10}, "
                f"and the {self._device.name} has {self._device.arch / 10}"
            )
        self._lane = lane = Lane(partial(beside, path))
        self.stream, self._turn = lane.stream, threading.Lock()
        try:
            self._load(compiled.schedules, beside(path, "data"))
        except MemoryError:
            raise DeviceError(f"the {self._device.name} has too little free memory") from None

    def _load(self, schedules: Sequence[Schedule], weights: Path) -> None:
        stream, stored = self.stream, np.fromfile(weights, np.uint8)
        arena = Memory(max(schedule.arena for schedule in schedules))
        self._memories: dict[str, Memory | Pinned] = {
            ARENA: arena,
            WEIGHTS: Memory(stored.size),
            FLAG: (flag := Pinned(1)),
        }
        self._flag = np.asarray(flag)
        stream.spoil(arena)
        stream.upload(self._memories[WEIGHTS].address, stored.ctypes.data, stored.size)
        self.graphs = self._captured(schedules)
        self._are_compiled_in = [bool(port.contents) for port in schedules[0].inputs]
        self._ports = {
            tuple((port.shape, port.contents) for port in schedule.inputs): (
                {
                    i: Upload(port, arena.address, stream)
                    for i, port in enumerate(schedule.inputs)
                    if not port.contents
                },
                graph,
                [Download(port, arena.address, stream) for port in schedule.outputs],
            )
            for schedule, graph in zip(schedules, self.graphs, strict=True)
        }

    def _captured(self, schedules: Sequence[Schedule]) -> list[Graph]:
        self._work = [
            [
                partial(
                    LAUNCHERS[launch.launcher](self._lane, launch.config, launch.binary),
                    {
                        name: self._memories[memory].address + offset
                        for name, (memory, offset) in launch.operands.items()
                    },
                )
                for launch in schedule.launches
            ]
            for schedule in schedules
        ]
        for work in self._work:  # Libraries set themselves up in a first call.
            for enqueue in work:
                enqueue()
        self.stream.wait()
        return list(map(self.stream.capture, self._work))

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(inputs, self._are_compiled_in, strict=True)
        key = tuple((x.shape, contents_of(x) if is_known else "") for x, is_known in pairs)
        if key not in self._ports:
            shapes = ", ".join(shape_text(array.shape) for array in inputs)
            raise ValueError(f"the GPU has no code for {shapes}: optimise with such --inputs too")
        uploads, graph, downloads = self._ports[key]
        with self._turn:
            self._device.use()
            self._flag[0] = 0
            try:
                for position, upload in uploads.items():
                    upload.start(inputs[position])
                self.stream.replay(graph)
                outputs = [download.start() for download in downloads]
            finally:
                self.stream.wait()
            if self._flag[0]:
                raise ValueError("the GPU declines huge values, NaN, and indices out of range")
        return outputs
