"""Times launches on the GPU as they would run in a model. This runs in a worker.

They are replayed back to back in one CUDA graph. Each repeat has weights of its own, which come
from memory as a model's do, while its inputs are in the cache. All numbers are random.
"""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from collage.errors import DeviceError
from collage.gpu.trial import Trial
from collage.runtime.gpu.device import Enqueue, Memory
from collage.runtime.gpu.lane import Lane
from collage.runtime.gpu.launchers import LAUNCHERS
from collage.runtime.gpu.schedule import FLAG

_ROUNDS = 5
_CACHE_BYTES = 128 << 20  # more than any L2
_RANDOM_ELEMENTS = 1 << 20


def seconds_of(trials: Sequence[Trial], binaries: Mapping[str, bytes]) -> list[float | str]:
    """For each trial its time, or why a library refuses it. A fault of the GPU raises."""
    with tempfile.TemporaryDirectory() as folder:
        for name, binary in binaries.items():
            Path(folder, name).write_bytes(binary)
        lane = Lane(partial(Path, folder))
        sizes: dict[str, int] = defaultdict(int)
        for _, buffer, pool, offset in (own for trial in trials for own in trial.placed()):
            sizes[pool] = max(sizes[pool], offset + buffer.bytes)
        pools = {dtype: _filled(lane, dtype, size) for dtype, size in sizes.items()}
        spoiler = Memory(_CACHE_BYTES)
        return [_timed(lane, trial, pools, spoiler) for trial in trials]


def _filled(lane: Lane, dtype: str, size: int) -> Memory:
    """Whole numbers are zero, which is a valid index."""
    memory, stream = Memory(size), lane.stream
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, _RANDOM_ELEMENTS).astype(dtype)
    stream.upload(memory.address, noise.ctypes.data, done := min(noise.nbytes, size))
    while done < size:
        stream.copy(memory.address + done, memory.address, min(done, size - done))
        done *= 2
    stream.wait()
    return memory


def _timed(lane: Lane, trial: Trial, pools: Mapping[str, Memory], spoiler: Memory) -> float | str:
    at = {
        (repeat, own): pools[pool].address + offset for repeat, own, pool, offset in trial.placed()
    }
    stream = lane.stream
    try:
        launchers = [
            LAUNCHERS[own.launcher](lane, own.config, own.binary) for own in trial.launches
        ]
        work: list[Enqueue] = [
            partial(
                launcher,
                {
                    name: at[repeat, buffer] + offset
                    for name, (buffer, offset) in own.operands.items()
                }
                | {FLAG: spoiler.address},
            )
            for repeat in range(trial.repeats)
            for launcher, own in zip(launchers, trial.launches, strict=True)
        ]
        for enqueue in work[: len(launchers)]:
            enqueue()
        stream.wait()
        graph = stream.capture(work)
    except (DeviceError, MemoryError) as refusal:
        stream.wait()
        return str(refusal)
    rounds = []
    for _ in range(_ROUNDS):
        stream.spoil(spoiler)  # It empties the cache, and hides the time that the launch takes.
        rounds.append(stream.seconds_of(partial(stream.replay, graph)))
    return median(rounds) / trial.repeats
