"""Tells a bundle's files from a user's, even where its manifest is damaged or gone."""

import json
import re
from contextlib import suppress
from pathlib import Path

from collage.bundle.notices import NOTICES
from collage.errors import InputError
from collage.plan.plan import read_plan
from collage.runtime import manifest

_PLAN = "plan.json"
_DATA = r"(\.data|\.kernels)?"
_LIBRARY = r"(libcollage|dnnl|custom-ops)-[0-9a-f]+\.so"
_GPU_STEP = r"step\d+\.gpu(\.data|\.[0-9a-f]+\.(cubin|so))?"


def foreign_files(folder: Path) -> set[str]:
    """The entries that a new bundle must not replace: all of them, if the folder is no bundle."""
    entries = {entry.name for entry in folder.iterdir()}
    files = {name for name in entries if not (folder / name).is_dir()}
    listed: set[str] = set()
    with suppress(InputError):
        listed.update(manifest.read_manifest(folder).files)
    own = listed if listed and listed <= files else listed | _by_name(folder, files)
    return entries - (files & {*own, _PLAN, manifest.FILE}) if own else entries


def _by_name(folder: Path, files: set[str]) -> set[str]:
    """The files that are named as a bundle of this kind names them, if it ever was one."""
    text = (folder / manifest.FILE).read_text("latin-1") if manifest.FILE in files else None
    backends = set(re.findall(r'"backend": "([^"]+)"', text or ""))
    with suppress(InputError):
        backends.update(region.backend for region in read_plan(folder / _PLAN).regions)

    def named(pattern: str) -> set[str]:
        return {name for name in files if re.fullmatch(pattern, name)}

    suffixes = "|".join(["onnx", *(rf"{re.escape(name)}(\.onnx)?" for name in backends)])
    steps = named(rf"step\d+\.({suffixes}){_DATA}|{_GPU_STEP}")
    is_compiled = bool(steps or named(r"libcollage-[0-9a-f]+\.so"))
    if text is None:  # A model beside its plan is what `collage partition` leaves.
        was_bundle = bool(backends) and is_compiled
    else:
        was_bundle = '"collage_bundle"' in text or bool(
            backends and not _has_foreign_manifest(folder)
        )
    if not was_bundle:
        return set()
    models = ["passed" if steps else "model", *(["source"] if is_compiled else [])]
    return (
        {manifest.FILE, NOTICES} | steps | named(rf"({'|'.join(models)})\.onnx{_DATA}|{_LIBRARY}")
    )


def _has_foreign_manifest(folder: Path) -> bool:
    """Whether it is whole JSON that says something, and not what a bundle's would."""
    try:
        document = json.loads((folder / manifest.FILE).read_bytes())
    except (ValueError, RecursionError):
        return False
    return bool(document) and not (isinstance(document, dict) and "overridable" in document)
