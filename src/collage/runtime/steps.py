"""Runs a bundle's steps in turn."""

import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collage.runtime import ort
from collage.runtime.manifest import Step
from collage.runtime.ort import Feeds
from collage.runtime.providers import ProviderEngine
from collage.runtime.settings import Settings

Run = Callable[[Feeds], Sequence[Any]]

# Idle threads that spin would take the cores from the next step's engine.
_AMONG_ENGINES = Settings(entries={"session.force_spinning_stop": "1"})


@dataclass(frozen=True)
class _Call:
    """A loaded step. A key is a value's name, or (name, memory) for its copy on a device."""

    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    run: Callable[[Mapping[Any, Any]], Sequence[Any]]


def load_steps(folder: Path, steps: Sequence[Step], outputs: Sequence[str], threads: int) -> Run:
    """A function from feeds to the values of `outputs`."""
    alone = len(steps) == 1 and steps[0].outputs == list(outputs)
    engines = {
        position: pkgutil.resolve_name(step.loader)(folder / step.file, threads)
        for position, step in enumerate(steps)
        if step.loader is not None
    }
    calls = [
        _engine_call(step, engines[position])
        if position in engines
        else _host_call(folder, step, threads, alone=alone)
        for position, step in enumerate(steps)
    ]
    if alone:
        return calls[0].run
    devices = {i: e for i, e in engines.items() if isinstance(e, ProviderEngine) and e.memory}
    run = _in_sequence(_kept_on_devices(calls, devices, outputs), outputs)
    if not devices:
        return run

    def run_in_turn(feeds: Feeds) -> Sequence[Any]:
        with ExitStack() as turns:
            for engine in devices.values():
                turns.enter_context(engine.turn)
            return run(feeds)

    return run_in_turn


def _in_sequence(calls: Sequence[_Call], outputs: Sequence[str]) -> Run:
    last_reader = {key: call for call in calls for key in call.inputs if key not in outputs}
    spent = [[key for key in call.inputs if last_reader.get(key) is call] for call in calls]

    def run(feeds: Feeds) -> Sequence[Any]:
        values: dict[Any, Any] = dict(feeds)
        for call, keys in zip(calls, spent, strict=True):
            values.update(zip(call.outputs, call.run(values), strict=True))
            for key in keys:
                values.pop(key, None)
        return [values[name] for name in outputs]

    return run


def _kept_on_devices(
    calls: Sequence[_Call], devices: Mapping[int, ProviderEngine], outputs: Sequence[str]
) -> list[_Call]:
    """A device's later steps read its tensors in place. The host gets only those that it needs."""
    made = {(name, engine.memory) for i, engine in devices.items() for name in calls[i].outputs}
    inputs = [call.inputs for call in calls]
    for i, engine in devices.items():
        inputs[i] = [key if (key := (name, engine.memory)) in made else name for name in inputs[i]]
    needed = {*outputs, *(key for keys in inputs for key in keys)}

    def on_device(position: int) -> _Call:
        engine, keys, names = devices[position], inputs[position], calls[position].outputs
        fetched = [str(name) for name in names if name in needed]
        kept = [str(name) for name in names if (name, engine.memory) in needed]
        return _Call(
            keys,
            [*fetched, *((name, engine.memory) for name in kept)],
            lambda values: engine.run_keeping([values[key] for key in keys], fetched, kept),
        )

    return [on_device(i) if i in devices else call for i, call in enumerate(calls)]


def _engine_call(step: Step, engine: Callable[[Sequence[Any]], Sequence[Any]]) -> _Call:
    return _Call(step.inputs, step.outputs, lambda values: engine([values[n] for n in step.inputs]))


def open_host_step(folder: Path, step: Step, threads: int, settings: Settings) -> ort.HostSession:
    library = folder / step.library if step.library else None
    optimize = library is None or step.cross_built
    options = ort.session_options(threads, optimize=optimize, library=library)
    # A plan of its memory serves one shape, and is kept on top of what the first call took.
    options.enable_mem_pattern = not step.open_sizes
    return ort.open_session(folder / step.file, settings.applied_to(options), step.custom_ops)


def _host_call(folder: Path, step: Step, threads: int, *, alone: bool) -> _Call:
    session = open_host_step(folder, step, threads, Settings() if alone else _AMONG_ENGINES)

    def run(values: Feeds) -> Sequence[Any]:
        feeds = values if alone else {name: values[name] for name in step.inputs if name in values}
        return session.run(step.outputs, feeds)  # type: ignore[no-any-return]

    return _Call(step.inputs, step.outputs, run)
