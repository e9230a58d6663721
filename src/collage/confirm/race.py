"""Races whole models end to end, and compares their outputs with the host's. Runs in a worker."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from collage.backends.backend import EngineBackend
from collage.confirm.accuracy import worst_error
from collage.cost.crowding import watch_crowding
from collage.cost.timing import Ratio, paired_ratio, race
from collage.graph.extract import seed_random_ops
from collage.graph.host import host_session, literal_session
from collage.plan.target import HOST
from collage.runtime import ort
from collage.runtime.manifest import Manifest, Step
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run, load_steps


@dataclass(frozen=True)
class Contender:
    name: str
    folder: Path
    steps: Sequence[Step]
    outputs: Sequence[str]

    def size(self) -> int:
        """The bytes of its steps' files."""
        named = (p for p in self.folder.iterdir() for s in self.steps if p.name.startswith(s.file))
        return sum(path.stat().st_size for path in named)

    def load(self, threads: int) -> Run:
        return load_steps(self.folder, self.steps, self.outputs, threads)


@dataclass(frozen=True)
class Times:
    rounds: dict[str, list[float]]  # seconds for one pass over the samples, by contender
    noise: Ratio  # of the host against itself
    crowding: float = 0.0  # the share of the needed cores that other programs took

    def seconds(self, name: str) -> float:
        return median(self.rounds[name])

    def speedup(self, name: str, over: str) -> Ratio:
        return paired_ratio(self.rounds[over], self.rounds[name])


def host_alone(bundle: Path, manifest: Manifest) -> Contender:
    inputs, outputs = ([a.name for a in side] for side in (manifest.inputs, manifest.outputs))
    step = Step(HOST, manifest.source, inputs, outputs, custom_ops=manifest.custom_ops)
    return Contender(HOST, bundle, [step], outputs)


def engine_alone(backend: EngineBackend, host: Contender, folder: Path) -> Contender:
    """The whole model on one engine, whatever that engine's rule says of it."""
    step = replace(
        host.steps[0], backend=backend.name, file=f"alone.{backend.name}", loader=backend.loader
    )
    backend.compile(host.folder / host.steps[0].file, folder / step.file)
    return Contender(backend.name, folder, [step], host.outputs)


def heats_of(contenders: Sequence[Contender]) -> list[list[Contender]]:
    """Groups that fit in memory together. The first contender, the host, is in each."""
    host, *others = contenders
    room = 2.5 * host.size() + 1e9  # Loading needs the rest of 4 times the model plus 2 GB.
    heats = [[host]]
    for contender in others:
        if len(heats[-1]) > 1 and sum(c.size() for c in (*heats[-1], contender)) > room:
            heats.append([host])
        heats[-1].append(contender)
    return heats


def run_race(
    contenders: Sequence[Contender], samples: Sequence[Feeds], threads: int, seconds: float
) -> Times:
    runs = {contender.name: contender.load(threads) for contender in contenders}
    twin = f"{HOST} again"
    crowding = watch_crowding(threads)
    rounds = race(runs | {twin: runs[HOST]}, samples, seconds)
    return Times(rounds, paired_ratio(rounds.pop(twin), rounds[HOST]), crowding())


def combined(heats: Sequence[Times]) -> Times:
    """Races that share only the host, as one: each round is rescaled to the first race's host."""
    pace = heats[0].rounds[HOST][: min(len(heat.rounds[HOST]) for heat in heats)]
    rounds = {
        name: [own[i] / heat.rounds[HOST][i] * seconds for i, seconds in enumerate(pace)]
        for heat in heats
        for name, own in heat.rounds.items()
    }
    noise = max((heat.noise for heat in heats), key=lambda r: max(r.high, 1 / r.low))
    return Times(rounds, noise, max(heat.crowding for heat in heats))


def outputs_of(
    contender: Contender, samples: Sequence[Feeds], untuned: Feeds | None, threads: int
) -> tuple[list[Any], Sequence[Any] | None]:
    """With random ops fixed: outputs for the samples, and for `untuned` unless it is refused."""
    with tempfile.TemporaryDirectory() as copies:
        steps = [_seeded(step, contender.folder, Path(copies)) for step in contender.steps]
        run = replace(contender, steps=steps).load(threads)
        outputs = [run(feeds) for feeds in samples]
        try:
            return outputs, None if untuned is None else run(untuned)
        except Exception:  # The model may not take that shape, and a kernel may decline it.
            return outputs, None


def _seeded(step: Step, folder: Path, copies: Path) -> Step:
    """The step, or a seeded copy if it draws numbers. Its own folder may be read-only."""
    if step.loader is not None:
        return step
    model = onnx.load(folder / step.file, load_external_data=False)
    size = model.ByteSize()
    seed_random_ops(model)
    if model.ByteSize() == size:
        return step
    for data in (*folder.glob(f"{step.file}.*"), *map(folder.joinpath, step.custom_ops)):
        shutil.copyfile(data, copies / data.name)
    (copies / step.file).write_bytes(model.SerializeToString())
    return replace(step, file=str(copies / step.file))


def host_noise(
    host: Contender, samples: Sequence[Feeds], expected: Sequence[Any], threads: int
) -> float:
    """How far the host's own outputs move without its optimisations, or when floats are nudged."""
    model = onnx.load(host.folder / host.steps[0].file, load_external_data=False)
    seed_random_ops(model)
    literal = literal_session(model, host.folder, threads)
    noise = worst_error([literal.run(None, feeds) for feeds in samples], expected)
    session = host_session(model, host.folder, ort.session_options(threads))
    nudged = ({name: _nudged(value) for name, value in feeds.items()} for feeds in samples)
    moved = worst_error([session.run(None, feeds) for feeds in nudged], expected)
    return max(value for value in (noise, moved, 0.0) if np.isfinite(value))


def _nudged(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return np.where(value == 0, value, np.nextafter(value, np.inf)) if is_float else value
