"""What a family of kernels is, and what it makes of a region."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.abi import (
    MAX_INPUTS,
    MAX_OUTPUTS,
    MAX_RANK,
    Code,
    Kernel,
    Routine,
    Signature,
    Tensors,
)
from collage.plan.plan import Shape
from collage.plan.target import Target
from collage.rules import Rule

Knobs = Mapping[str, Any]


class Unsupported(Exception):
    """A family has no kernel for a region. The message says why."""


@dataclass(frozen=True)
class Constant:
    """An operand that is worked out when a bundle is built."""

    compute: Callable[[], NDArray[Any]]
    dtype: str = "float32"

    def array(self) -> NDArray[Any]:
        return np.asarray(self.compute(), self.dtype, order="C")


@dataclass(frozen=True)
class Packed:
    """Weights that a bundle stores as the model has them, and that are packed when it is loaded."""

    packer: Code
    arrays: Callable[[], Mapping[str, NDArray[Any]]]  # the packer's inputs, by name

    @property
    def dtype(self) -> str:
        return self.packer.signature.outputs[0][1]


Operand = Value | Constant | Packed
Operands = Mapping[str, Operand]


@dataclass(frozen=True)
class Call:
    """A kernel with its operands, under the names by which the kernel asks for them."""

    kernel: Kernel | Routine
    inputs: Operands
    outputs: Mapping[str, Value]
    blocked: frozenset[str] = frozenset()  # the operands in the blocked layout
    channels_last: frozenset[str] = frozenset()  # those laid out as the host's quantised images
    version: str = ""  # of the family's source. The backend fills it in.
    reorders: tuple[Code, ...] = ()  # into blocks and back, where the host has none; likewise
    rewritten: Region | None = None  # what it computes in its region's place, with the same border

    def __post_init__(self) -> None:
        need(len(self.inputs) <= MAX_INPUTS, f"it reads over {MAX_INPUTS} tensors")
        need(len(self.outputs) <= MAX_OUTPUTS, f"it writes over {MAX_OUTPUTS} tensors")

    @property
    def code(self) -> Code:
        return Code(self.kernel, Signature(_typed(self.inputs), _typed(self.outputs)), self.version)

    @property
    def codes(self) -> list[Code]:
        """All that must be compiled for it."""
        packers = (o.packer for o in self.inputs.values() if isinstance(o, Packed))
        return [self.code, *packers, *self.reorders]


def _typed(operands: Operands) -> Tensors:
    return tuple((name, str(operand.dtype)) for name, operand in operands.items())


@dataclass(frozen=True)
class Family:
    label: str
    rule: Rule
    # Both raise Unsupported. The variants that are worth measuring come first.
    variants: Callable[[Region, Target], Sequence[Knobs]]
    call: Callable[[Region, Knobs, Target], Call]
    # Today's knobs for those of a plan that an earlier release wrote.
    upgrade: Callable[[Knobs], Knobs] = dict
    # The variants of a lower precision. Those with one value of the knob `rung` are equally exact.
    rungs: Callable[[Region, Target], Sequence[Knobs]] = lambda region, target: ()


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def need_whole(region: Region, call: Call) -> None:
    """Refuse a call that cannot stand for its region, whatever its family has made of the nodes."""
    inputs = {operand for operand in call.inputs.values() if isinstance(operand, Value)}
    for value in region.inputs:
        need(value in inputs, f"its kernel would not read {value.name!r}")
    for value in (value for node in region.nodes for value in node.outputs):
        need(value not in inputs, f"its kernel would not compute {value.name!r}")
    for value in region.outputs:
        need(value in call.outputs.values(), f"its kernel would not write {value.name!r}")
    ranks = (len(shape) for value in (*inputs, *region.outputs) for shape in value.observed)
    need(max(ranks, default=0) <= MAX_RANK, f"a tensor has over {MAX_RANK} axes")


def interleaved(kinds: Sequence[Sequence[Knobs]], call: Callable[[Knobs], Call]) -> list[Knobs]:
    """The variants of each kind that has a kernel, the best of each kind first."""
    supported, refusals = [], []
    for variants in kinds:
        try:
            call(variants[0])
            supported.append(variants)
        except Unsupported as refusal:
            refusals.append(refusal)
    if not supported:
        raise refusals[-1]
    return [knobs for rank in zip_longest(*supported) for knobs in rank if knobs is not None]


def supported(variants: Iterable[Knobs], call: Callable[[Knobs], Call]) -> list[Knobs]:
    """Those that have a kernel, each once."""
    found: list[Knobs] = []
    for knobs in variants:
        with suppress(Unsupported):
            call(knobs)
            found += [knobs] * (knobs not in found)
    return found


def shape_of(value: Value | None) -> Shape:
    """A value's shape in the sample where it is largest."""
    if value is None or len(set(map(len, value.observed))) != 1:
        raise Unsupported("a tensor's rank is not known, or differs between the samples")
    return max(value.observed, key=sum)


def is_one_number(value: Value) -> bool:
    """In the samples. `Builder.number` checks it in each call."""
    return bool(value.observed) and set(value.observed) <= {(), (1,)}


def only_output(region: Region) -> Value:
    need(len(region.outputs) == 1, "it has several outputs")
    return region.outputs[0]
