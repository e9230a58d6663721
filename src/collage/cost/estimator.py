"""The one protocol for pricing candidates, and the estimators that run nothing."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from collage.errors import InputError
from collage.graph.work import operations, size_in_bytes
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Unknown
from collage.plan.target import Target

Estimates = Iterable[tuple[Candidate, Cost]] | Mapping[Candidate, Cost]

_GPU_GFLOPS, _GPU_FLOPS_PER_BYTE = 20_000, 20  # about an A100's, in float32


class Estimator(Protocol):
    """An estimator that also has a `cache_key` string has its answers kept in the cache."""

    def estimate(self, candidates: Sequence[Candidate]) -> Estimates:
        """A cost for each candidate, as a mapping, or as pairs in the order they become known.

        Candidates with equal `key` take equal time. Those left out count as `Unknown`.
        """


def pairs(estimates: Estimates) -> Iterator[tuple[Candidate, Cost]]:
    """An estimator's answers, checked before they reach the search or the cache."""
    for candidate, cost in estimates.items() if isinstance(estimates, Mapping) else estimates:
        if isinstance(cost, Invalid | Unknown):
            yield candidate, cost
        elif isinstance(cost, Seconds) and all(
            0 <= n < math.inf for n in (cost.value, cost.spread)
        ):
            yield candidate, Seconds(float(cost.value), float(cost.spread))
        else:
            raise InputError(
                f"The estimator priced {candidate} at {cost!r}: "
                "give Seconds of a finite number from 0 up, Invalid or Unknown."
            )


@dataclass
class MockEstimator:
    """n nodes cost `mock_cost * (1 + 0.9 + ... + 0.9^(n-1))`, and cuts are free."""

    mock_costs: Mapping[str, float] = field(default_factory=dict)  # by backend; else 1
    max_estimates: int | None = None  # distinct candidates, not counting the host's
    _keys: set[str] = field(default_factory=set, init=False, repr=False)

    def estimate(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Cost]]:
        if self.max_estimates is not None:
            self._keys.update(candidate.key for candidate in candidates if not candidate.on_host)
            if len(self._keys) > self.max_estimates:
                raise AssertionError(f"{len(self._keys)} estimates, over {self.max_estimates}")
        for candidate in candidates:
            series = sum(0.9**node for node in range(len(candidate.region)))
            yield candidate, Seconds(self.mock_costs.get(candidate.backend, 1.0) * series)


@dataclass(frozen=True)
class AnalyticEstimator:
    """Operations and bytes against a target's rates, for a machine that is not at hand.

    A region takes the longer of computing its nodes and moving what crosses its border, so fusing
    pays. It knows nothing of algorithms, so a backend's variants cost the same.
    """

    target: Target
    kernel_backends: frozenset[str] = frozenset()  # These run inside the host, without a cut.
    call_seconds: float = 2e-6
    cut_seconds: float = 2e-4
    device_backends: frozenset[str] = frozenset()  # Their inputs and outputs are copied too.
    copied_bytes_per_second: float = 12e9  # about PCIe 3.0 x16
    gpu_backends: frozenset[str] = frozenset()  # The search prices their copies.

    def estimate(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Cost]]:
        for candidate in candidates:
            region = candidate.region
            rate = self.target.flops_per_second(candidate.backend)
            memory_rate = self.target.gbytes_per_second * 1e9
            if candidate.backend in self.gpu_backends:
                rate = 1e9 * (self.target.spec(candidate.backend).gflops or _GPU_GFLOPS)
                memory_rate = rate / _GPU_FLOPS_PER_BYTE
            computing = sum(map(operations, region.nodes)) / rate
            moving = sum(map(size_in_bytes, (*region.reads, *region.outputs))) / memory_rate
            is_inside = (
                candidate.on_host or candidate.backend in self.kernel_backends | self.gpu_backends
            )
            overhead = self.call_seconds if is_inside else self.cut_seconds
            samples = max((len(value.observed) for value in region.outputs), default=1)
            seconds = max(computing, moving) + overhead * samples
            if candidate.backend in self.device_backends:
                copied = sum(map(size_in_bytes, (*region.inputs, *region.outputs)))
                seconds += copied / self.copied_bytes_per_second
            yield candidate, Seconds(seconds)
