"""Measures what each lowered candidate does to the model's outputs. This runs in a worker.

A candidate runs by itself on the real tensors that reach it, and the difference from the host's
result is its local error. That very difference is then added inside the exact model, so that an
error which leans one way counts as it would. A region's coarsest candidate stands for the others.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.bundle.steps import Toolchain
from collage.confirm.regions import running_alone
from collage.confirm.untuned import Cases, untuned_text
from collage.errors import DeviceLost, summary
from collage.graph.extract import whole_model
from collage.graph.graph import Graph, Value, draws_numbers
from collage.graph.host import host_session, replace_all, with_outputs
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.precision.budget import Budget
from collage.precision.metrics import DISTANCE, METRICS, WORST, Array
from collage.runtime import ort

Tensors = Mapping[str, Any]
# By output and metric, as in "0 kl": the loss of that output. It is the same under every budget.
Losses = dict[str, float]
Finding = Losses | str  # or why the candidate is refused

_KEPT = "collage/draws_kept"
_MOST_VALUES = 1 << 19  # of an output, that are compared
_LOUDEST_ROW = 10  # times the median
_OTHER_SHAPES, _NEGLIGIBLE = (
    100.0,
    1e-6,
)  # A squared error may be so many times that on the samples.


@dataclass(frozen=True)
class _Local:
    error: float  # squared, and relative to the region's results
    differences: list[Tensors]  # for each sample


def measure(
    graph: Graph,
    candidates: Sequence[Candidate],
    toolchain: Toolchain,
    cases: Cases,
    budget: Budget,
    together: int,
    threads: int,
) -> list[Finding]:
    """Where time is short, so many regions are disturbed `together`, and share the blame."""
    model = _Disturbable(graph, candidates, threads)
    tensors = [model.tensors(feeds) for feeds in cases.all]
    by_region: dict[Region, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_region[candidate.region].append(candidate)
    regions = list(by_region)
    findings: dict[Candidate, Finding] = {}
    with tempfile.TemporaryDirectory() as name:
        library = toolchain.link(Path(name))
        for first in range(0, len(regions), together):
            errors: dict[Candidate, float] = {}
            coarsest: dict[Region, _Local] = {}
            for candidate in (c for r in regions[first : first + together] for c in by_region[r]):
                inputs = [{v.name: own[v.name] for v in candidate.region.inputs} for own in tensors]
                try:
                    with running_alone(candidate, toolchain, library, Path(name), threads) as run:
                        local = _local(candidate.region, cases, cases.outputs(run, inputs), tensors)
                except (OSError, DeviceLost):
                    raise
                except Exception as failure:
                    findings[candidate] = summary(failure)
                    continue
                errors[candidate] = local.error
                rivals = [coarsest.get(candidate.region, local), local]
                coarsest[candidate.region] = max(rivals, key=lambda own: own.error)
            if errors:
                losses = model.losses(coarsest.values(), cases, tensors, budget)
                whole = sum(local.error for local in coarsest.values()) or 1.0
                findings |= {c: _scaled(losses, error / whole) for c, error in errors.items()}
    return [findings[candidate] for candidate in candidates]


def _scaled(losses: Losses, share: float) -> Losses:
    return {
        key: loss * share ** (1 / DISTANCE.power if key == DISTANCE.name else 1)
        for key, loss in losses.items()
    }


def _local(
    region: Region, cases: Cases, outputs: Sequence[Any], tensors: Sequence[Tensors]
) -> _Local:
    """Raises where a candidate is far worse on other shapes, or changes what is not a float."""
    errors: list[float] = []
    differences: list[Tensors] = []
    for results, expected in zip(outputs, tensors, strict=True):
        tallies, own = [], {}
        for value, result in zip(region.outputs, results or (), strict=False):
            if _is_disturbable(value):
                tallies.append(METRICS["error"].compare(*_levelled(result, expected[value.name])))
                if tallies[-1] is not None and len(differences) < len(cases.samples):
                    with np.errstate(invalid="ignore"):
                        own[value.name] = np.nan_to_num(result - expected[value.name], copy=False)
            elif not np.array_equal(result, expected[value.name]):
                raise ValueError(f"its output {value.name!r} differs from ONNX Runtime's")
        errors.append(max((METRICS["error"].judge([tally])[0] for tally in tallies), default=0.0))
        differences.append(own)
    error = math.fsum(errors[: len(cases.samples)]) / len(cases.samples)
    if max(errors) >= WORST:
        raise ValueError("its output differs from ONNX Runtime's in shape, infinities or NaN")
    for feeds, other in zip(cases.untuned, errors[len(cases.samples) :], strict=True):
        if other > max(_OTHER_SHAPES * error, _NEGLIGIBLE):
            raise ValueError(f"{untuned_text(feeds)} its output differs far more than it rounds")
    return _Local(error, differences[: len(cases.samples)])


def _levelled(result: Array, expected: Array) -> tuple[Array, Array]:
    """With the loudest rows turned down. A decoder's first token would hide the others' errors."""
    if result.shape != expected.shape or expected.ndim < 2 or not expected.size:
        return result, expected
    finite = np.nan_to_num(expected, posinf=0, neginf=0)
    norms = np.sqrt(np.einsum("...i,...i->...", finite, finite, dtype=np.float64))[..., None]
    if not (loudest := _LOUDEST_ROW * np.median(norms)):
        return result, expected
    gains = np.float32(loudest / np.maximum(norms, loudest))
    return result * gains, expected * gains


def _is_disturbable(value: Value) -> bool:
    return value.dtype == np.float32


class _Disturbable:
    """The exact model, with an input for each region's results that is added to them.

    Random numbers are drawn once for a sample. Later runs zero the new draw, and add that one.
    """

    def __init__(self, graph: Graph, candidates: Sequence[Candidate], threads: int) -> None:
        regions = [candidate.region for candidate in candidates]
        drawn = [v for node in graph.nodes if draws_numbers(node.proto) for v in node.outputs]
        results = [*drawn, *(value for region in regions for value in region.outputs)]
        read = (value for region in regions for value in region.inputs)
        self._draws = [value.name for value in drawn if _is_disturbable(value)]
        self._outputs = [output.name for output in graph.outputs]
        computed = {value.name for value in (*read, *results)} & graph.producers.keys()
        self._names = sorted({*self._outputs, *computed})
        ranks = {value.name: len(value.dims or ()) for value in filter(_is_disturbable, results)}
        self._usual = {_input(n): np.zeros([1] * rank, np.float32) for n, rank in ranks.items()}
        self._usual[_KEPT] = np.ones((), np.float32)
        model = with_outputs(whole_model(graph), self._names)
        nodes = (self._with_additions(node, ranks) for node in model.graph.node)
        replace_all(model.graph.node, chain(*nodes))
        model.graph.input.extend(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * x.ndim or None)
            for name, x in self._usual.items()
        )
        self._session = host_session(model, graph.folder, ort.session_options(threads))

    def _with_additions(self, node: onnx.NodeProto, names: Collection[str]) -> list[onnx.NodeProto]:
        nodes = [node]
        for position, name in enumerate(node.output):
            if name in names:
                node.output[position] = exact = f"collage/exact/{name}"
                if name in self._draws:
                    nodes.append(
                        helper.make_node("Mul", [exact, _KEPT], [exact := f"{exact}/kept"])
                    )
                nodes.append(helper.make_node("Add", [exact, _input(name)], [name]))
        return nodes

    def tensors(self, feeds: ort.Feeds) -> Tensors:
        results = self._session.run(self._names, {**feeds, **self._usual})
        return {**feeds, **dict(zip(self._names, results, strict=True))}

    def losses(
        self, errors: Collection[_Local], cases: Cases, tensors: Sequence[Tensors], budget: Budget
    ) -> Losses:
        tallies: dict[str, list[Array | None]] = defaultdict(list)
        for number, feeds in enumerate(cases.samples):
            added = {_input(n): x for local in errors for n, x in local.differences[number].items()}
            added |= {_input(name): tensors[number][name] for name in self._draws}
            added[_KEPT] = np.zeros((), np.float32)
            actual = self._session.run(self._outputs, {**feeds, **self._usual, **added})
            expected = [tensors[number][name] for name in self._outputs]
            if budget.pickled_distance:
                tallies[DISTANCE.name] += budget.tallies(actual, expected)
            for position, pair in enumerate(zip(actual, expected, strict=True)):
                is_floats = isinstance(pair[1], np.ndarray) and pair[1].dtype.kind == "f"
                for name in ("error", "cosine", "kl") if is_floats else ():
                    tallies[f"{position} {name}"].append(
                        METRICS[name].compare(*map(_thinned, pair))
                    )
        return {key: DISTANCE.judge(own)[0] for key, own in tallies.items()}


def _input(name: str) -> str:
    return f"collage/error/{name}"


def _thinned(output: Array) -> Array:
    """Some of its rows."""
    if output.size <= _MOST_VALUES:
        return output
    return output.reshape(-1, output.shape[-1])[:: (output.size // _MOST_VALUES + 1) | 1]
