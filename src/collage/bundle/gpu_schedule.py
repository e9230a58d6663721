"""Links candidates at one set of shapes, and gives their buffers and weights addresses."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from collage.backends.backend import Backends
from collage.backends.gpu import GpuBackend
from collage.gpu.arena import offsets_of
from collage.gpu.call import Call, Tensor, Weights
from collage.gpu.compilers import binary_name
from collage.gpu.linker import Bound, Linker, Place
from collage.gpu.recipe import Source
from collage.gpu.uniform import uniform_axes
from collage.graph.graph import Value
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.kernels.family import shape_of
from collage.plan.candidate import Candidate
from collage.runtime.gpu.schedule import (
    ALIGNMENT,
    ARENA,
    FLAG,
    Address,
    Launch,
    Port,
    Schedule,
    contents_of,
)


class WeightFile:
    """Equal weights are stored once. `addresses` has each by its contents and by its role."""

    def __init__(self, file: BinaryIO, memory: str, known: Mapping[str, Address]) -> None:
        self._file, self._memory, self.addresses = file, memory, dict(known)

    def address_of(self, weights: Weights) -> Address:
        try:
            data = weights.array().tobytes()
        except FileNotFoundError:  # A template leaves out what is stored in this role.
            return self.addresses[weights.role]
        if (key := hashlib.sha256(data).hexdigest()) not in self.addresses:
            self.addresses[key] = Address(self._memory, self._file.tell())
            self._file.writelines([data, bytes(-len(data) % ALIGNMENT)])
        self.addresses[weights.role] = self.addresses[key]
        return self.addresses[key]


def calls_of(candidate: Candidate, backends: Backends, at_shape: Region) -> Sequence[Call]:
    backend, region = backends[candidate.backend], replace(candidate.region, graph=at_shape.graph)
    assert isinstance(backend, GpuBackend)

    def with_roles(number: int, call: Call) -> Call:
        inputs = {
            name: replace(own, role=repr((region.names[0], number, name, own.size, own.role)))
            for name, own in call.inputs.items()
            if isinstance(own, Weights)
        }
        return replace(call, inputs={**call.inputs, **inputs})

    return [with_roles(*pair) for pair in enumerate(backend.calls(candidate, region))]


@dataclass(frozen=True)
class Linked:
    region: Region
    launches: list[Bound]
    ports: dict[Value, Place]  # of the inputs and the outputs

    @property
    def sources(self) -> list[Source]:
        return [launch.recipe.source for launch in self.launches if launch.recipe.source]

    def schedule(
        self, inputs: Sequence[str], outputs: Sequence[str], weights: WeightFile, arch: int
    ) -> Schedule:
        graph = self.region.graph
        offsets = offsets_of(self.launches, [place.buffer for place in self.ports.values()])

        def address(place: Place) -> Address:
            if place.buffer.weights:
                return weights.address_of(place.buffer.weights)
            return Address(ARENA, offsets[place.buffer] + place.offset)

        def addressed(launch: Bound) -> Launch:
            recipe, operands = launch.recipe, {n: address(p) for n, p in launch.operands.items()}
            binary = binary_name(recipe.source, arch) if recipe.source else ""
            return Launch(
                recipe.launcher, recipe.config, operands | {FLAG: Address(FLAG, 0)}, binary
            )

        def port(name: str) -> Port:
            value = graph.values[name]
            shape, dtype = shape_of(value), str(value.dtype)
            if value not in self.ports:
                return Port(shape, dtype, 0, contents_of(value.array()))
            offset = address(self.ports[value]).offset
            return Port(shape, dtype, offset, uniform_axes=uniform_axes(graph, value))

        size = max((offset + buffer.bytes for buffer, offset in offsets.items()), default=0)
        launches = [*map(addressed, self.launches)]
        return Schedule([*map(port, inputs)], [*map(port, outputs)], launches, size)


def linked(region: Region, candidates: Sequence[Candidate], backends: Backends) -> Linked:
    """`region` is all of the candidates, at one set of shapes."""
    linker = Linker([call for own in candidates for call in calls_of(own, backends, region)])
    ports, graph = {value: linker.given(Tensor(value)) for value in region.inputs}, region.graph
    for value in region.inputs:
        readers = {graph.nodes[index].op for index in graph.readers[value.name]}
        linker.watch(Tensor(value), may_be_mask=readers.isdisjoint(MULTIPLY_ACCUMULATE_OPS))
    returned = [Tensor(value, dtype=str(value.dtype)) for value in region.outputs]
    ports |= zip(region.outputs, linker.link(returned), strict=True)
    for tensor in returned:
        linker.watch(tensor, may_be_mask=True)
    return Linked(region, linker.launches, ports)
