"""Compiles neighbouring regions of the GPU's backends into one step of the GPU engine."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from collage.backends.backend import Backends
from collage.backends.gpu import GpuBackend
from collage.gpu.arena import offsets_of
from collage.gpu.call import Call, Tensor, Weights
from collage.gpu.compilers import binary_name, with_compiled
from collage.gpu.linker import Bound, Linker, Place
from collage.gpu.recipe import Source
from collage.gpu.shapes import at_each_shape
from collage.graph.graph import Value
from collage.graph.merge import united
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.kernels.family import shape_of
from collage.plan.candidate import Candidate
from collage.runtime.gpu.schedule import (
    ALIGNMENT,
    ARENA,
    FLAG,
    LOADER,
    WEIGHTS,
    Address,
    Compiled,
    Launch,
    Port,
    Schedule,
    beside,
    contents_of,
)
from collage.runtime.manifest import Step


def write_gpu_step(
    candidates: Sequence[Candidate], backends: Backends, binaries: Mapping[str, bytes], path: Path
) -> Step:
    """The candidates are in an order that can run. What `binaries` lacks is compiled here."""
    whole, first = united([c.region for c in candidates]), backends[candidates[0].backend]
    assert isinstance(first, GpuBackend)
    taken, given = ([value.name for value in side] for side in (whole.inputs, whole.outputs))
    schedules, launches = [], []
    with beside(path, "data").open("wb") as file:
        weights = _WeightFile(file)
        for region in at_each_shape(whole):
            linked = _linked(region, candidates, backends)
            inputs = [region.graph.values[name] for name in taken]
            schedules.append(_schedule(linked, inputs, region.outputs, weights, first.arch))
            launches += linked.launches
    sources = (launch.recipe.source for launch in launches if launch.recipe.source)
    for name, binary in with_compiled(binaries, sources, first.arch).items():
        beside(path, name).write_bytes(binary)
    Compiled(first.arch, schedules).write(path)
    return Step("gpu", path.name, taken, given, LOADER)


def sources_alone(candidate: Candidate, backends: Backends) -> list[Source]:
    """Those of a step that has just this candidate."""
    regions = at_each_shape(candidate.region)
    launches = (own for r in regions for own in _linked(r, [candidate], backends).launches)
    return [launch.recipe.source for launch in launches if launch.recipe.source]


def calls_of(candidate: Candidate, backends: Backends, at_shape: Region) -> Sequence[Call]:
    backend = backends[candidate.backend]
    assert isinstance(backend, GpuBackend)
    return backend.calls(candidate, replace(candidate.region, graph=at_shape.graph))


class _Linked(NamedTuple):
    launches: list[Bound]
    ports: dict[Value, Place]  # of the inputs and the outputs


def _linked(region: Region, candidates: Sequence[Candidate], backends: Backends) -> _Linked:
    linker = Linker([call for own in candidates for call in calls_of(own, backends, region)])
    ports, graph = {value: linker.given(Tensor(value)) for value in region.inputs}, region.graph
    for value in region.inputs:
        readers = {graph.nodes[index].op for index in graph.readers[value.name]}
        linker.watch(Tensor(value), may_be_mask=readers.isdisjoint(MULTIPLY_ACCUMULATE_OPS))
    returned = [Tensor(value, dtype=str(value.dtype)) for value in region.outputs]
    ports |= zip(region.outputs, linker.link(returned), strict=True)
    for tensor in returned:
        linker.watch(tensor, may_be_mask=True)
    return _Linked(linker.launches, ports)


class _WeightFile:
    """Equal weights are stored once, as the schedules of several shapes often have."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[bytes, int] = {}

    def offset_of(self, weights: Weights) -> int:
        data = weights.array().tobytes()
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[key] = self._file.tell()
            self._file.writelines([data, bytes(-len(data) % ALIGNMENT)])
        return self._offsets[key]


def _schedule(
    linked: _Linked,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    weights: _WeightFile,
    arch: int,
) -> Schedule:
    offsets = offsets_of(linked.launches, [place.buffer for place in linked.ports.values()])

    def address(place: Place) -> Address:
        if place.buffer.weights:
            return Address(WEIGHTS, weights.offset_of(place.buffer.weights))
        return Address(ARENA, offsets[place.buffer] + place.offset)

    def addressed(launch: Bound) -> Launch:
        operands, recipe = (
            {name: address(own) for name, own in launch.operands.items()},
            launch.recipe,
        )
        binary = binary_name(recipe.source, arch) if recipe.source else ""
        return Launch(recipe.launcher, recipe.config, operands | {FLAG: Address(FLAG, 0)}, binary)

    def port(value: Value) -> Port:
        if value not in linked.ports:
            return Port(shape_of(value), str(value.dtype), 0, contents_of(value.array()))
        return Port(shape_of(value), str(value.dtype), address(linked.ports[value]).offset)

    size = max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)
    return Schedule(
        [*map(port, inputs)], [*map(port, outputs)], [*map(addressed, linked.launches)], size
    )
