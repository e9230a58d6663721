"""What runs in a launch: a library's routine, or a kernel that is generated for its operands."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Source:
    compiler: str  # "nvrtc" or "nvcc"
    text: str


@dataclass(frozen=True)
class Recipe:
    launcher: str
    config: Mapping[str, Any]
    source: Source | None = None


@dataclass(frozen=True)
class Signature:
    """Element types by operand. An output is written once in each type that its readers want."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, Sequence[str]]
    constants: Container[str] = ()  # These may be read before the previous launch has ended.

    def copies(self, output: str) -> dict[str, str]:
        dtypes = self.outputs[output]
        return {f"{output}_as_{dtype}" if i else output: dtype for i, dtype in enumerate(dtypes)}


class Generator(Protocol):
    def recipe(self, signature: Signature) -> Recipe: ...
