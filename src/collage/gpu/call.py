"""What a family makes of a region: calls, with the form in which each wants its tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the name bfloat16.)
import numpy as np
from numpy.typing import NDArray

from collage.gpu.recipe import Generator, Recipe
from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.family import Knobs, shape_of
from collage.rules import Rule

# The type in which a rung stores its tensors. TF32 only rounds as it multiplies.
STORAGE = {"": "float32", "tf32": "float32", "fp16": "float16", "bf16": "bfloat16"}
HALVES = ("fp16", "bf16")


def storage(knobs: Knobs) -> str:
    return STORAGE[knobs.get("rung", "")]


@dataclass(frozen=True)
class Tensor:
    value: Value
    channels: int = 0  # If it is stored channels-last, how many, with the padding. Else row-major.
    # Without one, a generated kernel reads what is at hand, and writes the value's own type.
    dtype: str | None = None
    stacked: tuple[Value, ...] = ()  # further outputs of its shape, which lie right behind it

    @property
    def size(self) -> int:
        shape = shape_of(self.value)
        return math.prod(shape) // shape[1] * self.channels if self.channels else math.prod(shape)


@dataclass(frozen=True)
class Weights:
    """An operand that is worked out when a bundle is built. A timing needs only its size."""

    compute: Callable[[], NDArray[Any]]
    size: int
    dtype: str = "float32"

    def array(self) -> NDArray[Any]:
        with np.errstate(over="ignore"):  # The check of the region finds what overflows.
            array = np.ascontiguousarray(self.compute(), self.dtype)
        assert array.size == self.size
        return array


Operands = Mapping[str, Tensor | Weights]


@dataclass(frozen=True)
class Call:
    routine: Recipe | Generator | None  # None where the output is the input under another shape
    inputs: Operands
    outputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class Family:
    """Its functions see one set of shapes, and raise Unsupported."""

    label: str
    rule: Rule
    calls: Callable[[Region, Knobs], Sequence[Call]]
    # For a rung, or "" for the exact ones. The likeliest come first.
    variants: Callable[[Region, str], Sequence[Knobs]] = lambda region, rung: [{}]
    rungs: Sequence[str] = ()
    archs: range = range(80, 1000)  # compute capabilities
