"""Measures within the budget. A candidate is timed in place, so its cuts are in its price."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import TypeVar

import numpy as np

from collage.backends.backend import KernelBackend
from collage.bundle.steps import Toolchain, write_steps
from collage.cost.playoff import heaviest
from collage.cost.profile import profile_host, profile_kernels
from collage.cost.runner import Runner
from collage.cost.timing import Ratio, paired_ratio, race, representatives
from collage.files import digest
from collage.graph.extract import whole_model
from collage.graph.graph import Graph
from collage.graph.host import host_session
from collage.graph.memory import release_memory
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Starved
from collage.plan.target import HOST
from collage.runtime import ort
from collage.runtime.ort import Feeds
from collage.runtime.steps import load_steps
from collage.workers.local import HUNG_AFTER, JobFailed, JobStarved

T = TypeVar("T")
Priced = Iterator[tuple[Candidate, Cost]]
Instances = list[Candidate]  # with one key

_MOST_INSTANCES = 4  # of one kernel in a trial
_GLANCE, _SECOND_LOOK = (1.5, 3), (4.0, 7)  # seconds and least rounds, for an engine's region


class Trials:
    def __init__(self, graph: Graph, samples: Sequence[Feeds], runner: Runner) -> None:
        self._graph, self._runner = graph, runner
        self._samples, self._sample_count = representatives(graph, samples), len(samples)
        self.prices: dict[str, list[float]] = defaultdict(list)  # each measured for a kernel
        self.longest = 0.0  # seconds of a trial
        self._started = time.monotonic()

    @cached_property
    def host_seconds(self) -> list[float]:
        runner, graph = self._runner, self._graph
        key = digest(graph.fingerprint, runner.context(HOST))
        if len(known := runner.cache.get("profile", key) or ()) == len(graph.nodes):
            return list(known)
        runner.progress("Profiling the model on ONNX Runtime")
        timing = runner.timer.fairly(partial(profile_host, graph, self._samples), HUNG_AFTER)
        seconds = [each * self._sample_count / len(self._samples) for each in timing.result]
        if not runner.timer.was_crowded:
            runner.cache.put("profile", key, f"{len(graph.nodes)} nodes", seconds)
        return seconds

    @cached_property
    def total(self) -> float:
        return max(sum(self.host_seconds), 1e-9)

    def on_host(self, candidate: Candidate) -> float:
        return sum(self.host_seconds[index] for index in candidate.region.indices)

    def has_time(self) -> bool:
        """For one more trial, and then for checking, building and racing the best plans."""
        if not self.longest:  # Without any trial there is no plan to keep time for.
            return self._runner.seconds_left > 0
        passes = 10 * self.total + 20 * self.total * len(self._samples) / self._sample_count
        afterwards = 20 + 2.5 * self.longest + passes
        reserve = min(afterwards, 0.55 * (self._runner.deadline - self._started))
        return self._runner.seconds_left > reserve + self.longest

    def next_kernels(self, pending: list[Instances], doing: str) -> tuple[Priced, list[Instances]]:
        """The results of as many trials as run at once, and the kernels that are left."""
        trials: list[Priced] = []
        while pending and len(trials) < self._runner.workers.size:
            trial, pending = _next_trial(pending)
            self._runner.progress(f"{doing}: {len(trial)} now, {len(pending)} waiting")
            trials.append(self._trial(trial))
        return self._runner.workers.side_by_side(trials), pending

    def _trial(self, trial: Sequence[tuple[Instances, Instances]]) -> Priced:
        """For each kernel: all its instances, and those that go into this trial."""
        runner = self._runner
        toolchain, failures = runner.compile(c for _, placed in trial for c in placed)
        for instances, placed in trial:
            if reasons := [failures[c] for c in placed if c in failures]:
                yield from priced_alike(instances, Invalid(reasons[0]))
        trial = [entry for entry in trial if failures.keys().isdisjoint(entry[1])]
        kernels = [candidate for _, placed in trial for candidate in placed]
        if not kernels:
            return
        try:
            job = partial(profile_kernels, self._graph, kernels, toolchain, self._samples)
            shares = iter(self._timed(job))
        except JobFailed as failure:
            if len(trial) == 1:
                yield from priced_alike(trial[0][0], invalid(failure))
                return
            for half in (trial[: len(trial) // 2], trial[len(trial) // 2 :]):
                if self.has_time():
                    yield from self._trial(half)
            return
        for instances, placed in trial:
            rounds = np.mean([next(shares) for _ in placed], axis=0) * self.total
            low, middle, high = map(float, np.quantile(rounds, [0.25, 0.5, 0.75]))
            (prices := self.prices[placed[0].key]).append(middle + self._setting_up(placed[0]))
            yield from priced_alike(instances, Seconds(median(prices), (high - low) / 2))

    def _setting_up(self, kernel: Candidate) -> float:
        """Where sizes other than the batch are open, each call may bring a new shape."""
        backend, graph = self._runner.backends[kernel.backend], self._graph
        assert isinstance(backend, KernelBackend)
        batches = {(graph.values[argument.name].dims or (None,))[0] for argument in graph.inputs}
        shapes = [value.dims or (None,) for value in kernel.region.outputs]
        sizes = [size for first, *rest in shapes for size in (*rest, *{first} - (batches - {None}))]
        is_fixed = all(isinstance(size, int) for size in sizes)
        return 0.0 if is_fixed else backend.new_shape_seconds * self._sample_count

    def engine(self, candidate: Candidate, to_beat: float) -> Cost:
        """The whole model's noise falls on one region here, so a gain must show twice."""

        def price(ratio: float) -> float:
            return max(self.on_host(candidate) + (ratio - 1) * self.total, 0.0)

        runner = self._runner
        job = partial(_against_host, candidate, Toolchain(runner.backends, {}), self._samples)
        try:
            runner.progress(f"Measuring {candidate}")
            ratio = self._timed(partial(job, *_GLANCE))
            seconds = price(ratio.value)
            if seconds < to_beat:
                seconds = price(ratio.high)
                if self.has_time():
                    runner.progress(f"Measuring {candidate} again")
                    ratio = self._timed(partial(job, *_SECOND_LOOK))
                    seconds = price(ratio.value)
        except JobFailed as failure:
            return invalid(failure)
        return Seconds(seconds, (ratio.high - ratio.low) / 2 * self.total)

    def _timed(self, job: Callable[[int], T]) -> T:
        timing = self._runner.timer.fairly(job, self._patience())
        self.longest = max(self.longest, timing.seconds)
        return timing.result

    def _patience(self) -> float:
        """After this long a trial counts as hung."""
        return max(self._runner.seconds_left / 3, 10 + 5 * self.longest + 30 * self.total)


def _next_trial(
    pending: Sequence[Instances],
) -> tuple[list[tuple[Instances, Instances]], list[Instances]]:
    """The kernels that fit one trial, each with the instances that it gets; and the rest."""
    rivals = Counter(heaviest(c.region) for instances in pending for c in instances)
    taken: set[int] = set()
    trial, later = [], []
    for instances in pending:
        fair_share = len(instances) // rivals[heaviest(instances[0].region)]
        quota = min(max(fair_share, 1), _MOST_INSTANCES)
        placed: Instances = []
        for candidate in reversed(instances):
            if len(placed) < quota and taken.isdisjoint(candidate.region.indices):
                placed.append(candidate)
                taken.update(candidate.region.indices)
        if placed:
            trial.append((instances, placed))
        else:
            later.append(instances)
    return trial, later


def invalid(failure: JobFailed) -> Invalid:
    return (Starved if isinstance(failure, JobStarved) else Invalid)(str(failure))


def priced_alike(instances: Instances, cost: Cost) -> Priced:
    return ((candidate, cost) for candidate in instances)


def _against_host(
    candidate: Candidate,
    toolchain: Toolchain,
    samples: Sequence[Feeds],
    seconds: float,
    least_rounds: int,
    threads: int,
) -> Ratio:
    """The model's time with one region on an engine, over its time on the host alone."""
    graph = candidate.region.graph
    with tempfile.TemporaryDirectory() as name:
        steps = write_steps(graph, [candidate], toolchain, Path(name))
        release_memory()
        host = host_session(whole_model(graph), graph.folder, ort.session_options(threads))
        mixed = load_steps(Path(name), steps, [output.name for output in graph.outputs], threads)
        contenders = {"mixed": mixed, "host": lambda feeds: host.run(None, feeds)}
        times = race(contenders, samples, seconds, least_rounds)
    return paired_ratio(times["mixed"], times["host"])
