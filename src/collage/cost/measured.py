"""The estimator that measures. Every candidate is timed in place, so its cuts are in its price."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from collage.backends.backend import EngineBackend
from collage.bundle.steps import Toolchain, write_steps
from collage.cost.lab import Lab
from collage.cost.profile import profile_host, profile_kernels
from collage.cost.timing import Ratio, paired_ratio, race
from collage.cost.workers import JobFailed
from collage.files import digest
from collage.graph.extract import whole_model
from collage.graph.graph import Graph
from collage.graph.host import host_session
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Unknown
from collage.plan.target import HOST
from collage.rules import Offer
from collage.runtime import ort
from collage.runtime.ort import Feeds
from collage.runtime.steps import load_steps

Priced = Iterator[tuple[Candidate, Cost]]
Instances = list[Candidate]  # with one key

# The least share of the model's time for which a kernel's first, second and further variants are
# measured, and an engine's region.
_KERNEL_SHARES = (0.001, 0.005, 0.012)
_ENGINE_SHARE = 0.1
_OUT_OF_BUDGET = Unknown("the budget ran out before it was measured")


class MeasuredEstimator:
    cache_key = "measure"

    def __init__(self, graph: Graph, samples: Sequence[Feeds], lab: Lab) -> None:
        self._graph, self._samples, self._lab = graph, samples, lab
        self._longest_trial = 0.0
        self._started = time.monotonic()

    @cached_property
    def _host_seconds(self) -> list[float]:
        lab, graph = self._lab, self._graph

        def measure() -> list[float]:
            lab.progress("Profiling the model on ONNX Runtime")
            return lab.workers.call(profile_host, graph, self._samples, lab.target.threads)

        key = digest(graph.fingerprint, lab.context(HOST))
        return lab.cache.remember("profile", key, f"{len(graph.nodes)} nodes", measure)

    @cached_property
    def _total(self) -> float:
        return max(sum(self._host_seconds), 1e-9)

    def _on_host(self, candidate: Candidate) -> float:
        return sum(self._host_seconds[index] for index in candidate.region.indices)

    def _share(self, instances: Instances) -> float:
        return sum(map(self._on_host, instances)) / self._total

    def _has_time(self) -> bool:
        """For one more trial, and then for checking, building and racing the best plans."""
        afterwards = 12 + 2.5 * self._longest_trial + 24 * self._total
        reserve = min(afterwards, 0.55 * (self._lab.deadline - self._started))
        return self._lab.seconds_left > reserve + self._longest_trial

    def estimate(self, candidates: Sequence[Candidate]) -> Priced:
        by_key: dict[str, Instances] = defaultdict(list)
        for candidate in candidates:
            if candidate.on_host:
                yield candidate, Seconds(self._on_host(candidate))
            else:
                by_key[candidate.key].append(candidate)
        kernels, engines = [], []
        for instances in sorted(by_key.values(), key=self._share, reverse=True):
            backend = self._lab.backends[instances[0].backend]
            is_engine = isinstance(backend, EngineBackend)
            rank = 0 if is_engine else self._rank(instances[0])
            least = _ENGINE_SHARE if is_engine else _KERNEL_SHARES[min(rank, 2)]
            if self._share(instances[:1] if is_engine else instances) < least:
                yield from _all(
                    instances, Unknown("it takes too little time to be worth measuring")
                )
            elif is_engine:
                engines.append(instances)
            else:
                kernels.append((rank, instances))
        # The budget goes where the time is: kernels, then engines from the largest region down.
        yield from self._time_kernels(
            [instances for _, instances in sorted(kernels, key=lambda k: k[0])]
        )
        for instances in engines:
            cost = self._time_engine(instances[0]) if self._has_time() else _OUT_OF_BUDGET
            yield from _all(instances, cost)

    def _rank(self, candidate: Candidate) -> int:
        backend = self._lab.backends[candidate.backend]
        return list(backend.variants(Offer(candidate.region, candidate.label))).index(
            candidate.variant
        )

    def _time_kernels(self, pending: list[Instances]) -> Priced:
        """Each trial swaps in all instances of as many kernels as do not overlap."""
        while pending and self._has_time():
            taken: set[int] = set()
            trial, later = [], []
            for instances in pending:
                free = []
                for candidate in instances:
                    if taken.isdisjoint(candidate.region.indices):
                        free.append(candidate)
                        taken.update(candidate.region.indices)
                trial.append((instances, free)) if free else later.append(instances)
            self._lab.progress(f"Measuring {len(trial)} kernels, with {len(later)} to follow")
            yield from self._trial(trial)
            pending = later
        for instances in pending:
            yield from _all(instances, _OUT_OF_BUDGET)

    def _trial(self, trial: Sequence[tuple[Instances, Instances]]) -> Priced:
        """For each kernel: all its instances, and those that go into this trial."""
        lab = self._lab
        toolchain, failures = lab.compile(placed[0] for _, placed in trial)
        for instances, placed in trial:
            if placed[0] in failures:
                yield from _all(instances, Invalid(failures[placed[0]]))
        trial = [entry for entry in trial if entry[1][0] not in failures]
        kernels = [candidate for _, placed in trial for candidate in placed]
        if not kernels:
            return
        start = time.monotonic()
        try:
            arguments = self._graph, kernels, toolchain, self._samples, lab.target.threads
            shares = iter(lab.workers.call_within(self._patience(), profile_kernels, *arguments))
        except JobFailed as failure:
            if len(trial) == 1:
                yield from _all(trial[0][0], Invalid(str(failure)))
                return
            for half in (trial[: len(trial) // 2], trial[len(trial) // 2 :]):
                if self._has_time():
                    yield from self._trial(half)
            return
        self._longest_trial = max(self._longest_trial, time.monotonic() - start)
        for instances, placed in trial:
            rounds = np.mean([next(shares) for _ in placed], axis=0) * self._total
            low, middle, high = map(float, np.quantile(rounds, [0.25, 0.5, 0.75]))
            yield from _all(instances, Seconds(middle, (high - low) / 2))

    def _time_engine(self, candidate: Candidate) -> Cost:
        lab, start = self._lab, time.monotonic()
        lab.progress(f"Measuring {candidate}")
        arguments = candidate, Toolchain(lab.backends, {}), self._samples, lab.target.threads
        try:
            ratio = lab.workers.call_within(self._patience(), _against_host, *arguments)
        except JobFailed as failure:
            return Invalid(str(failure))
        self._longest_trial = max(self._longest_trial, time.monotonic() - start)
        seconds = self._on_host(candidate) + (ratio.value - 1) * self._total
        return Seconds(max(seconds, 0.0), (ratio.high - ratio.low) / 2 * self._total)

    def _patience(self) -> float:
        """After this long a trial counts as hung."""
        return max(self._lab.seconds_left / 3, 10 + 5 * self._longest_trial + 30 * self._total)


def _all(instances: Instances, cost: Cost) -> Priced:
    return ((candidate, cost) for candidate in instances)


def _against_host(
    candidate: Candidate, toolchain: Toolchain, samples: Sequence[Feeds], threads: int
) -> Ratio:
    """The model's time with one region on an engine, over its time on the host alone."""
    graph = candidate.region.graph
    host = host_session(whole_model(graph), graph.folder, ort.session_options(threads))
    with tempfile.TemporaryDirectory() as name:
        steps = write_steps(graph, [candidate], toolchain, Path(name))
        mixed = load_steps(Path(name), steps, [output.name for output in graph.outputs], threads)
        contenders = {"mixed": mixed, "host": lambda feeds: host.run(None, feeds)}
        times = race(contenders, samples, seconds=1.5, least_rounds=3)
    return paired_ratio(times["mixed"], times["host"])
