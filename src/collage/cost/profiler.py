"""Reads each node's time from the host's profiler, less the microseconds that profiling adds.

Those are several times what a small node really takes, and a model may have thousands of them.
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

from collage.graph.host import host_session
from collage.runtime import ort

_PROBES, _RUNS = 100, 10  # nodes that do next to nothing, and calls of them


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
    least, added = _idle_node(threads)
    return {
        position: [max(seconds - added, least) for seconds in calls]
        for position, calls in _as_profiled(session).items()
    }


def _as_profiled(session: ort.HostSession) -> dict[int, list[float]]:
    path, durations = Path(session.end_profiling()), defaultdict(list)
    for event in json.loads(path.read_bytes().decode(errors="replace"), strict=False):
        if found := re.fullmatch(r"collage(\d+)_kernel_time", event["name"]):
            durations[int(found[1])].append((event["dur"] + 0.5) * 1e-6)  # It rounds down.
    path.unlink()
    return durations


@cache
def _idle_node(threads: int) -> tuple[float, float]:
    """The seconds that one takes, and how many more the profiler reports."""
    nodes = [helper.make_node("Neg", [f"x{i}"], [f"x{i + 1}"]) for i in range(_PROBES)]
    first, last = (
        helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, [None]) for i in (0, _PROBES)
    )
    graph, feeds = helper.make_graph(nodes, "idle", [first], [last]), {"x0": np.ones(1, "f4")}
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    with tempfile.TemporaryDirectory() as name:
        plain = host_session(model, Path(name), timing_options(threads))
        profiled = profiled_session(model, Path(name), timing_options(threads))
        real, _ = (
            min(timeit.repeat(partial(session.run, None, feeds), number=1, repeat=_RUNS)) / _PROBES
            for session in (plain, profiled)
        )
        reported = float(np.mean(list(_as_profiled(profiled).values()), axis=0).min())
    return real, max(reported - real, 0.0)
