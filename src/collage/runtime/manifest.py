"""`manifest.json`: what a bundle holds, and what it needs of the machine."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from collage.errors import InputError, summary
from collage.files import digest, read_text, sha256
from collage.plan.decode import decoded
from collage.plan.machine import ISAS, fits_here, this_isa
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
    needs: list[str] = field(default_factory=list)  # other files, such as what `library` calls
    cross_built: bool = False  # on another kind of CPU, whose host could not optimise the file
    open_sizes: bool = False  # Its inputs have some, besides the batch.

    @property
    def files(self) -> list[str]:
        """All that it loads, but for data files."""
        return [self.file, *filter(None, [self.library]), *self.custom_ops, *self.needs]


@dataclass(frozen=True)
class Manifest:
    threads: int
    inputs: list[Argument]
    overridable: list[Argument]  # inputs with a default
    outputs: list[Argument]
    steps: list[Step]
    source: str = ""  # the model for plain ONNX Runtime, unless the fallback was left out
    isa: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)  # by distribution
    frozen: list[dict[str, list[int]]] | None = None  # the sets of input shapes that are served
    files: Mapping[str, str] = field(default_factory=dict)  # SHA-256 by name
    source_needs: list[str] = field(default_factory=list)  # the steps' weights that it shares
    # The one that optimised the steps. Their library checks whether another will do.
    host_version: str = ""

    @property
    def is_host_alone(self) -> bool:
        return self.steps[0].file == self.source

    @property
    def custom_ops(self) -> list[str]:
        return sorted({name for step in self.steps for name in step.custom_ops})

    @property
    def source_files(self) -> list[str]:
        """All that the model for plain ONNX Runtime loads, but for its own data file."""
        return [self.source, *self.source_needs, *self.custom_ops] if self.source else []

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

    def with_data_files(self, names: Iterable[str]) -> list[str]:
        """Data files are named after their model."""
        prefixes = tuple(f"{name}." for name in names)
        return [file for file in self.files if f"{file}.".startswith(prefixes)]

    def verify(
        self, folder: Path, names: Iterable[str], copy: Path | None = None, *, hashed: bool = True
    ) -> None:
        """Check files and their data files, in the bundle's `folder` or in a copy of it.

        Unless they are `hashed`, it is enough that they can be read.
        """
        for name in self.with_data_files(names):
            path = (copy or folder) / name
            try:
                path.open("rb").close()
                if not hashed or sha256(path) == self.files[name]:
                    continue
                problem = "is cut short or changed"
            except FileNotFoundError:
                problem = "is missing"
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            raise InputError(f"{folder / name} {problem}: copy or build the bundle again.")


def _checksum(document: Mapping[str, Any]) -> str:
    return digest(json.dumps([document.get(key) for key in _WIRING], sort_keys=True))


def installed_version(distribution: str) -> str | None:
    if distribution == "onnxruntime":  # It comes under several names, such as onnxruntime-gpu.
        return ort.VERSION
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def fittest(folder: Path) -> Path:
    """The bundle itself, or the best for this CPU if it has a folder for each instruction set."""
    kinds = [] if (folder / FILE).exists() else [n for n in ISAS if (folder / n).is_dir()]
    return folder / min(kinds, key=lambda name: not fits_here(name)) if kinds else folder


def read_manifest(folder: Path) -> Manifest:
    if not (folder / FILE).is_file():
        problem = f"it has no {FILE}" if folder.is_dir() else "it is not a folder"
        raise InputError(
            f"{folder} is not a bundle ({problem if folder.exists() else 'it does not exist'}): "
            "make one with `collage optimize`."
        )
    text = read_text(folder / FILE, "manifest")
    try:
        document = decoded(dict[str, Any], json.loads(text), "manifest")
        version = decoded(int, document.pop("collage_bundle", None), "collage_bundle")
        if version <= FORMAT:
            return _validated(document, version)
    except (ValueError, RecursionError) as error:
        cause = summary(error).rstrip(".")
        raise InputError(
            f"{folder / FILE} is damaged ({cause}): copy or build the bundle again."
        ) from None
    raise InputError(f"{folder} has the bundle format {version}: upgrade Collage to load it.")


def _validated(document: dict[str, Any], version: int) -> Manifest:
    expected = _checksum(document)
    checksum = document.pop("checksum", expected)
    manifest: Manifest = decoded(Manifest, document, "manifest")
    used = {*manifest.source_files, *(name for step in manifest.steps for name in step.files)}
    for holds, problem in [
        (version == FORMAT, f"there is no format {version}"),
        (checksum == expected, "its checksum does not match"),
        (manifest.threads >= 1, "threads must be 1 or more"),
        (manifest.steps and manifest.outputs and manifest.frozen != [], "a list is empty"),
        (manifest.source or "source.onnx" not in manifest.files, "it names no source"),
        (used <= manifest.files.keys(), "a file has no hash"),
        (all(map(_is_file_name, manifest.files)), "a file is not in the bundle's folder"),
    ]:
        if not holds:
            raise ValueError(problem)
    return manifest


def _is_file_name(name: str) -> bool:
    return name.isprintable() and name not in ("", "..") and Path(name).name == name
