"""A loaded bundle."""

import ctypes
import logging
import os
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from collage.errors import CollageError, DeviceError, InputError, suggestion, summary
from collage.plan.machine import usable_cpus
from collage.runtime import ort
from collage.runtime.feeds import FeedError, checked
from collage.runtime.manifest import Argument, Step, fittest, read_manifest
from collage.runtime.settings import Providers, Settings
from collage.runtime.snapshot import Snapshots
from collage.runtime.steps import load_steps, open_host_step

_LOG = logging.getLogger("collage")
_CALLER = 3  # the level in the stack, beyond the session's method
_NO_FALLBACK = "This bundle cannot run on plain ONNX Runtime: build it without --no-fallback."

_Run = Callable[[ort.Feeds, Any], Sequence[Any]]  # of feeds and run options


class Bundle:
    """Its public methods are those of the host's session. Thread-safe."""

    def __init__(self, path: Path, settings: Settings, strict: bool = False) -> None:
        # A link may be repointed while the files are read.
        self._path, self._settings, self._strict = Path(os.path.realpath(path)), settings, strict
        folder = fittest(self._path)
        manifest = self._manifest = read_manifest(folder)
        self.source = folder / (manifest.source or manifest.steps[0].file)
        self._snapshots = Snapshots(folder, manifest)
        self._threads = settings.threads or min(manifest.threads, usable_cpus())
        self._names = [output.name for output in manifest.outputs]
        self._is_one_session = len(manifest.steps) == 1 and manifest.steps[0].loader is None
        self._host_checks = self._is_one_session and manifest.frozen is None
        self._compiled: ort.HostSession | None = None
        self._source: ort.HostSession | None = None
        self._source_lock = threading.Lock()
        steps = None if settings.providers else self._fitting_steps()
        self._is_plain = steps is None
        self._run = steps or partial(self._plain_host().run, self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path, self._settings, self._strict)

    def run(
        self, output_names: Sequence[str] | None, input_feed: ort.Feeds, run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them for None. They belong to the caller."""
        for name in output_names or ():
            if name not in self._names:
                hint = suggestion(name, self._names)
                raise FeedError(f"The model has no output {name!r}. {hint}")
        feeds = input_feed if self._host_checks else checked(input_feed, self._manifest)
        try:
            outputs = self._run(feeds, run_options)
        except Exception as error:
            feeds = checked(input_feed, self._manifest)
            if self._is_plain or (self._compiled and run_options and run_options.terminate):
                raise
            if not self._manifest.source:
                error.add_note(_NO_FALLBACK)
                raise
            # A kernel declines what it is not exact for, and an engine may refuse what the host
            # accepts. The host has the last word, and its error is the one that callers know.
            outputs = self._plain_host().run(self._names, feeds, run_options)
            message = f"This call ran on plain ONNX Runtime, which is slower: {summary(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=_CALLER)
        if output_names:
            return [outputs[self._names.index(name)] for name in output_names]
        return list(outputs)

    def get_inputs(self) -> list[Argument]:
        return deepcopy(self._manifest.inputs)

    def get_outputs(self) -> list[Argument]:
        return deepcopy(self._manifest.outputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return deepcopy(self._manifest.overridable)

    def get_modelmeta(self) -> SimpleNamespace:
        return deepcopy(self._metadata)

    def get_session_options(self) -> Any:
        return self._settings.applied_to(ort.SessionOptions())

    def get_providers(self) -> list[str]:
        """Callers ask this to learn where their arrays belong, which for steps is on the CPU."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if not self._is_plain:
            return {ort.CPU: {}}
        options = self.host.get_provider_options()
        return {name: options[name] for name in self.host.get_providers()}

    def set_providers(
        self, providers: Providers = None, provider_options: Providers = None
    ) -> None:
        if (settings := self._settings.on(providers, provider_options)) != self._settings:
            self.__dict__ = vars(type(self)(self._path, settings, self._strict))

    @cached_property
    def host(self) -> ort.HostSession:
        """The one session of the host that can answer any call."""
        if self._compiled and self._host_checks:
            return self._compiled
        if not self._is_plain and self._manifest.source:
            warnings.warn(
                "This bundle is fast only in `run`. IO binding and the like get plain ONNX "
                "Runtime: optimise the model with --portable and without --freeze to change that.",
                RuntimeWarning,
                stacklevel=1,
            )
        return self._plain_host()

    @cached_property
    def _metadata(self) -> SimpleNamespace:
        session = self._source if self._manifest.source else self._compiled
        session = session or self._open_source(ort.session_options(1, optimize=False))
        found = session.get_modelmeta()  # Its fields are copied, as it keeps the weights alive.
        return SimpleNamespace(**{n: getattr(found, n) for n in dir(found) if n[0] != "_"})

    def _plain_host(self) -> ort.HostSession:
        with self._source_lock:
            if self._source is None:
                settings = self._settings
                options = settings.applied_to(ort.session_options(self._threads))
                providers = settings.providers, settings.provider_options
                self._source = self._open_source(options, *providers)
            return self._source

    def _open_source(self, options: Any, *providers: Providers) -> ort.HostSession:
        manifest, snapshots = self._manifest, self._snapshots
        if not manifest.source:
            raise InputError(_NO_FALLBACK)
        with snapshots.of(manifest.source_files) as copy, _loading(snapshots.folder):
            libraries = [snapshots.library(copy, name) for name in manifest.custom_ops]
            return ort.open_session(copy / manifest.source, options, libraries, *providers)

    def _fitting_steps(self) -> _Run | None:
        """None if the model is to run on plain ONNX Runtime."""
        try:
            steps = self._compiled_steps()
        except DeviceError as misfit:
            problem = f"The bundle {self._snapshots.folder} does not fit this machine: {misfit}."
            if self._strict or not self._manifest.source:
                raise InputError(f"{problem} Optimise the model here.") from None
            advice = "It runs on plain ONNX Runtime; optimise the model here to get the speed back."
            warnings.warn(f"{problem} {advice}", RuntimeWarning, stacklevel=_CALLER + 1)
            return None
        if steps is not None:
            try:  # Hashing is slow, and is done anyway before the model is first used.
                self._snapshots.keep(self._manifest.source_files, hashed=self._strict)
            except InputError as error:
                if self._strict:
                    raise
                message = f"{error} Until then, a call that the bundle declines will fail."
                warnings.warn(message, RuntimeWarning, stacklevel=_CALLER + 1)
        return steps

    def _compiled_steps(self) -> _Run | None:
        """None if the bundle has none. Raises a DeviceError if they cannot run on this machine."""
        manifest, snapshots = self._manifest, self._snapshots
        if misfit := manifest.misfit():
            raise DeviceError(misfit)
        if manifest.is_host_alone:
            return None
        names = {name for step in manifest.steps for name in step.files}
        with snapshots.of(names) as copy, _loading(snapshots.folder):
            steps = [_located(step, snapshots, copy) for step in manifest.steps]
            try:
                run = self._load(copy, steps)
            except Exception as error:
                if manifest.host_version in ("", ort.VERSION) or not ort.has_raised(error):
                    raise
                raise DeviceError(
                    f"ONNX Runtime {ort.VERSION} lacks something of {manifest.host_version}, "
                    f"which built it ({summary(error)})"
                ) from None
            library = next(filter(None, (step.library for step in steps)), None)
            return _logging_plain_paths(run, ctypes.CDLL(library)) if library else run

    def _load(self, folder: Path, steps: Sequence[Step]) -> _Run:
        if self._is_one_session:
            self._compiled = open_host_step(folder, steps[0], self._threads, self._settings)
            return partial(self._compiled.run, self._names)
        run = load_steps(folder, steps, self._names, self._threads)
        return lambda feeds, run_options: run(feeds)


def _logging_plain_paths(run: _Run, library: ctypes.CDLL) -> _Run:
    if not hasattr(library, "collage_plain_paths"):  # The first release had none.
        return run
    taken = ctypes.c_int64.in_dll(library, "collage_plain_paths")

    def logged(feeds: ort.Feeds, run_options: Any) -> Sequence[Any]:
        before, outputs = taken.value, run(feeds, run_options)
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
