"""What generated code and the custom op agree on. `custom_op.h` is the other side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # It imports TVM, which a library's families do without.
    from collage.kernels.codegen.builder import Builder

MAX_RANK, MAX_INPUTS, MAX_OUTPUTS = 8, 32, 16

Tensors = tuple[tuple[str, str], ...]  # each one's name and element type, in the node's order


class Kernel(Protocol):
    """A frozen dataclass of all that decides the code: equal kernels are compiled once."""

    def emit(self, b: Builder) -> None: ...


@dataclass(frozen=True)
class Routine:
    """Stands for its backend's one `Routine` of custom_op.h, whose operands say what to do."""


@dataclass(frozen=True)
class Signature:
    inputs: Tensors
    outputs: Tensors


@dataclass(frozen=True)
class Code:
    """One function of a library."""

    kernel: Kernel | Routine
    signature: Signature
    version: str  # of the source that generates it
