"""Joins calls into launches on buffers, and settles the types in which each value is stored.

A generated kernel writes its result in every type that a reader wants. Where a reader still finds
none that suits it, as behind a library, a conversion goes in between.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from collage.gpu.call import Call, Tensor, Weights
from collage.gpu.codegen.chain import copy
from collage.gpu.codegen.images import Padding
from collage.gpu.codegen.operands import View
from collage.gpu.codegen.watch import Watch
from collage.gpu.layout import ghost_of, operand, row_major, view_of
from collage.gpu.recipe import Recipe, Signature
from collage.graph.graph import Value
from collage.kernels.family import shape_of


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: str
    size: int  # elements
    weights: Weights | None = None

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


class Place(NamedTuple):
    buffer: Buffer
    offset: int = 0  # bytes


@dataclass(frozen=True)
class Bound:
    """A launch that lacks only addresses."""

    recipe: Recipe
    operands: Mapping[str, Place]


class Linker:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.launches: list[Bound] = []
        self._calls = calls
        self._copies: dict[Value, dict[tuple[int, str], Place]] = defaultdict(dict)
        self._aliases: dict[Value, Value] = {}

    def given(self, tensor: Tensor) -> Place:
        """An input."""
        dtype = tensor.dtype or str(tensor.value.dtype)
        place = self._copies[tensor.value][tensor.channels, dtype] = Place(
            Buffer(dtype, tensor.size)
        )
        return place

    def link(self, outputs: Sequence[Tensor]) -> list[Place]:
        wanted: dict[Value, list[str | None]] = defaultdict(list)
        for tensor in outputs:
            wanted[tensor.value].append(None)
        for call in reversed(self._calls):
            for tensor in (own for own in call.inputs.values() if isinstance(own, Tensor)):
                is_alias = call.routine is None
                wanted[tensor.value] += (
                    wanted[call.outputs["output"].value] if is_alias else [tensor.dtype]
                )
        for call in self._calls:
            self._add(call, wanted)
        for tensor in (own for own in outputs if own.value.is_constant):
            routine = copy((tensor.size,), View("input", (1,)), View("output", (1,)))
            self._add(
                Call(routine, {"input": operand(row_major(tensor.value))}, {"output": tensor}), {}
            )
        return [self._read(tensor) for tensor in outputs]

    def watch(self, tensor: Tensor, *, may_be_mask: bool) -> None:
        """Decline calls in which it holds NaN or huge values."""
        if tensor.value.dtype == np.float32:
            self._add(Call(Watch(tensor.size, may_be_mask), {"input": tensor}, {}), {})

    def _add(self, call: Call, wanted: Mapping[Value, Sequence[str | None]]) -> None:
        if call.routine is None:
            source = call.inputs["input"]
            assert isinstance(source, Tensor)
            self._aliases[call.outputs["output"].value] = source.value
            return
        places = {name: self._read(own) for name, own in call.inputs.items()}
        written = {}
        for name, tensor in call.outputs.items():
            own = tensor.dtype or str(tensor.value.dtype)
            asked = (dtype for v in (tensor.value, *tensor.stacked) for dtype in wanted.get(v, ()))
            dtypes = () if isinstance(call.routine, Recipe) else {dtype or own for dtype in asked}
            written[name] = sorted(dtypes) or [own]
        signature = Signature(
            {name: place.buffer.dtype for name, place in places.items()},
            written,
            [name for name, place in places.items() if place.buffer.weights],
        )
        for name, tensor in call.outputs.items():
            places |= {own: self._write(tensor, t) for own, t in signature.copies(name).items()}
        routine = call.routine
        recipe = routine if isinstance(routine, Recipe) else routine.recipe(signature)
        self.launches.append(Bound(recipe, places))

    def _write(self, tensor: Tensor, dtype: str) -> Place:
        """Several calls may each write a part."""
        values, form = (tensor.value, *tensor.stacked), (tensor.channels, dtype)
        buffer = Buffer(dtype, len(values) * tensor.size)
        for position, value in enumerate(values):
            self._copies[value].setdefault(
                form, Place(buffer, position * buffer.bytes // len(values))
            )
        return self._copies[tensor.value][form]

    def _read(self, tensor: Tensor | Weights) -> Place:
        if isinstance(tensor, Weights):
            return Place(Buffer(tensor.dtype, tensor.size, tensor))
        value = tensor.value
        if value in self._aliases and not tensor.channels:
            return self._read(replace(tensor, value=self._aliases[value]))
        copies = self._copies[value]
        if value in self._aliases:
            place = self._read(Tensor(value))
            copies[0, place.buffer.dtype] = place
        channels, widest = max(copies, key=lambda form: np.dtype(form[1]).itemsize)
        form = tensor.channels, tensor.dtype or widest
        if form not in copies:
            self._add(_conversion(Tensor(value, channels, widest), Tensor(value, *form)), {})
        return copies[form]


def _conversion(source: Tensor, result: Tensor) -> Call:
    shape, view = shape_of(source.value), view_of("input", ghost_of(source))
    if result.channels and result.channels > shape[1]:
        return Call(Padding(shape, view, result.channels), {"input": source}, {"output": result})
    routine = copy(shape, view, view_of("output", ghost_of(result)))
    return Call(routine, {"input": source}, {"output": result})
