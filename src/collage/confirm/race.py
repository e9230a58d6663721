"""Races whole models end to end, and compares their outputs with the host's. Runs in a worker."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import onnx

from collage.backends.backend import EngineBackend
from collage.confirm.untuned import Cases
from collage.cost.timing import Ratio, paired_ratio, race
from collage.graph.extract import seed_random_ops
from collage.plan.machine import usable_memory
from collage.plan.target import HOST
from collage.runtime.manifest import Manifest, Step
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run, load_steps

TWIN = f"{HOST} again"


@dataclass(frozen=True)
class Contender:
    name: str
    folder: Path
    steps: Sequence[Step]
    outputs: Sequence[str]
    budgeted: Collection[str] = ()  # the outputs that it lowers, which an accuracy budget judges

    def size(self) -> int:
        """About the bytes that it takes once loaded. Packing may double the kernels' weights."""
        names = tuple(name for step in self.steps for name in (step.file, *step.needs))
        files = (path for path in self.folder.iterdir() if path.name.startswith(names))
        has_kernels = any(step.library for step in self.steps)
        return sum(p.stat().st_size * (1 + (has_kernels and p.suffix == ".kernels")) for p in files)

    def load(self, threads: int) -> Run:
        return load_steps(self.folder, self.steps, self.outputs, threads)


@dataclass(frozen=True)
class Times:
    """A contender that left the race early has fewer rounds, which are the first ones."""

    rounds: dict[str, list[float]]  # seconds for one pass over the timed samples, by contender
    crowding: float = 0.0  # the share of the needed cores that other programs took
    legs: int = 1  # each on sessions of its own
    threads: int = 0  # where only the free cores were used

    @property
    def noise(self) -> Ratio:
        """The host against itself."""
        return self.speedup(HOST, over=TWIN)

    def seconds(self, name: str) -> float:
        return median(self.rounds[name])

    def speedup(self, name: str, over: str) -> Ratio:
        shared = min(len(self.rounds[name]), len(self.rounds[over]))
        return paired_ratio(self.rounds[over][:shared], self.rounds[name][:shared])

    def then(self, leg: "Times") -> "Times":
        rounds = {name: own + leg.rounds.get(name, []) for name, own in self.rounds.items()}
        return replace(self, rounds=rounds, legs=self.legs + 1)


def host_alone(bundle: Path, manifest: Manifest) -> Contender:
    inputs, outputs = ([a.name for a in side] for side in (manifest.inputs, manifest.outputs))
    libraries, needs = manifest.custom_ops, manifest.source_needs
    step = Step(HOST, manifest.source, inputs, outputs, custom_ops=libraries, needs=needs)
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
    # Loading needs the rest of 4 times the model plus 2 GB, or of what there is.
    room = min(2.5 * host.size() + 1e9, 0.5 * usable_memory())
    heats = [[host]]
    for contender in others:
        if len(heats[-1]) > 1 and sum(c.size() for c in (*heats[-1], contender)) > room:
            heats.append([host])
        heats[-1].append(contender)
    return heats


def run_race(
    contenders: Sequence[Contender], samples: Sequence[Feeds], seconds: float, threads: int
) -> Times:
    runs = {contender.name: contender.load(threads) for contender in contenders}
    return Times(race(runs | {TWIN: runs[HOST]}, samples, seconds))


def combined(heats: Sequence[Times]) -> Times:
    """Races that share only the host, as one: each round is rescaled to the first race's host."""
    pace = heats[0].rounds[HOST][: min(len(heat.rounds[HOST]) for heat in heats)]
    steadiest_first = sorted(heats, key=lambda heat: max(heat.noise.high, 1 / heat.noise.low))
    rounds = {
        name: [own[i] / heat.rounds[HOST][i] * seconds for i, seconds in enumerate(pace)]
        for heat in steadiest_first
        for name, own in heat.rounds.items()
    }
    return replace(max(heats, key=lambda heat: (heat.crowding, heat.threads)), rounds=rounds)


@contextmanager
def seeded(contender: Contender, threads: int) -> Iterator[Run]:
    """With random ops fixed."""
    with tempfile.TemporaryDirectory() as copies:
        steps = [_seeded(step, contender.folder, Path(copies)) for step in contender.steps]
        yield replace(contender, steps=steps).load(threads)


def outputs_of(contender: Contender, cases: Cases, threads: int) -> list[Sequence[Any] | None]:
    with seeded(contender, threads) as run:
        return cases.outputs(run, cases.all)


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
