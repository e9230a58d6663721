"""Runs regions that OpenVINO has compiled."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from collage.runtime.guard import require_ordinary

GUARD = "collage/guard"  # names a last output, which says whether the others hold

# The kinds of compiled layer whose result is empty if an operand is.
_PASS_EMPTY = frozenset(
    {"Broadcast", "Concatenation", "Convert", "Eltwise", "Gather", "Output", "Reorder", "Reshape"}
    | {"Split", "StridedSlice", "Transpose"}
)

# The bindings set up their tables of types with the first array that goes in and the first that
# comes out. Two threads that get there at once deadlock on the interpreter's lock, so do it now.
openvino.Tensor(np.zeros(1, np.float32), shared_memory=True).data.copy()


def configuration(threads: int, precision: str = "f32") -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,  # Otherwise it picks bf16 or fp16 where it can.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,  # The cores are shared with the host's threads.
    }


def load(
    path: Path, threads: int, precision: str = "f32"
) -> Callable[[Sequence[Any]], Sequence[Any]]:
    with _MODELS_LOCK:
        blob = openvino.Tensor(np.fromfile(path, np.uint8), shared_memory=True)
        _MODELS.add(model := _Model(blob, configuration(threads, precision)))
    return model.run


load_bfloat16 = partial(load, precision="bf16")


class _Model:
    """Calls take turns, as they would inside OpenVINO, where all requests share one graph."""

    def __init__(self, blob: Any, settings: dict[str, Any]) -> None:
        self.lock = threading.Lock()
        self._blob, self._settings = blob, settings  # The graph reads its weights from the blob.
        self._takes_empty: dict[frozenset[int], bool] = {}
        self._import()

    def _import(self) -> None:
        compiled = _imported(self._blob, self._settings)
        self._is_guarded = GUARD in compiled.outputs[-1].get_names()
        self._compiled, self._request = compiled, compiled.create_infer_request()

    def unload(self) -> None:
        """Give up the graph and its threads. The next call imports the model again."""
        self._compiled = self._request = None

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        require_ordinary("OpenVINO", inputs, masks=True)
        # NumPy has two types for int64, and OpenVINO refuses the one that the host returns.
        arrays = [np.require(x, requirements=("C", "A", "W")).view(x.dtype.str) for x in inputs]
        with self.lock:
            outputs = self._infer(arrays)
        if self._is_guarded and not outputs.pop():
            raise ValueError(
                "OpenVINO declines a NaN, an overflow, an empty tensor or an index out of range"
            )
        require_ordinary("OpenVINO", outputs, masks=True)
        return outputs

    def _infer(self, arrays: Sequence[Any]) -> list[Any]:
        if self._request is None:
            self._import()
        if empty := frozenset(position for position, x in enumerate(arrays) if not x.size):
            if empty not in self._takes_empty:
                self._takes_empty[empty] = _only_moves(self._compiled.get_runtime_model(), empty)
            if not self._takes_empty[empty]:
                raise ValueError("OpenVINO declines to compute with an empty tensor")
        try:
            self._request.infer(arrays, share_inputs=True, share_outputs=True)
        except RuntimeError as error:
            # The graph is left with the shapes of two calls, and would get later ones wrong.
            self.unload()
            raise error.with_traceback(None) from None  # Its frames would keep the request alive.
        return [tensor.data.copy() for tensor in self._request.output_tensors]


def _imported(blob: Any, settings: dict[str, Any]) -> Any:
    """With one stream of one thread, OpenVINO swallows errors and leaves the last call's outputs.

    With no stream it also runs on the caller's thread alone, and raises.
    """
    core = openvino.Core()
    if settings["INFERENCE_NUM_THREADS"] > 1:
        compiled = core.import_model(blob, "CPU", settings)
        if compiled.get_property("INFERENCE_NUM_THREADS") > 1:  # It takes no more than there are.
            return compiled
    return core.import_model(blob, "CPU", settings | {"NUM_STREAMS": 0})


def _only_moves(network: Any, positions: frozenset[int]) -> bool:
    """Whether these empty inputs are merely appended to, as a decoder's first cache is.

    OpenVINO skips a layer that has an empty operand, which leaves the last call's result.
    """
    parameters = network.get_parameters()
    empty = {parameters[position].get_name() for position in positions}
    for node in network.get_ordered_ops():
        kind = node.get_rt_info()["layerType"].astype(str)
        operands = [x.get_node().get_name() in empty for x in node.input_values()]
        if not any(operands) or kind == "ShapeOf":
            continue
        if kind not in _PASS_EMPTY:
            return False
        if kind != "Concatenation" or all(operands):
            empty.add(node.get_name())
    return True


_MODELS: weakref.WeakSet[_Model] = weakref.WeakSet()
_MODELS_LOCK = threading.Lock()
_PAUSED: list[_Model] = []


def _before_fork() -> None:
    """A child would wait for threads that it does not have, so end them all first."""
    _MODELS_LOCK.acquire()
    core = openvino.Core()
    core.set_property({"FORCE_TBB_TERMINATE": True})  # It acts when the last core goes.
    for model in _MODELS:
        model.lock.acquire()
        _PAUSED.append(model)
        model.unload()


def _after_fork() -> None:
    while _PAUSED:
        _PAUSED.pop().lock.release()
    _MODELS_LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
