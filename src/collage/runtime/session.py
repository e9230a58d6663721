"""A loaded bundle."""

import ctypes
import logging
import os
import pkgutil
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from collage.errors import CollageError, DeviceError, InputError, suggestion, summary
from collage.files import StrPath
from collage.plan.machine import usable_cpus
from collage.runtime import ort
from collage.runtime.feeds import checked
from collage.runtime.manifest import Argument, Step, read_manifest
from collage.runtime.snapshot import Snapshots
from collage.runtime.steps import Run, load_steps

_LOG = logging.getLogger("collage")


class Session:
    """Runs a bundle as `onnxruntime.InferenceSession` runs a model. Thread-safe."""

    def __init__(self, snapshots: Snapshots, threads: int, steps: Run | None) -> None:
        """Without compiled `steps`, it runs the model for plain ONNX Runtime."""
        manifest = snapshots.manifest
        self._snapshots, self._manifest, self._threads = snapshots, manifest, threads
        self._names = [output.name for output in manifest.outputs]
        self._source: ort.HostSession | None = None
        self._source_lock = threading.Lock()
        is_one_session = len(manifest.steps) == 1 and manifest.steps[0].loader is None
        self._host_checks = is_one_session and manifest.frozen is None
        self._is_plain = steps is None
        self._run = steps or self._plain_host()

    def run(
        self, output_names: Sequence[str] | None, input_feed: ort.Feeds, run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them for None. They belong to the caller."""
        for name in output_names or ():
            if name not in self._names:
                hint = suggestion(name, self._names)
                raise InputError(f"The model has no output {name!r}. {hint}")
        feeds = input_feed if self._host_checks else checked(input_feed, self._manifest)
        try:
            outputs = self._run(feeds)
        except Exception as error:
            feeds = checked(input_feed, self._manifest)
            if self._is_plain:
                raise
            # A kernel declines what it is not exact for, and an engine may refuse what the host
            # accepts. The host has the last word, and its error is the one that callers know.
            outputs = self._plain_host()(feeds)
            message = f"This call ran on plain ONNX Runtime, which is slower: {summary(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if output_names:
            return [outputs[self._names.index(name)] for name in output_names]
        return list(outputs)

    def get_inputs(self) -> list[Argument]:
        return deepcopy(self._manifest.inputs)

    def get_outputs(self) -> list[Argument]:
        return deepcopy(self._manifest.outputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return deepcopy(self._manifest.overridable)

    def get_providers(self) -> list[str]:
        """Callers ask this to learn where their arrays belong, which is always on the CPU."""
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> SimpleNamespace:
        return deepcopy(self._metadata)

    @cached_property
    def _metadata(self) -> SimpleNamespace:
        session = self._source or self._open_source(ort.session_options(1, optimize=False))
        found = session.get_modelmeta()  # Its fields are copied, as it keeps the weights alive.
        return SimpleNamespace(**{n: getattr(found, n) for n in dir(found) if n[0] != "_"})

    def _plain_host(self) -> Run:
        with self._source_lock:
            if self._source is None:
                self._source = self._open_source(ort.session_options(self._threads))
            return partial(self._source.run, self._names)

    def _open_source(self, options: Any) -> ort.HostSession:
        manifest, snapshots = self._manifest, self._snapshots
        with snapshots.of(manifest.source_files) as copy, _loading(snapshots.folder):
            libraries = [snapshots.library(copy, name) for name in manifest.custom_ops]
            return ort.open_session(copy / manifest.source, options, libraries)


def load(bundle: StrPath, *, threads: int | None = None, strict: bool = False) -> Session:
    """Load a bundle. It holds native code, so loading it means trusting it.

    Where the CPU, a device or an engine's version does not fit the bundle, the model runs on plain
    ONNX Runtime with a warning; `strict` refuses instead. `threads` defaults to the plan's, or to
    the usable CPUs if they are fewer. The session does not depend on the folder afterwards.
    """
    folder = Path(os.path.realpath(bundle))  # A link may be repointed while the files are read.
    manifest = read_manifest(folder)
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}, but must be 1 or more.")
    threads = threads or min(manifest.threads, usable_cpus())
    snapshots = Snapshots(folder, manifest)
    try:
        steps = _compiled_steps(snapshots, threads)
    except DeviceError as misfit:
        problem = f"The bundle {folder} does not fit this machine: {misfit}."
        if strict:
            raise InputError(f"{problem} Optimise the model here.") from None
        advice = "It runs on plain ONNX Runtime; optimise the model here to get the speed back."
        warnings.warn(f"{problem} {advice}", RuntimeWarning, stacklevel=2)
        steps = None
    if steps is not None:
        try:  # Hashing is slow, and is done anyway before the model is first used.
            snapshots.keep(manifest.source_files, hashed=strict)
        except InputError as error:
            if strict:
                raise
            message = f"{error} Until then, a call that the bundle declines will fail."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Session(snapshots, threads, steps)


def _compiled_steps(snapshots: Snapshots, threads: int) -> Run | None:
    """None if the bundle has none. Raises a DeviceError if they cannot run on this machine."""
    manifest = snapshots.manifest
    if misfit := manifest.misfit():
        raise DeviceError(misfit)
    if manifest.steps[0].file == manifest.source:
        return None
    names = {name for step in manifest.steps for name in step.files}
    with snapshots.of(names) as copy, _loading(snapshots.folder):
        steps = [_located(step, snapshots, copy) for step in manifest.steps]
        run = load_steps(copy, steps, [output.name for output in manifest.outputs], threads)
        library = next(filter(None, (step.library for step in steps)), None)
        return _logging_plain_paths(run, ctypes.CDLL(library)) if library else run


def _logging_plain_paths(run: Run, library: ctypes.CDLL) -> Run:
    if not hasattr(library, "collage_plain_paths"):  # The first release had none.
        return run
    taken = ctypes.c_int64.in_dll(library, "collage_plain_paths")

    def logged(feeds: ort.Feeds) -> Sequence[Any]:
        before, outputs = taken.value, run(feeds)
        if count := taken.value - before:
            _LOG.info("Kernels declined %d layers of this call, which took a slower path.", count)
        return outputs

    return logged


def _located(step: Step, snapshots: Snapshots, copy: Path) -> Step:
    """The step with paths for its libraries. Its native code is loaded, or found not to fit."""
    library = None
    try:  # The system's C and C++ libraries may be older than that code needs.
        if step.loader:
            pkgutil.resolve_name(step.loader)
        if step.library:
            library = snapshots.library(copy, step.library)
            ort.session_options(1, library=Path(library))
    except Exception as error:
        what = f"{step.backend} does" if step.loader else "its kernels do"
        raise DeviceError(f"{what} not load ({summary(error)})") from None
    if step.loader and not step.loader.startswith("collage."):
        # A plug-in may read its file at any time, and the copy does not last.
        return replace(step, file=str(snapshots.folder / step.file))
    custom_ops = [snapshots.library(copy, name) for name in step.custom_ops]
    return replace(step, library=library, custom_ops=custom_ops)


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    """An engine's own error names a copy, which means nothing to the user."""
    try:
        yield
    except (CollageError, MemoryError):
        raise
    except Exception as error:
        raise CollageError(f"The bundle {folder} does not load: {summary(error)}") from error
