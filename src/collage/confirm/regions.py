"""Checks each region by itself, on the real tensors that the samples and other shapes produce."""

import functools
import hashlib
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from collage.backends.backend import EngineBackend, at_rung
from collage.backends.gpu import GpuBackend
from collage.bundle.gpu_step import write_gpu_step
from collage.bundle.steps import Toolchain, write_engine_step, write_host_step
from collage.confirm.accuracy import describe, untipped, worst_error
from collage.confirm.untuned import Cases, Workload, untuned_text
from collage.errors import DeviceLost, summary
from collage.files import digest
from collage.graph.extract import extract, seed_random_ops, whole_model
from collage.graph.graph import Graph, Value
from collage.graph.host import host_session, literal_session, with_outputs
from collage.graph.memory import release_memory
from collage.graph.region import Region
from collage.graph.work import size_in_bytes
from collage.kernels.library import Library
from collage.plan.candidate import Candidate
from collage.plan.cost import Invalid, Wrong
from collage.runtime import ort
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run, load_steps
from collage.workers.local import JobFailed

_CAPTURED_BYTES = 1 << 30  # of regions' inputs, held at one time
_NUMBERS = count()

Finding = tuple[float, str] | str  # the worst error and where it was, or why the region did not run


def subject_of(workload: Workload, others: Sequence[Feeds] = ()) -> tuple[object, ...]:
    """Names the model with its weights, and the samples with their values."""
    graph, terms = workload.graph, (workload.is_frozen, workload.is_pinned)
    return graph.sha256, graph.fingerprint, hash_of([*workload.samples, *others]), terms


def hash_of(samples: Sequence[Feeds]) -> str:
    return hashlib.sha256(pickle.dumps([sorted(feeds.items()) for feeds in samples])).hexdigest()


class RegionCheck:
    """Findings depend on weights and samples, so they are never shared by fingerprint."""

    def __init__(self, workload: Workload, tolerance: float) -> None:
        self._workload, self._runner, self._tolerance = workload, workload.runner, tolerance
        self._subject = subject_of(workload)
        self._findings: dict[Candidate, Finding] = {}

    def __call__(self, candidates: Sequence[Candidate]) -> Mapping[Candidate, Invalid]:
        """Why those that fail or are wrong are refused."""
        cache, findings = self._runner.cache, self._findings
        context = functools.cache(self._runner.context)
        keys = {
            c: digest(self._subject, c.region.indices, c.key, context(c.backend, c.label))
            for c in candidates
            if c not in findings
        }
        findings |= {c: known for c, key in keys.items() if (known := cache.get("check", key))}
        if unchecked := [candidate for candidate in keys if candidate not in findings]:
            self._runner.progress(f"Checking {len(unchecked)} regions against ONNX Runtime")
            cases = self._workload.cases
            for batch in batches(unchecked, len(cases.all) / len(cases.samples)):
                for candidate, finding in self._check(batch):
                    findings[candidate] = finding
                    if not isinstance(finding, str):  # A failure may be for lack of time or memory.
                        cache.put("check", keys[candidate], str(candidate), finding)
        return {c: problem for c in candidates if (problem := self._problem(findings[c]))}

    def _problem(self, finding: Finding) -> Invalid | None:
        if isinstance(finding, str):
            return Invalid(finding)
        error, where = finding
        is_wrong = error > self._tolerance
        return Wrong(f"{where}its output {describe(error, self._tolerance)}") if is_wrong else None

    def _check(self, batch: Sequence[Candidate]) -> Iterator[tuple[Candidate, Finding]]:
        runner, workload = self._runner, self._workload
        toolchain, failures = runner.compile(batch)
        yield from failures.items()
        if not (batch := [candidate for candidate in batch if candidate not in failures]):
            return
        try:
            arguments = workload.graph, batch, toolchain, workload.cases, runner.target.threads
            findings = runner.workers.call_within(
                max(runner.seconds_left / 3, 60), _errors, *arguments
            )
        except JobFailed as failure:
            if len(batch) == 1:
                yield batch[0], str(failure)
            else:
                yield from self._check(batch[: len(batch) // 2])
                yield from self._check(batch[len(batch) // 2 :])
        else:
            yield from zip(batch, findings, strict=True)


def batches(
    candidates: Sequence[Candidate], passes: float, *, outputs: bool = False
) -> Iterator[list[Candidate]]:
    """Those whose inputs fit in memory together, for so many times the samples."""
    batch: list[Candidate] = []
    captured: set[Value] = set()
    for candidate in candidates:
        own = {*candidate.region.inputs, *(candidate.region.outputs if outputs else ())}
        if batch and passes * sum(map(size_in_bytes, captured | own)) > _CAPTURED_BYTES:
            yield batch
            batch, captured = [], set()
        batch.append(candidate)
        captured |= own
    if batch:
        yield batch


@contextmanager
def running_alone(
    candidate: Candidate, toolchain: Toolchain, library: Library | None, folder: Path, threads: int
) -> Iterator[Run]:
    """Its region as a model of its own, in the folder of the toolchain's library."""
    region, backend = candidate.region, toolchain.backends[candidate.backend]
    model, path = extract(region), folder / f"region{next(_NUMBERS)}.onnx"
    try:
        if isinstance(backend, EngineBackend):
            step = write_engine_step(model, region.graph, at_rung(backend, candidate.rung), path)
        elif isinstance(backend, GpuBackend):
            step = write_gpu_step([candidate], toolchain.backends, toolchain.binaries, path)
        else:
            step = write_host_step(model, region.graph, [candidate], toolchain, library, path)
        yield load_steps(folder, [step], step.outputs, threads)
    finally:
        for written in folder.glob(f"{path.name}*"):
            written.unlink()


def _worst(cases: Cases, outputs: Sequence[Any], expected: Sequence[Any]) -> tuple[float, str]:
    pairs = zip(outputs, expected, strict=True)
    errors = [
        0.0 if found is None else worst_error(list(map(untipped, found, wanted)), wanted)
        for found, wanted in pairs
    ]
    worst = max(errors)
    # A region that is wrong on every shape is not blamed on another shape.
    if max(errors[: len(cases.samples)]) >= worst / 10:
        return worst, ""
    return worst, f"{untuned_text(cases.all[errors.index(worst)])} "


def _modes(region: Region) -> list[dict[str, str]]:
    """The host's settings, under one of which a region must give its results.

    On x86 the host multiplies signed codes as integers only where it has quantised them itself.
    Cut out of its model, such a layer would run in floats, and round its near-ties otherwise.
    """
    is_signed = any(value.dtype == np.int8 for value in region.inputs)
    return [{}, {"session.qdqisint8allowed": "1"}] if is_signed else [{}]


def _on_host(
    region: Region, inputs: Sequence[Feeds], threads: int, settings: Mapping[str, str]
) -> list[Any]:
    options = ort.session_options(threads)
    for key, value in {"session.force_spinning_stop": "1", **settings}.items():
        options.add_session_config_entry(key, value)
    session = host_session(extract(region), region.graph.folder, options)
    outputs = [session.run(None, feeds) for feeds in inputs]
    del session  # The region may be the whole of a large model.
    release_memory()
    return outputs


def _errors(
    graph: Graph,
    candidates: Sequence[Candidate],
    toolchain: Toolchain,
    cases: Cases,
    threads: int,
) -> list[Finding]:
    samples = cases.all
    names = list({value.name: None for c in candidates for value in c.region.inputs})
    computed = [name for name in names if name in graph.producers]
    tensors = [dict(feeds) for feeds in samples]
    if computed:
        model = with_outputs(whole_model(graph), computed)
        seed_random_ops(model)
        session = literal_session(model, graph.folder, threads)
        for values, feeds in zip(tensors, samples, strict=True):
            values.update(zip(computed, session.run(computed, feeds), strict=True))
        del session
    findings: list[Finding] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = toolchain.link(folder)
        for candidate in candidates:
            region = candidate.region
            inputs = [
                {value.name: values[value.name] for value in region.inputs} for values in tensors
            ]
            references = [_on_host(region, inputs, threads, setting) for setting in _modes(region)]
            try:
                with running_alone(candidate, toolchain, library, folder, threads) as run:
                    outputs = cases.outputs(run, inputs)
                findings.append(min(_worst(cases, outputs, expected) for expected in references))
                del run
            except (OSError, DeviceLost):
                raise
            except Exception as failure:
                findings.append(summary(failure))
    return findings
