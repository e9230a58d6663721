"""Finds backends by name. Collage's own and plug-ins alike are entry points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from collage.backends.backend import Backend, Backends
from collage.backends.declared import Declared
from collage.backends.provider_options import GRAPH_CAPTURE
from collage.backends.providers import NamedProvider, ProviderBackend, is_provider_name
from collage.errors import InputError, suggestion, summary
from collage.plan.decode import decoded
from collage.plan.target import HOST, BackendSpec, Target
from collage.plan.target_file import BACKEND_KEYS
from collage.runtime.providers import is_on

_KIND_ORDER = ("gpu", "kernel", "engine", "host")


def _entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="collage.backends")}


def installed_backends(target: Target) -> tuple[list[Backend], dict[str, str]]:
    """The GPU's, kernels, engines, the host; and for each plug-in that does not load, why."""
    backends, broken = [], {}
    for name in sorted(_entry_points()):
        try:
            backends.append(_create(BackendSpec(name), target))
        except InputError as error:
            broken[name] = str(error)
    return sorted(backends, key=lambda backend: _KIND_ORDER.index(backend.kind)), broken


def with_backends(target: Target, names: Sequence[str] | None) -> Target:
    """The target with just these backends; for None its own, or else all that are available."""
    if names is not None:
        return replace(target, backends=tuple(map(target.spec, dict.fromkeys(names))))
    if target.backends:
        return target
    available = (backend for backend in installed_backends(target)[0] if not backend.unavailable())
    return replace(target, backends=tuple(backend.spec for backend in available))


def backends_of(target: Target) -> Backends:
    """The target's backends. The host is always one of them, and last unless it is listed."""
    specs = {spec.name: spec for spec in (*target.backends, target.spec(HOST))}
    return {name: _create(spec, target) for name, spec in specs.items()}


def _create(spec: BackendSpec, target: Target) -> Backend:
    if spec.ops is not None and spec.name == HOST:
        raise InputError(f"{HOST!r} is the host and takes any op: remove its `ops`, or rename it.")
    if spec.ops is None and is_provider_name(spec.name) and spec.name not in _entry_points():
        _refuse_graph_capture(spec)
        return NamedProvider(spec, target)  # Its settings are the provider's to judge.
    kind = Declared if spec.ops is not None else _load(spec)
    _check_settings(spec, kind)
    return kind(spec, target)


def _check_settings(spec: BackendSpec, kind: type[Backend]) -> None:
    options: Mapping[str, type] = {}
    if issubclass(kind, ProviderBackend):
        _refuse_graph_capture(spec)
        options = kind.option_types
    for key, value in spec.settings.items():
        if key in options:
            decoded(options[key], value, f"In the backend {spec.name!r}, {key}")
            continue
        if key not in kind.default_settings:
            hint = suggestion(key, [*BACKEND_KEYS, *kind.default_settings, *options])
            raise InputError(f"The backend {spec.name!r} has the unknown key {key!r}. {hint}")
        default = kind.default_settings[key]
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise InputError(
                f"The backend {spec.name!r} has {key} = {value!r}: "
                f"give a value like its default, {default!r}."
            )


def _refuse_graph_capture(spec: BackendSpec) -> None:
    for key in GRAPH_CAPTURE:
        if is_on(spec.settings.get(key)):
            raise InputError(
                f"The backend {spec.name!r} has {key} on, which needs every call's tensors at the "
                "same addresses, and a bundle's are not: remove it."
            )


def _load(spec: BackendSpec) -> type[Backend]:
    entries = _entry_points()
    if spec.name not in entries:
        _check_settings(spec, Declared)  # A misspelt `ops` is the likelier mistake.
        raise InputError(
            f"No backend is called {spec.name!r}. {suggestion(spec.name, entries)} "
            "To declare one, give it `ops` in a target file."
        )
    try:
        kind = entries[spec.name].load()
        if not issubclass(kind, Backend):
            raise TypeError(f"{entries[spec.name].value} is not a Backend")
    except Exception as error:
        raise InputError(
            f"The plug-in {spec.name!r} does not load: {summary(error)}. Reinstall or remove it."
        ) from None
    return kind  # type: ignore[no-any-return]
