"""Searches the bodies of If, Loop and Scan for kernels, each as a model of its own.

The outer search is then offered the node with those kernels inside, and prices and checks it whole.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from collage.backends.backend import Backends
from collage.confirm.untuned import Workload
from collage.errors import InputError
from collage.graph.bodies import body_sample, heavy_bodies, values_read
from collage.graph.graph import Body, Graph, Node
from collage.graph.prepare import Model, open_body, prepare, prepare_again
from collage.pipeline.accuracy import calibrated, with_accuracy
from collage.pipeline.plans import cover_of, plan_of
from collage.plan.accuracy import Channels
from collage.plan.candidate import Candidate
from collage.plan.plan import Plan
from collage.plan.target import HOST
from collage.precision.lowering import Terms, lowered
from collage.precision.samples import FEWEST, Split
from collage.search.search import Placement, Search

Searched = Callable[[Workload, Terms | None], tuple[Search, Placement]]

_KERNELS = "tvm"
_FOR_BODIES = 0.6  # of the time that is left


def with_searched_bodies(
    workload: Workload, searched: Searched, terms: Terms | None = None
) -> Workload:
    graph, runner = workload.graph, workload.runner
    pending = [(node, name) for node in graph.nodes for name in heavy_bodies(node)]
    if not pending or _KERNELS not in runner.backends or runner.backends[_KERNELS].spec.ops:
        return workload
    threads, end = runner.target.threads, time.monotonic() + _FOR_BODIES * runner.seconds_left
    read = values_read(graph, [node for node, _ in pending], workload.samples, threads)
    reached = {
        (node, name): samples
        for node, name in reversed(pending)  # A merged decoder's steps get what time is left.
        if (samples := [x for values in read if (x := body_sample(node, name, values))])
    }
    backends = {name: runner.backends[name] for name in (_KERNELS, HOST)}
    bodies: list[Body] = []
    for done, ((node, name), found) in enumerate(reached.items()):
        runner.progress(f"Searching the {name} of {node.op} {node.name!r}")
        try:
            model = open_body(graph, node, name)
            samples = [{a.name: values[a.name] for a in model.inputs} for values in found]
            own = prepare(model, samples, threads=threads, freeze=False, rewrite=graph.may_rewrite)
        except InputError:  # Its declarations are not true of its inputs.
            continue
        deadline = (now := time.monotonic()) + (end - now) / (len(reached) - done)
        inner, own_terms = replace(runner, backends=backends, deadline=deadline), None
        is_usual = terms and body_sample(node, name, read[0])  # as a decoder's steps are
        if terms and is_usual and (split := _branch_samples(graph, node, name, model, terms.split)):
            budget = terms.budget.renamed([output.name for output in own.outputs])
            own, own_terms = calibrated(own, split, budget, inner)
        part = Workload(own, samples, inner, workload.is_frozen, is_made_up=workload.is_made_up)
        part = with_searched_bodies(part, searched)
        bodies += (Body(node.name, name, part.graph, *x) for x in _plans(part, own_terms, searched))
    return replace(workload, graph=replace(graph, bodies=tuple(bodies)))


def _branch_samples(graph: Graph, node: Node, name: str, body: Model, split: Split) -> Split | None:
    """For a branch of an If that is the whole model, as in a merged decoder, if it has enough."""
    is_whole = [value.name for value in node.outputs] == [output.name for output in graph.outputs]
    if not (is_whole and node.op == "If" and len(graph.nodes) == 1 and not graph.overridable):
        return None
    calibration, held_out = (
        [{a.name: x[a.name] for a in body.inputs} for x in own if body_sample(node, name, x)]
        for own in (split.calibration, split.held_out)
    )
    is_enough = calibration and len(held_out) >= max(FEWEST, len(split.held_out)) // 2
    return Split(calibration, held_out, split.seconds) if is_enough else None


def _plans(
    body: Workload, terms: Terms | None, searched: Searched
) -> Iterator[tuple[tuple[Candidate, ...], Plan]]:
    """The exact one, and under a budget also the lowered one, each with its kernels."""
    search, placement = searched(body, terms)
    if placement.placed:
        yield tuple(placement.placed), plan_of(placement, search, search.report(), frozen=False)
    if terms and (own := (lowering := lowered(body, terms, search)).placement):
        plan = plan_of(own, search, search.report(), frozen=False)
        yield tuple(own.placed), with_accuracy(plan, own, lowering, body.graph)


def planned(model: Model, plan: Plan, backends: Backends) -> tuple[Graph, list[Candidate]]:
    """The graph that a plan is for, with the kernels of its bodies, and the plan's cover."""
    graph = prepare_again(model, plan.shapes, freeze=plan.frozen, rewrite=plan.rewritten)
    calibration = {name: Channels.from_text(text) for name, text in plan.calibration.items()}
    bodies = (
        _planned_body(graph, node, attribute, own, backends)
        for node, plans in plan.bodies.items()
        for attribute, own in plans.items()
    )
    graph = replace(graph, calibration=calibration, bodies=tuple(bodies))
    return graph, cover_of(plan, graph, backends)


def _planned_body(graph: Graph, name: str, attribute: str, plan: Plan, backends: Backends) -> Body:
    node = graph.producers.get(name)
    if node is None or attribute not in heavy_bodies(node):
        raise InputError(f"The model has no node {name!r} with a {attribute}: remove its plan.")
    own, cover = planned(open_body(graph, node, attribute), plan, backends)
    if others := {candidate.backend for candidate in cover} - {_KERNELS, HOST}:
        raise InputError(f"{min(others)!r} cannot run in the body of {name!r}: put it on {HOST!r}.")
    return Body(name, attribute, own, tuple(c for c in cover if not c.on_host), plan)
