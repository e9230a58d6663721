"""Optimises each model that `collage record` has kept."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import onnx
from google.protobuf.message import DecodeError

from collage.errors import InputError
from collage.graph.caches import caches_of
from collage.pipeline.api import optimize
from collage.pipeline.options import Keywords, Options
from collage.pipeline.result import Result
from collage.precision.budget import terms_for
from collage.precision.samples import FEWEST
from collage.store.folder import Entry, Store
from collage.store.samples import Samples

_MIX = 8  # samples, without an accuracy budget


@dataclass(frozen=True)
class Optimized:
    name: str
    result: Result
    path: Path


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


def optimize_store(store: Store, **keywords: Unpack[Keywords]) -> Iterator[Optimized | Skipped]:
    """One model's fault does not stop the others. Each has the whole budget."""
    if keywords.get("inputs") or keywords.get("shape"):
        raise InputError("A store has its own samples: leave out --inputs and --shape.")
    keywords["portable"] = True  # A program may bind its buffers, which takes one session.
    Options(**keywords | {"inputs": ()}).resolved_target()
    if not (entries := store.entries()):
        raise InputError(
            f"{store.folder} holds no model: record a Python program that uses ONNX Runtime."
        )
    for entry in entries:
        name = entry.folder.name[:8]
        try:
            name = f"{entry.about.name!r} ({name})"
            yield _optimized(name, entry, keywords)
        except InputError as error:
            yield Skipped(name, str(error))


def _optimized(name: str, entry: Entry, keywords: Keywords) -> Optimized:
    samples, own = Samples(entry.samples), keywords.copy()
    progress = own.get("progress") or (lambda message: None)
    if not (files := samples.files()):
        raise InputError("No call of it was recorded.")
    progress(f"Optimising {name}")
    is_decoder, outputs = _interface(entry.model)
    if outputs and (wanted := own.get("accuracy")):
        own["accuracy"] = terms_for(wanted, outputs)
        if not own["accuracy"]:
            progress(
                f"It stays exact: --accuracy names none of its outputs, such as {outputs[0]!r}"
            )
    if own.get("accuracy") and len(files) < FEWEST:
        progress(f"It stays exact: --accuracy needs {FEWEST} different calls, not {len(files)}")
        own["accuracy"] = None
    own["inputs"] = files if own.get("accuracy") or is_decoder else samples.mix(_MIX)
    own["threads"] = own.get("threads") or entry.about.threads
    result = optimize(entry.model, **own)
    result.save(path := entry.bundles / result.plan.target.instructions.name)
    return Optimized(name, result, path)


def _interface(path: Path) -> tuple[bool, list[str]]:
    """Whether it is a decoder, and its outputs. Why it cannot be read is for `optimize` to say."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except (DecodeError, OSError):
        return False, []
    return bool(caches_of(model)), [output.name for output in model.graph.output]
