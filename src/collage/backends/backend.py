"""What a backend says of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from collage.graph.graph import Node
from collage.plan.candidate import Candidate, Variant
from collage.plan.target import BackendSpec, Setting, Target
from collage.rules import Offer, Rule
from collage.runtime.manifest import installed_version

if TYPE_CHECKING:
    from collage.kernels.abi import Code
    from collage.kernels.family import Call
    from collage.kernels.library import Library


class Backend(ABC):
    """Instances are pickled to worker processes, so they hold no engine."""

    kind: ClassVar[str]
    distribution: ClassVar[str]  # the package that brings its engine
    default_settings: ClassVar[Mapping[str, Setting]] = {}
    is_portable: ClassVar[bool] = False  # Its regions run in stock ONNX Runtime.
    is_device: ClassVar[bool] = False  # What crosses its cuts is copied to or from a device.
    _is_exact: ClassVar[bool] = True  # If not, it has only rungs. Not for plug-ins.

    def __init__(self, spec: BackendSpec, target: Target) -> None:
        self.spec, self.target = spec, target

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def version(self) -> str | None:
        """The target's, else the installed one."""
        return self.spec.version or installed_version(self.distribution)

    @property
    def settings(self) -> Mapping[str, Setting]:
        return {**self.default_settings, **self.spec.settings}

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine, and how to mend that."""
        installed = installed_version(self.distribution)
        if installed is None:
            return f"it is not installed: pip install {self.distribution}"
        return self._version_clash(installed)

    def _version_clash(self, installed: str) -> str | None:
        wanted = self.spec.version
        if wanted and not f"{installed}.".startswith(f"{wanted}."):
            return f"the target asks for version {wanted} and {installed} is installed"
        return None

    def identity(self) -> object:
        """All that its speed depends on, besides the machine."""
        return self.name, self.version, sorted(self.settings.items())

    @abstractmethod
    def rule(self) -> Rule:
        """The regions that it offers."""

    def check(self, offer: Offer) -> str | None:
        """The reason to refuse a finished region, which is just what its compiler would get."""
        return None

    def variants(self, offer: Offer) -> Sequence[Variant]:
        """The implementations that compete for a region that passed `check`, likeliest first."""
        return [()]

    def _rungs(self, offer: Offer) -> Sequence[Variant]:
        """Its variants of a lower precision, each with the knob `rung`. Not for plug-ins."""
        return ()

    def _notice(self, folder: Path) -> str | None:
        """The terms of others' code that it has put into this bundle. Not for plug-ins."""
        return None


class EngineBackend(Backend):
    """Takes a region as a model of its own."""

    kind = "engine"
    # "module:function". The function takes a compiled file and a number of threads. It returns a
    # thread-safe function from the model's inputs to new arrays of its outputs, both as lists.
    loader: ClassVar[str]

    @abstractmethod
    def compile(self, model: Path, destination: Path) -> None:
        """Write the file for the loader. The model's weights may lie in a file beside it."""

    def _at_rung(self, rung: str) -> EngineBackend:
        """The backend that compiles and loads in that precision."""
        return self


class KernelBackend(Backend):
    """Turns a region into a function that the host calls on its own threads."""

    kind = "kernel"
    is_portable = True
    # What a region's first call at a new shape takes more. Repeating the samples cannot show it.
    new_shape_seconds: ClassVar[float] = 0.0

    @abstractmethod
    def call(self, candidate: Candidate) -> Call: ...

    @abstractmethod
    def symbol(self, code: Code) -> str:
        """Names the code of one of its own calls."""

    @abstractmethod
    def compile(self, code: Code) -> bytes: ...

    @abstractmethod
    def source_version(self, label: str | None = None) -> str:
        """Of the source that generates the kernels with this label, or all of them."""

    @abstractmethod
    def upgraded(self, label: str, variant: Variant) -> Variant:
        """Today's name for a variant in a plan that an earlier release may have written."""

    def carry(self, symbols: Container[str], folder: Path) -> Sequence[Path]:
        """Put into `folder` the shared libraries that its own among these symbols call."""
        return ()

    @abstractmethod
    def link(self, objects: Mapping[str, bytes], folder: Path, needs: Sequence[Path]) -> Library:
        """The objects may be those of any kernel backend."""


def is_exact(backend: Backend) -> bool:
    return backend._is_exact


def rungs_of(backend: Backend, offer: Offer) -> Sequence[Variant]:
    return backend._rungs(offer)


def at_rung(backend: EngineBackend, rung: str) -> EngineBackend:
    return backend._at_rung(rung)


Backends = Mapping[str, Backend]  # by name, in order of preference


def has_plain_tensors(node: Node) -> bool:
    """Whether all that a node reads and writes can cross between engines as NumPy arrays."""
    values = (*node.reads, *node.outputs)
    return all(value.dtype is not None and value.dtype.kind in "biuf" for value in values)
