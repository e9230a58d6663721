"""`manifest.json`: what a bundle holds, and what it needs of the machine."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from collage.errors import InputError
from collage.files import digest, read_text, sha256
from collage.plan.machine import fits_here, this_isa
from collage.runtime import ort

FORMAT = 1
FILE = "manifest.json"
# A change to these could give wrong answers. One to the rest is harmless, or fails another check.
_WIRING = ("inputs", "overridable", "outputs", "steps", "source", "frozen")


@dataclass(frozen=True)
class Argument:
    """An input or output, described as ONNX Runtime's `NodeArg` describes it."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class Step:
    """One call to an engine. A step without a loader is a session of the host."""

    backend: str
    file: str
    inputs: list[str]
    outputs: list[str]
    loader: str | None = None  # "module:function"
    library: str | None = None  # of kernels; the host has then optimised the file already
    custom_ops: list[str] = field(default_factory=list)  # the user's own libraries
    needs: list[str] = field(default_factory=list)  # the shared libraries that `library` calls
    cross_built: bool = False  # on another kind of CPU, whose host could not optimise the file


@dataclass(frozen=True)
class Manifest:
    threads: int
    inputs: list[Argument]
    overridable: list[Argument]  # inputs with a default
    outputs: list[Argument]
    steps: list[Step]
    source: str = ""  # the model for plain ONNX Runtime
    isa: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)  # by distribution
    frozen: list[dict[str, list[int]]] | None = None  # the sets of input shapes that are served
    files: Mapping[str, str] = field(default_factory=dict)  # SHA-256 by name

    @property
    def custom_ops(self) -> list[str]:
        return sorted({name for step in self.steps for name in step.custom_ops})

    def write(self, folder: Path) -> None:
        document = {"collage_bundle": FORMAT, **asdict(self)}
        document["checksum"] = _checksum(document)
        (folder / FILE).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    def misfit(self) -> str | None:
        """Why the compiled steps cannot run on this machine, if they cannot."""
        if self.isa is not None and not fits_here(self.isa):
            return f"it was built for an {self.isa} CPU and this one is {this_isa().name}"
        for distribution, wanted in self.versions.items():
            if (found := installed_version(distribution)) != wanted:
                return f"it needs {distribution} {wanted} and {found or 'none'} is installed"
        return None

    def verify(self, folder: Path, names: Iterable[str | None]) -> None:
        """Check files, each with the data files that are named after it."""
        for name in filter(None, names):
            for part in {name} | {file for file in self.files if file.startswith(f"{name}.")}:
                if not (folder / part).is_file():
                    problem = "is missing"
                elif sha256(folder / part) != self.files.get(part):
                    problem = "is cut short or changed"
                else:
                    continue
                raise InputError(f"{folder / part} {problem}: copy or build the bundle again.")


def _checksum(document: Mapping[str, Any]) -> str:
    return digest(json.dumps([document.get(key) for key in _WIRING], sort_keys=True))


def installed_version(distribution: str) -> str | None:
    if distribution == "onnxruntime":  # It comes under several names, such as onnxruntime-gpu.
        return ort.VERSION
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def read_manifest(folder: Path) -> Manifest:
    if not (folder / FILE).is_file():
        problem = f"it has no {FILE}" if folder.is_dir() else "it is not a folder"
        raise InputError(
            f"{folder} is not a bundle ({problem if folder.exists() else 'it does not exist'}): "
            "make one with `collage optimize`."
        )
    text = read_text(folder / FILE, "manifest")
    try:
        document = json.loads(text)
        if (version := document.pop("collage_bundle")) == FORMAT:
            if document.pop("checksum", None) not in (None, _checksum(document)):
                raise ValueError
            for key in ("inputs", "overridable", "outputs"):
                document[key] = [Argument(**entry) for entry in document[key]]
            document["steps"] = [Step(**entry) for entry in document["steps"]]
            return Manifest(**document)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{folder / FILE} is damaged: copy or build the bundle again.") from None
    raise InputError(f"{folder} has the bundle format {version}: upgrade Collage to load it.")
