"""Runs regions that OpenVINO has compiled."""

import io
import queue
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from collage.runtime.guard import require_ordinary

GUARD = "collage/guard"  # names a last output, which says whether the others hold

# The bindings set up their tables of types with the first array that goes in and the first that
# comes out. Two threads that get there at once deadlock on the interpreter's lock, so do it now.
openvino.Tensor(np.zeros(1, np.float32), shared_memory=True).data.copy()


def configuration(threads: int) -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # Otherwise it picks bf16 or fp16 where it can.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "ENABLE_CPU_PINNING": False,  # The cores are shared with the host's threads.
    }


def load(path: Path, threads: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    blob = io.BytesIO(path.read_bytes())
    compiled = openvino.Core().import_model(blob, "CPU", configuration(threads))
    is_guarded = GUARD in compiled.outputs[-1].get_names()
    # A request owns its buffers and serves one call at a time.
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        require_ordinary("OpenVINO", inputs, masks=True)
        try:
            request = idle.get_nowait()
        except queue.Empty:
            request = compiled.create_infer_request()
        # NumPy has two types for int64, and OpenVINO refuses the one that the host returns.
        arrays = [np.require(x, requirements=("C", "A", "W")).view(x.dtype.str) for x in inputs]
        request.infer(arrays, share_inputs=True, share_outputs=True)
        outputs = [tensor.data.copy() for tensor in request.output_tensors]
        idle.put(request)
        if is_guarded and not outputs.pop():
            raise ValueError("OpenVINO declines a NaN, an overflow or an index out of range")
        require_ordinary("OpenVINO", outputs, masks=True)
        return outputs

    return run
