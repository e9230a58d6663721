"""A loaded GPU step. Each set of input shapes has one CUDA graph, and a call replays it."""

import pkgutil
import tempfile
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from collage.errors import DeviceError, summary
from collage.runtime.feeds import shape_text
from collage.runtime.gpu.device import Graph, Memory, Pinned, this_device
from collage.runtime.gpu.lane import Lane
from collage.runtime.gpu.launchers import LAUNCHERS
from collage.runtime.gpu.schedule import (
    ARENA,
    FLAG,
    MORE_WEIGHTS,
    SPECIALISER,
    WEIGHTS,
    Compiled,
    Schedule,
    beside,
    contents_of,
)
from collage.runtime.gpu.transfers import Download, Upload

# Compiling takes longer than many calls on the host. So once this many shapes have come, a further
# one must come twice.
_COMPILED_AT_SIGHT = 32
_MOST_SHAPES, _MOST_REMEMBERED = 1024, 1 << 14


@dataclass(frozen=True)
class _Loaded:
    schedule: Schedule
    graph: Graph
    arena: Memory
    keeps: object  # what the graph refers to


class Engine:
    """Calls take turns, as they share the arena."""

    def __init__(self, path: Path, threads: int) -> None:
        compiled, self._device = Compiled.read(path), this_device()
        if compiled.arch != self._device.arch:
            raise DeviceError(
                f"it was built for a GPU of compute capability {compiled.arch / 10}, "
                f"and the {self._device.name} has {self._device.arch / 10}"
            )
        self._lane, self._threads = Lane(partial(beside, path)), threads
        self.stream, self._turn = self._lane.stream, threading.Lock()
        self._compiling = threading.Lock()  # Calls of known shapes go on meanwhile.
        self._template = compiled.template
        self._model = beside(path, "onnx").read_bytes() if compiled.template else b""
        self._loaded: dict[Hashable, _Loaded] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._refusals: dict[Hashable, str] = {}
        first = compiled.schedules[0]
        self._are_compiled_in = [bool(port.contents) for port in first.inputs]
        self._uploads = [Upload(self.stream) for _ in first.inputs]
        self._downloads = [Download(self.stream) for _ in first.outputs]
        try:
            self._arena = Memory(max(schedule.arena for schedule in compiled.schedules))
            self._weights, self._flag = self._uploaded(beside(path, "data")), Pinned(1)
            for schedule in compiled.schedules:
                self._load(schedule)
        except MemoryError:
            raise DeviceError(f"the {self._device.name} has too little free memory") from None
        self._is_declined = np.asarray(self._flag)

    @property
    def graphs(self) -> list[Graph]:
        return [own.graph for own in self._loaded.values()]

    def _uploaded(self, path: Path) -> Memory:
        memory = Memory((stored := np.fromfile(path, np.uint8)).size)
        self.stream.upload(memory.address, stored.ctypes.data, stored.size)
        self.stream.wait()
        return memory

    def _load(self, schedule: Schedule, **more: Memory) -> None:
        if schedule.arena > self._arena.size:  # The graphs so far keep the old one.
            self._arena = Memory(max(schedule.arena, 2 * self._arena.size))
        memories = {ARENA: self._arena, WEIGHTS: self._weights, **more}
        starts = {name: own.address for name, own in memories.items()} | {FLAG: self._flag.address}
        work = [
            partial(
                LAUNCHERS[launch.launcher](self._lane, launch.config, launch.binary),
                {name: starts[memory] + at for name, (memory, at) in launch.operands.items()},
            )
            for launch in schedule.launches
        ]
        self.stream.spoil(self._arena)
        for enqueue in work:  # Libraries set themselves up in a first call.
            enqueue()
        self.stream.wait()
        key = tuple((port.shape, port.contents) for port in schedule.inputs)
        keeps = work, more, self._lane.workspace
        self._loaded[key] = _Loaded(schedule, self.stream.capture(work), self._arena, keeps)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(inputs, self._are_compiled_in, strict=True)
        key = tuple((x.shape, contents_of(x) if is_known else "") for x, is_known in pairs)
        if key not in self._loaded:
            with self._compiling:
                if key not in self._loaded and (reason := self._specialise(key, inputs)):
                    shapes = ", ".join(shape_text(array.shape) for array in inputs)
                    raise ValueError(f"the GPU has no code for {shapes}, as {reason}")
        loaded = self._loaded[key]
        schedule, arena = loaded.schedule, loaded.arena.address
        with self._turn:
            self._device.use()
            self._is_declined[0] = 0
            try:
                for upload, port, array in zip(self._uploads, schedule.inputs, inputs, strict=True):
                    if not port.contents:
                        upload.start(array, port, arena)
                self.stream.replay(loaded.graph)
                ports = zip(self._downloads, schedule.outputs, strict=True)
                outputs = [download.start(port, arena) for download, port in ports]
            finally:
                self.stream.wait()
            if self._is_declined[0]:
                raise ValueError("the GPU declines huge values, NaN, and indices out of range")
        return outputs

    def _specialise(self, key: Hashable, inputs: Sequence[Any]) -> str | None:
        """Compile and load a graph for new shapes, or say why not."""
        if len(self._sightings) == _MOST_REMEMBERED:
            self._sightings, self._refusals = Counter(), {}
        self._sightings[key] += 1
        if self._template is None or len(self._loaded) == _MOST_SHAPES:
            return "it takes no further shapes"
        if len(self._loaded) >= _COMPILED_AT_SIGHT and self._sightings[key] == 1:
            return "it waits for that shape to come again"
        if key not in self._refusals:
            try:
                self._compile(inputs)
            except ImportError as error:
                self._refusals[key] = f"{error.name} is missing: install collage-onnx[gpu]"
            except (DeviceError, MemoryError) as error:
                self._refusals[key] = summary(error)
        return self._refusals.get(key)

    def _compile(self, inputs: Sequence[Any]) -> None:
        specialise, lane = pkgutil.resolve_name(SPECIALISER), self._lane
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "step")
            schedule = specialise(
                self._template, self._model, inputs, lane.loaded, path, self._threads
            )
            with self._turn:
                self._device.use()
                lane.binary_path = partial(beside, path)
                self._load(schedule, **{MORE_WEIGHTS: self._uploaded(beside(path, "data"))})
