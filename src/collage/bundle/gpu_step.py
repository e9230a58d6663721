"""Compiles neighbouring regions of the GPU's backends into one step of the GPU engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from collage.backends.backend import Backends
from collage.backends.gpu import GpuBackend
from collage.bundle.gpu_schedule import WeightFile, linked
from collage.bundle.gpu_template import write_template
from collage.gpu.compilers import with_compiled
from collage.gpu.recipe import Source
from collage.gpu.shapes import at_each_shape
from collage.graph.merge import united
from collage.plan.candidate import Candidate
from collage.runtime.gpu.schedule import LOADER, WEIGHTS, Compiled, beside
from collage.runtime.manifest import Step


def write_gpu_step(
    candidates: Sequence[Candidate], backends: Backends, binaries: Mapping[str, bytes], path: Path
) -> Step:
    """The candidates are in an order that can run. What `binaries` lacks is compiled here."""
    whole, first = united([c.region for c in candidates]), backends[candidates[0].backend]
    assert isinstance(first, GpuBackend)
    inputs, outputs = ([value.name for value in side] for side in (whole.inputs, whole.outputs))
    at_shapes = [linked(region, candidates, backends) for region in at_each_shape(whole)]
    with beside(path, "data").open("wb") as file:
        weights = WeightFile(file, WEIGHTS, {})
        schedules = [own.schedule(inputs, outputs, weights, first.arch) for own in at_shapes]
    sources = (source for own in at_shapes for source in own.sources)
    for name, binary in with_compiled(binaries, sources, first.arch).items():
        beside(path, name).write_bytes(binary)
    template = write_template(whole, candidates, weights.addresses, path)
    Compiled(first.arch, schedules, template).write(path)
    return Step("gpu", path.name, inputs, outputs, LOADER)


def sources_alone(candidate: Candidate, backends: Backends) -> list[Source]:
    """Those of a step that has just this candidate."""
    regions = at_each_shape(candidate.region)
    return [source for own in regions for source in linked(own, [candidate], backends).sources]
