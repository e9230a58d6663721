"""Times nodes where they stand, from the host's profile of the whole model.

Nodes timed alone do not add up: the host fuses them, changes their layout and keeps its caches
warm. So the fused nodes' times are traced back to the model's nodes, and a kernel is timed inside
the model, in turns with the plain model. These functions run in a worker.
"""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from collage.bundle.host_step import NAME_END, write_optimized
from collage.bundle.kernel_node import kernel_name
from collage.bundle.layouts import is_own_reorder
from collage.bundle.steps import Toolchain, write_steps
from collage.cost.profiler import node_seconds, profiled_session, timing_options
from collage.cost.timing import one_pass, weight_of
from collage.graph.custom_ops import custom_ops_in
from collage.graph.extract import whole_model
from collage.graph.fused import with_layers_apart
from collage.graph.graph import Graph, Node
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS, Kind, kind_of, operations
from collage.plan.candidate import Candidate
from collage.runtime import ort
from collage.runtime.ort import Feeds

Times = NDArray[np.float64]

_SECONDS = 1.2  # of rounds, where that gives more than the least number
_ROUNDS = range(3, 26)
_BETWEEN_LAYERS = [
    "AveragePool",
    "Concat",
    "DepthToSpace",
    "GlobalAveragePool",
    "GroupNormalization",
    "InstanceNormalization",
    "MaxPool",
    "Pad",
    "ReduceMean",
    "Resize",
    "Slice",
]


@dataclass(frozen=True)
class _Profile:
    times: Times  # [round][node of the graph]
    groups: list[list[int]]  # the nodes that ran as one


def profile_host(graph: Graph, samples: Sequence[Feeds], threads: int) -> list[float]:
    """Each node's share of the seconds that the host takes for the samples."""
    path = _optimized(graph)
    plain = ort.open_session(path, timing_options(threads), custom_ops_in(graph.folder))
    profiled = _Profiled(path, threads, None)
    totals = _take_turns([plain, profiled.session], samples)[0]
    times = np.median(profiled.finish(graph, [], samples).times, axis=0)
    # Profiling slows the model a little, so only the proportions are its.
    return list(map(float, times * np.median(totals) / max(times.sum(), 1e-9)))


def profile_kernels(
    graph: Graph,
    kernels: Sequence[Candidate],
    toolchain: Toolchain,
    samples: Sequence[Feeds],
    threads: int,
) -> list[list[float]]:
    """For each kernel and round: its time, as a share of the plain model's in that round."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (step,) = write_steps(graph, kernels, toolchain, folder)
        sides = [
            _Profiled(_optimized(graph), threads, None),
            _Profiled(folder / step.file, threads, folder / str(step.library)),
        ]
        _take_turns([side.session for side in sides], samples)
        regions = [candidate.region for candidate in kernels]
        before = sides[0].finish(graph, [], samples)
        replacing = [candidate.region for candidate in kernels if not candidate.bodies]
        after = sides[1].finish(graph, replacing, samples)
    replaced = {index for region in regions for index in region.indices}
    fused_with = {index: group for group in before.groups for index in group}
    shares = []
    for region in regions:
        # Nodes that the host had fused with the kernel's may now cost more. That is its doing.
        orphans = {other for index in region.indices for other in fused_with.get(index, ())}
        light = [i for i in orphans - replaced if kind_of(graph.nodes[i]) is not Kind.ANCHOR]
        harm = np.maximum(0, (after.times[:, light] - before.times[:, light]).sum(axis=1))
        own = after.times[:, list(region.indices)].sum(axis=1)
        shares.append(((own + harm) / np.maximum(before.times.sum(axis=1), 1e-9)).tolist())
    return shares


def _optimized(graph: Graph) -> Path:
    path = graph.folder / f"optimized-{graph.sha256}.onnx"  # Bodies share their model's folder.
    if not path.exists():
        write_optimized(with_layers_apart(whole_model(graph)), graph.folder, path)
    return path


def _take_turns(sessions: Sequence[ort.HostSession], samples: Sequence[Feeds]) -> Times:
    """The seconds of each session in each round, after one round to warm up."""
    times: list[list[float]] = []
    end = math.inf
    while len(times) <= _ROUNDS.start or (len(times) < _ROUNDS.stop and time.monotonic() < end):
        times.append([one_pass(partial(session.run, None), samples) for session in sessions])
        end = min(end, time.monotonic() + _SECONDS)
    return np.array(times[1:]).T


class _Profiled:
    """A profiled session of a model that the host has optimised and saved."""

    def __init__(self, path: Path, threads: int, library: Path | None) -> None:
        model = onnx.load(path, load_external_data=False)
        self._nodes = [
            (node.name, list(node.input), list(node.output)) for node in model.graph.node
        ]
        self._ops, self._threads = [node.op_type for node in model.graph.node], threads
        self.session = profiled_session(model, path.parent, timing_options(threads, library))

    def finish(self, graph: Graph, kernels: Sequence[Region], samples: Sequence[Feeds]) -> _Profile:
        durations = node_seconds(self.session, self._threads)
        count, counts = len(samples), list(map(weight_of, samples))
        rounds = max(map(len, durations.values()), default=2 * count) // count - 1
        times = np.zeros((rounds, len(graph.nodes)))
        groups = self._origins(graph, kernels)
        for position, indices in enumerate(groups):
            if indices and position in durations:
                seconds = np.reshape(durations[position], (-1, count))[1:] @ counts
                weights = np.array([operations(graph.nodes[index]) + 1 for index in indices])
                times[:, indices] += np.outer(seconds, weights / weights.sum())
        return _Profile(times, groups)

    def _origins(self, graph: Graph, kernels: Sequence[Region]) -> list[list[int]]:
        """For each node that the host runs, the graph's nodes that it stands for."""
        by_name = {kernel_name(region): list(region.indices) for region in kernels}
        taken = {index for indices in by_name.values() for index in indices}
        origins = []
        for name, _, outputs in self._nodes:
            # A fused node keeps its last output, or is named after one of its nodes or values.
            values = [*outputs, name.partition(NAME_END)[0], name.rpartition("_nchwc")[0]]
            pending = [graph.producers[value].index for value in values if value in graph.producers]
            own = list(by_name.get(name, ()))
            while pending:
                if (index := pending.pop()) not in taken:
                    taken.add(index)
                    own.append(index)
                    pending += graph.predecessors[index]
            origins.append(own)
        # What the host has added, such as a reorder, counts with the kernel or reader it serves.
        # But a node that could work in blocks pays for leaving them, as it has the choice.
        producers = {
            name: position for position, node in enumerate(self._nodes) for name in node[2]
        }
        readers: dict[str, list[int]] = {}

        def has_the_choice(group: list[int]) -> bool:
            nodes = [graph.nodes[index] for index in group]
            is_layer = group in by_name.values() and any(node.op == "Conv" for node in nodes)
            return is_layer or all(map(_may_be_blocked, nodes))

        for position, (own_name, inputs, outputs) in reversed(list(enumerate(self._nodes))):
            if is_own_reorder(own_name):  # The search prices these.
                continue
            sources = [self._nodes[producers[name]][0] for name in inputs if name in producers]
            before = [origins[producers[name]] for name in inputs if name in producers]
            behind = [readers.get(name, []) for name in outputs]
            if behind and not (origins[position] or self._ops[position].startswith("Reorder")):
                origins[position] = _taken_from_the_front(graph, behind[0])
            plain = {"ReorderInput": before, "ReorderOutput": behind}.get(self._ops[position], [])
            choices = [
                origins[position],
                *(own for own in plain if has_the_choice(own)),
                *(by_name.get(source) for source in sources),
                *behind,
                *before,
            ]
            origins[position] = next(filter(None, choices), [])
            readers |= dict.fromkeys(inputs, origins[position])
        return origins


def _taken_from_the_front(graph: Graph, group: list[int]) -> list[int]:
    """A fused activation may keep no name at all, and its nodes then count with the next layer."""
    layers = [index for index in group if graph.nodes[index].op in MULTIPLY_ACCUMULATE_OPS]
    front = [index for index in group if index < min(layers, default=0)]
    group[:] = [index for index in group if index not in front]
    return front


def _may_be_blocked(node: Node) -> bool:
    is_image = len(node.outputs[0].shape or ()) == 4
    return is_image and (node.op in _BETWEEN_LAYERS or kind_of(node) <= Kind.BROADCAST)
