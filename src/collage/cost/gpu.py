"""Prices the candidates of the GPU's backends, with the conversions that their layouts need."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from collage.bundle.gpu_step import calls_of
from collage.cost.runner import Runner
from collage.cost.trials import Instances, Priced, invalid, priced_alike
from collage.gpu.call import STORAGE
from collage.gpu.compilers import binary_name
from collage.gpu.layout import usual
from collage.gpu.linker import Bound, Buffer, Linker
from collage.gpu.shapes import at_each_shape
from collage.gpu.trial import Timed, Trial
from collage.graph.graph import Graph
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Unknown
from collage.workers.local import JobFailed

_BATCH = 400  # candidates
_KEPT_SECONDS = 30.0  # of the budget, for checking and racing
_FP16_RANGE = 1e-3, 1e3  # of the root mean square of a layer's input
_AS_FAST = Unknown("fp16 is as fast and more exact, and the model's values fit it")


def gpu_prices(pending: Sequence[Instances], runner: Runner, out_of_budget: Cost) -> Priced:
    """Each is a candidate with its instances, the most promising first."""
    if pending and _fits_fp16(pending[0][0].region.graph):
        for instances in (each for each in pending if each[0].rung == "bf16"):
            yield from priced_alike(instances, _AS_FAST)
        pending = [each for each in pending if each[0].rung != "bf16"]
    for first in range(0, len(pending), _BATCH):
        batch = pending[first : first + _BATCH]
        costs = [out_of_budget] * len(batch)
        if not first or runner.seconds_left > _KEPT_SECONDS:
            runner.progress(f"Measuring on the GPU: {len(pending) - first} candidates left")
            costs = _costs([instances[0] for instances in batch], runner)
        for instances, cost in zip(batch, costs, strict=True):
            yield from priced_alike(instances, cost)


def _fits_fp16(graph: Graph) -> bool:
    peaks = (np.hypot(own.means, own.spreads).max() for own in graph.calibration.values())
    return all(_FP16_RANGE[0] < peak < _FP16_RANGE[1] for peak in peaks)


def _launches(
    candidate: Candidate, region: Region, runner: Runner
) -> tuple[list[Bound], set[Buffer]]:
    """Between neighbours of its own precision. Also gives the buffers of its inputs."""
    linker, dtype = Linker(calls_of(candidate, runner.backends, region)), STORAGE[candidate.rung]
    inputs, outputs = (
        [usual(region.graph, value, dtype if value.dtype == np.float32 else None) for value in side]
        for side in (region.inputs, [value for value in region.outputs if not value.is_constant])
    )
    given = {linker.given(tensor).buffer for tensor in inputs}
    linker.link(outputs)
    return linker.launches, given


def _trial(launches: Sequence[Bound], given: set[Buffer], arch: int) -> Trial:
    buffers = {place.buffer for launch in launches for place in launch.operands.values()}
    bare = {buffer: replace(buffer, weights=None) for buffer in buffers}
    timed = [
        Timed(
            *(launch.recipe.launcher, launch.recipe.config),
            binary_name(launch.recipe.source, arch) if launch.recipe.source else "",
            {name: (bare[buffer], offset) for name, (buffer, offset) in launch.operands.items()},
        )
        for launch in launches
    ]
    weights = frozenset(bare[buffer] for buffer in buffers if buffer.weights)
    return Trial(timed, weights, frozenset(bare[buffer] for buffer in buffers - given) - weights)


def _costs(candidates: Sequence[Candidate], runner: Runner) -> list[Cost]:
    parts = [
        (candidate, samples, *_launches(candidate, region, runner))
        for candidate in candidates
        for region, samples in at_each_shape(candidate.region).items()
    ]
    sources = (own.recipe.source for _, _, launches, _ in parts for own in launches)
    binaries, failures = runner.compile_for_gpu(filter(None, sources))
    trials = [_trial(launches, given, runner.gpu_arch) for _, _, launches, given in parts]
    costs: dict[Candidate, Cost] = dict.fromkeys(candidates, Seconds(0.0))
    runnable = []
    for (candidate, samples, *_), trial in zip(parts, trials, strict=True):
        if reasons := [failures[own.binary] for own in trial.launches if own.binary in failures]:
            costs[candidate] = Invalid(reasons[0])
        elif trial.launches:
            runnable.append((candidate, samples, trial))
    found = _timed([trial for *_, trial in runnable], binaries, runner)
    for (candidate, samples, _), cost in zip(runnable, found, strict=True):
        if isinstance(so_far := costs[candidate], Seconds):
            costs[candidate] = (
                cost if isinstance(cost, Invalid) else Seconds(so_far.value + samples * cost)
            )
    return list(costs.values())


def _timed(
    trials: Sequence[Trial], binaries: Mapping[str, bytes], runner: Runner
) -> Iterator[float | Invalid]:
    if not trials:
        return
    needed = {own.binary: binaries[own.binary] for t in trials for own in t.launches if own.binary}
    try:
        found = runner.workers.call_within(
            max(runner.seconds_left, 60), partial(_job, trials, needed)
        )
    except JobFailed as failure:
        if len(trials) == 1:
            yield invalid(failure)
        for half in (trials[: len(trials) // 2], trials[len(trials) // 2 :]) if trials[1:] else ():
            yield from _timed(half, binaries, runner)
    else:
        yield from (Invalid(own) if isinstance(own, str) else own for own in found)


def _job(trials: Sequence[Trial], binaries: Mapping[str, bytes]) -> list[float | str]:
    from collage.cost.stopwatch import seconds_of  # Only a worker needs the driver.

    return seconds_of(trials, binaries)
