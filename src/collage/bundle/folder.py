"""A bundle's folder: finished in a workspace, then put in place whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from collage.backends.backend import Backends
from collage.bundle.notices import write_notices
from collage.bundle.ownership import foreign_files
from collage.bundle.source import SOURCE, write_source
from collage.errors import InputError
from collage.files import check_parent, check_writable, if_killed, sha256
from collage.graph.graph import Graph
from collage.plan.plan import Plan
from collage.runtime import ort
from collage.runtime.gpu.schedule import LOADER
from collage.runtime.manifest import Manifest, Step, installed_version


def finish(
    graph: Graph, plan: Plan, steps: Sequence[Step], backends: Backends, folder: Path
) -> None:
    """Add the plan, the model for plain ONNX Runtime and the manifest to written steps."""
    compiled = [step for step in steps if step.loader or step.library]
    source_needs = write_source(graph, steps, folder) if compiled else []
    write_notices(backends.values(), folder)
    files = {path.name: sha256(path) for path in sorted(folder.iterdir())}
    # The GPU engine checks its own needs as it loads, and fits any CPU.
    for_cpu = [step for step in compiled if step.loader != LOADER]
    distributions = sorted({backends[step.backend].distribution for step in for_cpu if step.loader})
    frozen = None
    if plan.frozen:
        tensors = [graph.values[a.name] for a in graph.inputs if graph.values[a.name].observed]
        samples = dict.fromkeys(zip(*(value.observed for value in tensors), strict=True))
        frozen = [
            {value.name: list(shape) for value, shape in zip(tensors, shapes, strict=True)}
            for shapes in samples
        ]
    plan.save(folder / "plan.json")
    Manifest(
        plan.target.threads,
        graph.inputs,
        graph.overridable,
        graph.outputs,
        list(steps),
        source=SOURCE if compiled else steps[0].file,
        isa=plan.target.isa if for_cpu else None,
        versions={name: installed_version(name) or "" for name in distributions},
        frozen=frozen or None,
        files=files,
        source_needs=source_needs,
        host_version=ort.VERSION,
    ).write(folder)


def check_destination(path: Path) -> None:
    """A bundle replaces only another bundle, or an empty folder."""
    real = Path(os.path.realpath(path))
    check_parent(real)
    if not os.path.lexists(real):
        return
    if not real.is_dir():
        raise InputError(f"{path} is a file, not a bundle: choose another name, or remove it.")
    if os.path.ismount(real):
        raise InputError(
            f"{path} is a mount point, which cannot be replaced: name a folder inside it, "
            f"such as {path / 'model.collage'}."
        )
    check_writable(real, path)
    if foreign := foreign_files(real):
        raise InputError(
            f"{path} holds files that are not a bundle's, such as {min(foreign)!r}, and was left "
            "untouched: choose another folder."
        )


def install(finished: Path, destination: Path) -> None:
    check_destination(destination)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(".partial", f".{destination.name}.", destination.parent))
    new, old = stage / "new", stage / "old"
    with if_killed(
        '[ -e "$2" ] && [ ! -e "$3" ] && mv "$2" "$3"; rm -rf "$1"', stage, old, destination
    ):
        try:
            new.mkdir()
            for file in finished.iterdir():
                shutil.copyfile(file, new / file.name)
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)
            shutil.rmtree(stage, ignore_errors=True)
