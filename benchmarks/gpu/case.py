"""One model at one batch and precision, in a process of its own.

All cases compile side by side. They take turns for whatever is timed, while the others wait.
"""

import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu import models, peers, plans
from collage.backends.registry import installed_backends, with_backends
from collage.bundle.steps import Toolchain, write_steps
from collage.cost.runner import open_runner
from collage.graph.graph import Graph
from collage.graph.prepare import open_model, prepare
from collage.plan.candidate import Candidate
from collage.plan.target import Target
from collage.runtime.gpu.engine import Engine

_ROUNDS, _TURN_SECONDS, _LEAST_CALLS = 15, 0.01, 3


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str  # "fp32" or "fp16"


def measure(case: Case, folder: Path, together: Any, turn: Any) -> dict[str, Any]:
    """`together` is a barrier, and `turn` a lock."""
    feeds, unseen = (models.sample(case.model, case.batch, seed) for seed in range(2))
    is_half = case.precision == "fp16"
    contenders = peers.contenders(case.model, feeds, is_half=is_half)
    expected = peers.reference(case.model, unseen)
    found = installed_backends(Target())[0]
    target = with_backends(
        Target(), [b.name for b in found if b.kind == "gpu" and not b.unavailable()]
    )
    with (
        tempfile.TemporaryDirectory() as name,
        open_runner(target, Path(name), folder / "cache", None, time.monotonic() + 3600) as runner,
    ):
        model = open_model(folder / f"{case.model}.onnx", Path(name))
        graph = prepare(model, [feeds], threads=2, freeze=True, rewrite=True)
        together.wait()
        with turn:
            costs = plans.prices(graph, feeds, runner)
        together.wait()
        covers = plans.covers(graph, costs, "fp16" * is_half, runner)
        for label, cover in covers.items():
            contenders[label] = _loaded(graph, cover, runner.compile(cover)[0], Path(name, label))
    together.wait()
    with turn:
        errors = {
            label: _error(own.on_arrays(unseen), expected) for label, own in contenders.items()
        }
        return {
            "errors": errors,
            "on_gpu": _race({label: own.on_gpu for label, own in contenders.items()}),
            "on_arrays": _race(
                {label: partial(own.on_arrays, unseen) for label, own in contenders.items()}
            ),
            "regions": Counter(candidate.backend for candidate in covers[plans.MIX]),
        }


def _loaded(
    graph: Graph, cover: Sequence[Candidate], toolchain: Toolchain, folder: Path
) -> peers.Contender:
    folder.mkdir()
    (step,) = write_steps(graph, cover, toolchain, folder)
    engine = Engine(folder / step.file, 1)
    return peers.Contender(
        partial(engine.stream.replay, *engine.graphs),
        lambda feeds: engine([feeds[name] for name in step.inputs])[0],
    )


def _error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _race(runs: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Seconds for a call in each round. Calls are queued back to back, which hides Python."""

    def seconds(run: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    calls = {
        name: max(round(_TURN_SECONDS / seconds(run, 2)), _LEAST_CALLS)
        for name, run in runs.items()
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(_ROUNDS):
        for name in shuffler.sample(list(runs), len(runs)):
            seconds(runs[name], 1)
            times[name].append(seconds(runs[name], calls[name]))
    return times
