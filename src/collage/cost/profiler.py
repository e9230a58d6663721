"""Reads each node's time from the host's profiler, less the microseconds that profiling adds.

Those are several times what a small node really takes, and they grow with its inputs.
"""

import json
import re
import tempfile
import timeit
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array

from collage.graph.host import host_session
from collage.runtime import ort

_PROBES, _RUNS = 100, 10  # nodes that do next to nothing, and calls of them
_MANY_INPUTS = 13  # as a kernel has


def timing_options(threads: int, library: Path | None = None) -> Any:
    options = ort.session_options(threads, optimize=False, library=library)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def profiled_session(model: onnx.ModelProto, folder: Path, options: Any) -> ort.HostSession:
    """Renames the model's nodes."""
    for position, node in enumerate(model.graph.node):
        node.name = f"collage{position}"
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / f"profile-{uuid4()}")
    return host_session(model, folder, options)


def node_seconds(session: ort.HostSession, threads: int) -> dict[int, list[float]]:
    """Ends the profile. For each node, by its position, the time of each call."""
    (least, for_one), (_, for_many) = (_idle_node(threads, count) for count in (1, _MANY_INPUTS))
    each = max(for_many - for_one, 0.0) / (_MANY_INPUTS - 1)
    return {
        position: [max(seconds - for_one - each * (inputs - 1), least) for seconds, inputs in calls]
        for position, calls in _as_profiled(session).items()
    }


def _as_profiled(session: ort.HostSession) -> dict[int, list[tuple[float, int]]]:
    """Each call's seconds, and the number of inputs whose shapes it has written down."""
    path, calls = Path(session.end_profiling()), defaultdict(list)
    for event in json.loads(path.read_bytes().decode(errors="replace"), strict=False):
        if found := re.fullmatch(r"collage(\d+)_kernel_time", event["name"]):
            seconds = (event["dur"] + 0.5) * 1e-6  # It rounds down.
            calls[int(found[1])].append((seconds, len(event["args"]["input_type_shape"])))
    path.unlink()
    return calls


@cache
def _idle_node(threads: int, inputs: int) -> tuple[float, float]:
    """The seconds that one takes, and how many more the profiler reports."""
    others = ["zero"] * (inputs - 1)
    nodes = [helper.make_node("Sum", [f"x{i}", *others], [f"x{i + 1}"]) for i in range(_PROBES)]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, None) for i in (0, _PROBES)
    )
    feeds = {"x0": (zero := np.zeros((1, 1, 1), np.float32))}
    graph = helper.make_graph(nodes, "idle", [first], [last], [from_array(zero, "zero")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    with tempfile.TemporaryDirectory() as name:
        plain = host_session(model, Path(name), timing_options(threads))
        profiled = profiled_session(model, Path(name), timing_options(threads))
        real, _ = (
            min(timeit.repeat(partial(session.run, None, feeds), number=1, repeat=_RUNS)) / _PROBES
            for session in (plain, profiled)
        )
        seconds = np.array(list(_as_profiled(profiled).values()))[..., 0]
    return real, max(float(seconds.mean(axis=0).min()) - real, 0.0)
