"""The stages before and after a search under an accuracy budget."""

from dataclasses import replace
from functools import partial

from collage.confirm.regions import hash_of
from collage.cost.runner import Runner
from collage.errors import InputError
from collage.files import digest
from collage.graph.graph import Graph
from collage.plan.accuracy import Channels, Score
from collage.plan.plan import Plan
from collage.plan.target import HOST
from collage.precision.budget import Budget
from collage.precision.calibration import calibrate, lowerable
from collage.precision.lowering import Lowering, Terms
from collage.precision.samples import Split
from collage.search.search import Placement
from collage.workers.local import HostFailed, JobFailed, JobStarved

_EXACT = "so the plan keeps float32 throughout"


def calibrated(graph: Graph, sets: Split, budget: Budget, runner: Runner) -> tuple[Graph, Terms]:
    nodes = lowerable(graph, budget.covered)
    terms, subject = (
        Terms(budget, sets, nodes),
        (graph.sha256, graph.fingerprint, hash_of(sets.calibration)),
    )
    key = digest(subject, sorted(nodes), runner.context(HOST), budget.pickled_distance)
    work_out = partial(_calibration, graph, terms, runner)
    known = runner.cache.remember("calibration", key, f"{len(graph.nodes)} nodes", work_out)
    found = {name: Channels.from_text(text) for name, text in known.items()}
    return replace(graph, calibration=found), terms


def _calibration(graph: Graph, terms: Terms, runner: Runner) -> dict[str, str]:
    budget, samples = terms.budget, terms.split.calibration
    runner.progress(f"Calibrating on {len(samples)} samples")
    try:
        arguments = graph, terms.lowerable, samples, budget, runner.target.threads
        found = runner.workers.call(calibrate, *arguments)
    except HostFailed as failure:
        message = f"The model fails on a sample: pass --inputs that it can run. {failure}"
        raise InputError(message) from None
    except JobFailed as failure:
        if isinstance(failure, JobStarved) or not budget.pickled_distance:
            raise
        raise InputError(
            f"The distance fails ({failure}): it must take two lists of outputs, and give a number."
        ) from None
    return {name: channels.to_text() for name, channels in found.items()}


def with_accuracy(plan: Plan, placement: Placement, lowering: Lowering, graph: Graph) -> Plan:
    """The plan of this placement, with what the budget bought and what building it needs."""
    rungs = {c.region.names: c for c in placement.candidates if c.rung}
    regions = tuple(
        replace(r, damage=float(f"{lowering.damages[rungs[r.nodes]]:.3g}")) if r.rung else r
        for r in plan.regions
    )
    conditioned = (n for r in regions if r.variant.get("conditioned") for n in r.nodes)
    calibration = {n: graph.calibration[n].to_text() for n in conditioned if n in graph.calibration}
    accuracy = lowering.accuracy
    if not rungs:
        accuracy = replace(
            accuracy,
            scores=tuple(Score(s.output, s.metric, s.limit) for s in accuracy.scores),
            frontier=tuple(replace(p, chosen=not p.lowered) for p in accuracy.frontier),
        )
    notes = (*plan.notes, *_notes(lowering, graph, is_lowered=bool(rungs)))
    return replace(plan, regions=regions, accuracy=accuracy, calibration=calibration, notes=notes)


def _notes(lowering: Lowering, graph: Graph, *, is_lowered: bool) -> list[str]:
    uncovered = (o.name for o in graph.outputs if o.name not in lowering.terms.budget.covered)
    notes = [
        f"The output {name!r} has no accuracy budget, so all that leads to it stays exact."
        for name in list(uncovered)[:1]
    ]
    if is_lowered:
        return notes
    if lowering.placement:
        return [*notes, f"The lowered plan did not win the race, {_EXACT}."]
    if lowering.damages:
        return [*notes, f"No lower precision meets the accuracy budget, {_EXACT}."]
    return [*notes, f"No part of the model was found faster in a lower precision, {_EXACT}."]
