"""Runs regions that MNN has converted. All their inputs and outputs are float32."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from collage.runtime.guard import require_ordinary
from collage.workarounds import restart_mnn_threads

# Its hint WINOGRAD_MEMORY_LEVEL, at which it keeps to 2x2 tiles. Larger ones lose three digits.
_SMALL_WINOGRAD_TILES = 3, 1

_LIBC = ctypes.CDLL(None)
_LIBC.fopen.restype = ctypes.c_void_p
_STDOUT = ctypes.c_void_p.in_dll(_LIBC, "__stdoutp" if sys.platform == "darwin" else "stdout")
_NOWHERE = _LIBC.fopen(os.devnull.encode(), b"we")
_LOCK = threading.Lock()


class _ThreadPool:
    """MNN has one for the process. In a forked child it would wait for its threads for ever."""

    def __init__(self) -> None:
        self.threads = 1  # the most that a model has asked for
        self.is_inherited = False


_POOL = _ThreadPool()


def _enter_child() -> None:
    _POOL.is_inherited = _POOL.threads > 1
    _LOCK.release()


os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_enter_child
)


@contextmanager
def _turn() -> Iterator[None]:
    """All of a process's models share MNN's buffers and threads, so they take turns.

    It reports with `printf`. Only C's stream is diverted, so what Python prints still arrives.
    """
    with _LOCK:
        if _POOL.is_inherited:
            restart_mnn_threads(_POOL.threads)
            _POOL.is_inherited = False
        stdout = _STDOUT.value
        try:
            _STDOUT.value = _NOWHERE
            yield
        finally:
            _STDOUT.value = stdout


with _turn():
    import MNN


def load(path: Path, threads: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """The model's inputs and outputs have names that end in their positions."""
    with _turn():
        settings = {"backend": "CPU", "numThread": threads, "precision": "high"}
        manager = MNN.nn.create_runtime_manager((settings,))
        _POOL.threads = max(_POOL.threads, threads)
        manager.set_hint(*_SMALL_WINOGRAD_TILES)
        module = MNN.nn.load_module_from_file(str(path), [], [], runtime_manager=manager)
        names = module.get_info()
    taken, given = (
        [int(name.rpartition("/")[2]) for name in names[side]]
        for side in ("inputNames", "outputNames")
    )

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        arrays = [inputs[position] for position in taken]
        if not all(x.size for x in arrays):
            raise ValueError("MNN declines an empty tensor")
        require_ordinary("MNN", arrays)
        with _turn():
            results = module.forward([MNN.expr.const(x, x.shape, MNN.expr.NCHW) for x in arrays])
            outputs = [_negated(MNN.expr.convert(y, MNN.expr.NCHW)) for y in results]
        if len(outputs) != len(given):
            raise RuntimeError("MNN cannot run inputs of these shapes")
        require_ordinary("MNN", outputs)
        return [outputs[given.index(position)] for position in range(len(given))]

    return run


def _negated(variable: Any) -> Any:
    """A new array. What `read` gives points into the variable, and does not keep it alive."""
    view = variable.read()
    return np.negative(view, out=np.empty_like(view))
