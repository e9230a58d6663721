"""The stages of `optimize`, each set up from the user's options."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from collage.backends.gpu import gpu_names
from collage.confirm.confirm import Verdict, confirm
from collage.confirm.regions import RegionCheck
from collage.confirm.untuned import Workload
from collage.cost.cached import CachedEstimator
from collage.cost.estimator import AnalyticEstimator, Estimator, MockEstimator
from collage.cost.measured import MeasuredEstimator
from collage.cost.runner import Runner
from collage.errors import InputError
from collage.graph.caches import caches_of
from collage.graph.load import ModelSource
from collage.graph.prepare import open_model, prepare
from collage.graph.samples import made_up_sample, read_samples
from collage.pipeline.accuracy import calibrated, with_accuracy
from collage.pipeline.bodies import with_searched_bodies
from collage.pipeline.decoding import judged_calls, other_calls, timed_calls
from collage.pipeline.options import Options
from collage.pipeline.outcome import outcome_notes
from collage.pipeline.plans import first_wrong_region, plan_of
from collage.pipeline.setup import require_here, why_not_here
from collage.plan.plan import Plan, SearchReport
from collage.plan.target import HOST
from collage.precision.budget import budget_for
from collage.precision.lowering import Lowering, Terms
from collage.precision.samples import distinct, split, timed
from collage.runtime.ort import Feeds
from collage.search.offers import Offers
from collage.search.pins import pinned_nodes
from collage.search.search import Placement, Search

_MADE_UP = "The sample was made up: pass --inputs to tune and check on real data."
_GPU_SHAPES = (
    "The GPU runs only the samples' shapes, and others run on ONNX Runtime with a warning: "
    "pass --inputs of each shape that you serve."
)
_TAKE_PLAIN_OPS = {"tvm", "dnnl", "openvino", "mnn", "ort_int8", HOST}
_FOR_ACCURACY = 0.25  # of the time, kept for measuring damage and scoring
_CLEAR_GAIN = 1.2  # A lowered plan that is predicted so much faster need not race exact ones.


def prepared(
    source: ModelSource, options: Options, runner: Runner, folder: Path
) -> tuple[Workload, Terms | None]:
    """The simplified graph with the samples that it is measured on, and a budget's terms."""
    runner.progress("Preparing the model")
    # Pins, devices, plug-ins and declared backends may know a node that a rewrite would replace.
    # The GPU engine needs the rewrites more than its rivals there need those nodes.
    gpu = gpu_names(runner.backends)
    plain = _TAKE_PLAIN_OPS.union(gpu and {*gpu, "cuda", "tensorrt"})
    is_plain = not options.pins and {HOST} < runner.backends.keys() <= plain
    is_plain &= all(backend.spec.ops is None for backend in runner.backends.values())
    model = open_model(source, folder, options.libraries)
    every = samples = read_samples(options.inputs, model.inputs, model.overridable)
    others: list[Feeds] = []
    if (caches := caches_of(model.proto)) and samples and not options.freeze:
        samples = timed_calls(every)
        others = other_calls(every, samples)
        every = distinct(judged_calls(every)) if options.accuracy is not None else samples
    elif options.accuracy is not None:
        samples = timed(every := distinct(samples), freeze=options.freeze)
    if is_made_up := not samples:
        samples = [made_up_sample(model.inputs, options.shape or {})]
    graph = prepare(
        model, samples, threads=runner.target.threads, freeze=options.freeze, rewrite=is_plain
    )
    terms = None
    if options.accuracy is not None:
        budget = budget_for(options.accuracy, graph, caches)
        graph, terms = calibrated(graph, split(every, graph, runner.target, budget), budget, runner)
    workload = Workload(
        graph, samples, runner, options.freeze, bool(options.pins), is_made_up, others
    )
    if options.ray is None and not why_not_here(runner.target, runner.backends):
        workload = with_searched_bodies(workload, partial(_searched_body, options), terms)
    return workload, terms


def _searched_body(
    options: Options, body: Workload, terms: Terms | None
) -> tuple[Search, Placement]:
    options = options if terms else replace(options, accuracy=None)
    offers, check = (
        proposed(body, terms, replace(options, pin=None)),
        RegionCheck(body, options.tolerance),
    )
    search = Search(offers, estimator_for(body, options), check, prune=options.prune)
    return search, cheapest_covers(search, options, alternatives=False)[0]


def proposed(workload: Workload, terms: Terms | None, options: Options) -> Offers:
    """The regions that the backends offer, as far as the pins allow."""
    graph, backends = workload.graph, workload.runner.backends
    pinned = pinned_nodes(graph, options.pins, backends)
    return Offers(graph, backends, pinned, terms.lowerable if terms else frozenset())


def estimator_for(workload: Workload, options: Options) -> Estimator:
    """The chosen one, behind the cache if it lets its answers be kept."""
    runner, estimator = workload.runner, _estimator(workload, options)
    if not (cache_key := getattr(estimator, "cache_key", None)):
        return estimator
    search_terms = options.budget, list(runner.backends), dict(options.pins), options.prune
    with_rungs = ("rungs",) * (options.accuracy is not None)
    return CachedEstimator(
        estimator,
        runner.cache,
        lambda backend, label: (cache_key, runner.context(backend, label)),
        (*search_terms, options.ray, *with_rungs),
        lambda: runner.timer.was_crowded,
    )


def estimator_name(options: Options, runner: Runner) -> str:
    if options.estimator is not None:
        is_named = isinstance(options.estimator, str)
        return str(options.estimator) if is_named else type(options.estimator).__name__
    can_run = options.ray is not None or not why_not_here(runner.target, runner.backends)
    return "measure" if can_run else "analytic"


def _estimator(workload: Workload, options: Options) -> Estimator:
    if not isinstance(options.estimator, str | None):
        return options.estimator
    runner = workload.runner
    name, backends = estimator_name(options, runner), runner.backends
    if name == "mock":
        return MockEstimator({n: b.spec.mock_cost for n, b in backends.items()})
    if name == "analytic":
        kernels = frozenset(n for n, b in backends.items() if b.kind == "kernel")
        devices = frozenset(n for n, b in backends.items() if b.is_device)
        return AnalyticEstimator(
            runner.target, kernels, device_backends=devices, gpu_backends=gpu_names(backends)
        )
    if options.ray is None:
        require_here(runner.target, backends, "pass --estimator analytic")
    if options.accuracy is not None:
        runner = replace(
            runner,
            deadline=runner.deadline
            - _FOR_ACCURACY * min(options.budget, 4 * runner.seconds_left / 3),
        )
    return MeasuredEstimator(workload.graph, workload.samples, runner)


def cheapest_covers(search: Search, options: Options, *, alternatives: bool) -> list[Placement]:
    """The best placement first."""
    if options.strategy == "greedy":
        return [search.greedy()]
    return search.cheapest(alternatives=alternatives)


def report_of(search: Search, options: Options, runner: Runner) -> SearchReport:
    report, estimator = search.report(), search.estimator
    hits = estimator.hits if isinstance(estimator, CachedEstimator) else 0
    name = estimator_name(options, runner)
    return replace(
        report, strategy=options.strategy, estimator=name, measured=report.measured - hits
    )


def confirmed(
    workload: Workload,
    search: Search,
    placements: Sequence[Placement],
    lowering: Lowering | None,
    options: Options,
) -> tuple[Plan, Verdict]:
    """Races the placements end to end, and gives the winner's plan with its notes."""
    runner, report = workload.runner, report_of(search, options, workload.runner)
    search.around([])  # The survey shows each node's price on the host.
    is_told = options.strategy == "greedy" or bool(options.pins)
    if lowering and (own := lowering.placement):
        is_clear = _CLEAR_GAIN * (own.cost or math.inf) < (placements[0].cost or 0)
        placements = [own] if is_clear else [own, *placements]
    verdict = confirm(
        *(workload, [placement.placed for placement in placements], search),
        tolerance=options.tolerance,
        obey=is_told,
        budgeted=lowering.terms.budget.covered if lowering else (),
        built=lowering.built if lowering else {},
    )
    _require_pins(search.offers.pinned, verdict)
    search.offers.refused |= verdict.faults
    winners = (placement for placement in placements if placement.placed == verdict.placed)
    winner = next(winners, None) or search.around(verdict.placed)
    plan = plan_of(winner, search, report, frozen=options.freeze)
    plan = with_accuracy(plan, winner, lowering, workload.graph) if lowering else plan
    if plan.accuracy and plan.is_lowered:
        comparison = replace(verdict.comparison, scores=plan.accuracy.scores)
        verdict = replace(verdict, comparison=comparison)
    notes = [*plan.notes, *[_MADE_UP] * workload.is_made_up]
    if workload.has_open_sizes and gpu_names(runner.backends) & {c.backend for c in verdict.placed}:
        notes.append(_GPU_SHAPES)
    notes += first_wrong_region(plan, workload.graph)
    if not is_told:
        notes += outcome_notes(search, verdict, options.budget, was_busy=runner.timer.was_crowded)
    return replace(plan, race=asdict(verdict.comparison), notes=(*notes, *verdict.notes)), verdict


def _require_pins(pinned: Mapping[int, str], verdict: Verdict) -> None:
    placed = {index for candidate in verdict.placed for index in candidate.region.indices}
    if any(backend != HOST and index not in placed for index, backend in pinned.items()):
        raise InputError(f"The pins cannot be met. {' '.join(verdict.notes)} Remove them.")
