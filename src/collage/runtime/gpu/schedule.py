"""A compiled GPU step: a JSON file of launches, with their weights and binaries beside it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from collage.plan.decode import decoded

LOADER = "collage.runtime.gpu.engine:Engine"
ALIGNMENT = 256  # bytes, of every buffer

# The memories that an address lies in. A kernel sets the flag to decline a call.
ARENA, WEIGHTS, FLAG = "arena", "weights", "flag"


class Address(NamedTuple):
    memory: str
    offset: int


@dataclass(frozen=True)
class Launch:
    launcher: str  # a key of `LAUNCHERS`
    config: Mapping[str, Any]
    operands: Mapping[str, Address]
    binary: str = ""  # its name, if the launcher runs compiled code


@dataclass(frozen=True)
class Port:
    """Where an input or an output lies in the arena."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    contents: str = ""  # of an input that is compiled in, and has no place


@dataclass(frozen=True)
class Schedule:
    """For one set of input shapes."""

    inputs: list[Port]
    outputs: list[Port]
    launches: list[Launch]
    arena: int  # bytes


@dataclass(frozen=True)
class Compiled:
    arch: int  # the compute capability, such as 90
    schedules: list[Schedule]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")

    @staticmethod
    def read(path: Path) -> "Compiled":
        return decoded(Compiled, json.loads(path.read_text(encoding="utf-8")), path.name)  # type: ignore[no-any-return]


def contents_of(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def beside(path: Path, name: str) -> Path:
    """Where a step keeps its weights, or a binary."""
    return path.with_name(f"{path.name}.{name}")
