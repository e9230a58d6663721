"""Compiles regions into steps: engines' regions, stretches on the GPU, and host sessions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from collage.backends.backend import Backends, EngineBackend, KernelBackend, at_rung
from collage.backends.gpu import gpu_names
from collage.bundle.gpu_step import write_gpu_step
from collage.bundle.host_step import write_with_kernels
from collage.bundle.kernel_node import Linked
from collage.graph.custom_ops import copy_custom_ops
from collage.graph.extract import extract, model_of, source_model, whole_model
from collage.graph.fused import fused_again
from collage.graph.graph import Graph
from collage.graph.host import model_file
from collage.graph.merge import united
from collage.graph.order import run_order, with_the_rest
from collage.graph.region import Region
from collage.graph.weights import save_with_weights
from collage.plan.candidate import Candidate
from collage.plan.machine import fits_here
from collage.plan.target import HOST
from collage.runtime.manifest import Step

if TYPE_CHECKING:
    from collage.kernels.library import Library

MODEL = "model.onnx"


@dataclass(frozen=True)
class Toolchain:
    """The backends, and the object file of every kernel that is about to be used."""

    backends: Backends
    objects: Mapping[str, bytes]
    has_plain_paths: bool = False  # for the calls that kernels decline
    binaries: Mapping[str, bytes] = field(default_factory=dict)  # for the GPU, by name

    def link(self, folder: Path) -> Library | None:
        linkers = [b for b in self.backends.values() if isinstance(b, KernelBackend)]
        needs = [path for linker in linkers for path in linker.carry(self.objects, folder)]
        return linkers[0].link(self.objects, folder, needs) if self.objects else None


def write_steps(
    graph: Graph, placed: Sequence[Candidate], toolchain: Toolchain, folder: Path
) -> list[Step]:
    """Write the steps of disjoint regions to `folder`. The other nodes fall to the host."""
    placed = [candidate for candidate in placed if not candidate.on_host]
    library = toolchain.link(folder)
    engines = {
        position: at_rung(backend, candidate.rung)
        for position, candidate in enumerate(placed)
        if isinstance(backend := toolchain.backends[candidate.backend], EngineBackend)
    }
    gpu = gpu_names(toolchain.backends)
    # Neighbours with one key share a step. The host's regions have none.
    keys: dict[int, int | str] = {i: "gpu" for i, c in enumerate(placed) if c.backend in gpu}
    keys |= {position: position for position in engines}
    if not keys:
        model = whole_model(graph) if placed else source_model(graph)
        return [write_host_step(model, graph, placed, toolchain, library, folder / MODEL)]
    regions = with_the_rest([candidate.region for candidate in placed])
    order = run_order(regions, lambda position: position not in keys)
    steps: list[Step] = []
    for key, group in groupby(order, keys.get):
        positions = list(group)
        if isinstance(key, int):
            path = folder / f"step{len(steps)}.{placed[key].backend}"
            steps.append(write_engine_step(extract(regions[key]), graph, engines[key], path))
            continue
        if key == "gpu":
            stretch, path = [placed[i] for i in positions], folder / f"step{len(steps)}.gpu"
            steps.append(write_gpu_step(stretch, toolchain.backends, toolchain.binaries, path))
            continue
        model = extract(united([regions[position] for position in positions]))
        kernels = [placed[position] for position in positions if position < len(placed)]
        path = folder / f"step{len(steps)}.onnx"
        steps.append(write_host_step(model, graph, kernels, toolchain, library, path))
    # Outputs that no node makes are inputs or constants. The host hands out copies of them.
    if passed := [graph.values[o.name] for o in graph.outputs if o.name not in graph.producers]:
        model = model_of(Region.of(graph, ()), [v for v in passed if not v.is_constant], passed)
        steps.append(write_host_step(model, graph, [], toolchain, None, folder / "passed.onnx"))
    return steps


def write_engine_step(
    model: onnx.ModelProto, graph: Graph, backend: EngineBackend, path: Path
) -> Step:
    with model_file(model, graph.folder) as source:
        backend.compile(source, path)
    return Step(backend.name, path.name, *_names(model), loader=backend.loader)


def write_host_step(
    model: onnx.ModelProto,
    graph: Graph,
    kernels: Sequence[Candidate],
    toolchain: Toolchain,
    library: Library | None,
    path: Path,
) -> Step:
    step = Step(
        HOST, path.name, *_names(model), custom_ops=copy_custom_ops(graph.folder, path.parent)
    )
    if not kernels or library is None:
        save_with_weights(fused_again(model), graph.folder, path)
        return step
    cross_built = not fits_here(toolchain.backends[kernels[0].backend].target.isa)
    linked = Linked(library, toolchain.backends, toolchain.has_plain_paths)
    write_with_kernels(model, kernels, linked, path, optimize=not cross_built)
    needs = [path.name for path in library.needs]
    step = replace(step, library=library.path.name, needs=needs, cross_built=cross_built)
    sizes = (size for name in step.inputs for size in (graph.values[name].dims or ())[1:])
    return replace(step, open_sizes=not all(isinstance(size, int) for size in sizes))


def _names(model: onnx.ModelProto) -> tuple[list[str], list[str]]:
    return [value.name for value in model.graph.input], [value.name for value in model.graph.output]
