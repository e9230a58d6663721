"""The public functions: `optimize` is `partition`, a race of the best plans, and `build`."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from collage.backends.backend import Backends
from collage.backends.registry import backends_of, with_backends
from collage.bundle import folder as bundle_folder
from collage.bundle.rewrite import write_rewritten
from collage.confirm.confirm import Verdict, build_contender, confirm
from collage.confirm.judge import Comparison
from collage.confirm.race import Contender
from collage.confirm.regions import RegionCheck
from collage.confirm.untuned import Workload
from collage.cost.cached import CachedEstimator
from collage.cost.cluster.cluster import Cluster
from collage.cost.cluster.estimator import ClusterEstimator
from collage.cost.estimator import AnalyticEstimator, Estimator, MockEstimator
from collage.cost.lab import Lab, open_lab
from collage.cost.measured import MeasuredEstimator
from collage.cost.workers import JobFailed
from collage.errors import InputError
from collage.files import StrPath, check_file_destination, if_killed
from collage.graph.graph import Graph
from collage.graph.load import ModelSource
from collage.graph.prepare import open_model, prepare, prepare_again
from collage.graph.samples import made_up_sample, read_samples
from collage.pipeline.foreign import buildable_here
from collage.pipeline.options import Keywords, Libraries, Options
from collage.pipeline.outcome import outcome_notes
from collage.pipeline.plans import as_covered, cover_of, first_wrong_region, plan_of
from collage.plan.candidate import Candidate
from collage.plan.plan import Plan, SearchReport, read_plan
from collage.plan.shares import backend_shares
from collage.plan.target import HOST, Target
from collage.runtime.ort import Feeds
from collage.search.offers import Offers
from collage.search.pins import pinned_nodes
from collage.search.search import Placement, Search, Verify


@dataclass(frozen=True)
class Result:
    """A finished bundle, waiting to be saved."""

    plan: Plan
    comparison: Comparison | None  # None after `build`, which measures nothing
    notes: Sequence[str]
    _folder: Path = field(repr=False)
    _workspace: tempfile.TemporaryDirectory[str] = field(repr=False)  # removed with the result

    def save(self, path: StrPath) -> None:
        """Write the bundle's folder, whole or not at all."""
        bundle_folder.install(self._folder, Path(path))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each backend's share of the time, by the regions' costs."""
        return backend_shares(self.plan)


def optimize(model: ModelSource, **keywords: Unpack[Keywords]) -> Result:
    """Search for the fastest mix of backends, confirm it end to end, and build it."""
    options = Options(**keywords)
    target = options.resolved_target()
    if options.ray is None:
        _require_here(target, backends_of(target), "`collage partition` can plan without running")
    with (
        _workspace() as workspace,
        _lab(target, options, Path(workspace.name)) as lab,
        _needing_the_host(),
    ):
        workload, notes = _prepared(model, options, lab, Path(workspace.name))
        search, placements, report = _search(workload, options, to_confirm=True)
        is_told = options.strategy == "greedy" or bool(options.pins)
        covers = [placement.placed for placement in placements]
        verdict = confirm(workload, covers, search, tolerance=options.tolerance, obey=is_told)
        _require_pins(search.offers.pinned, verdict)
        search.offers.refused |= verdict.faults
        winners = (placement for placement in placements if placement.placed == verdict.placed)
        winner = next(winners, None) or search.around(verdict.placed)
        plan = plan_of(winner, search, report, frozen=options.freeze)
        notes += first_wrong_region(plan, workload.graph)
        if not is_told:
            notes += outcome_notes(search, verdict, options.budget, was_busy=lab.timer.was_crowded)
        notes += verdict.notes
        plan = replace(plan, race=asdict(verdict.comparison), notes=tuple(notes))
        folder = _finished(workload.graph, plan, verdict.contender, lab)
        return Result(plan, verdict.comparison, notes, folder, workspace)


def partition(model: ModelSource, **keywords: Unpack[Keywords]) -> Plan:
    """Search only."""
    options = Options(**keywords)
    target = options.resolved_target()
    with (
        _workspace() as workspace,
        workspace,
        _lab(target, options, Path(workspace.name)) as lab,
        _needing_the_host(),
    ):
        workload, _ = _prepared(model, options, lab, Path(workspace.name))
        search, (placement,), report = _search(workload, options, to_confirm=False)
        return plan_of(placement, search, report, frozen=options.freeze)


def build(
    model: ModelSource,
    plan: Plan | StrPath,
    *,
    cache: StrPath | None = None,
    custom_ops: Libraries = None,
    ray: str | None = None,
) -> Result:
    """Build a plan's bundle, for the plan's machine. Measures nothing."""
    options = Options(cache=cache, custom_ops=custom_ops, ray=ray)
    plan = plan if isinstance(plan, Plan) else read_plan(Path(plan))
    with _workspace() as workspace:
        graph, cover = _planned(model, plan, options, Path(workspace.name))
        plan, names = as_covered(plan, cover), {candidate.backend for candidate in cover}
        used = {n: b for n, b in backends_of(plan.target).items() if n in names and n != HOST}
        if ray is None:
            _require_here(Target(), used, "`collage rewrite` needs no engine")
            plan, cover = buildable_here(plan, cover, used)
        with _lab(with_backends(plan.target, [*used, HOST]), options, graph.folder) as lab:
            contender = build_contender("bundle", graph, cover, lab)
            return Result(plan, None, [], _finished(graph, plan, contender, lab), workspace)


def rewrite(
    model: ModelSource, plan: Plan | StrPath, path: StrPath, *, custom_ops: Libraries = None
) -> None:
    """Write standard ONNX in which each of a plan's regions is a local function."""
    plan = plan if isinstance(plan, Plan) else read_plan(Path(plan))
    check_file_destination(Path(path))
    options = Options(custom_ops=custom_ops)
    with _workspace() as workspace, workspace:
        write_rewritten(*_planned(model, plan, options, Path(workspace.name)), Path(path))


@contextmanager
def _workspace() -> Iterator[tempfile.TemporaryDirectory[str]]:
    """A temporary folder that outlives the block, unless that fails."""
    workspace = tempfile.TemporaryDirectory(prefix="collage-")
    try:
        # The pause lets the workers end, so that none writes there any more.
        with if_killed('sleep 1; rm -rf "$1"', Path(workspace.name)):
            yield workspace
    except BaseException:
        workspace.cleanup()
        raise


def _lab(target: Target, options: Options, folder: Path) -> AbstractContextManager[Lab]:
    deadline = time.monotonic() + options.budget
    return open_lab(target, folder, options.cache, options.progress, deadline, options.ray)


@contextmanager
def _needing_the_host() -> Iterator[None]:
    """Candidates' failures are dealt with where they occur, so what arrives here is the host's."""
    try:
        yield
    except JobFailed as failure:
        if "[ONNXRuntimeError]" not in str(failure):
            raise
        raise InputError(
            "ONNX Runtime fails on the model once it optimises it: export it again. "
            f"It says: {failure}"
        ) from None


def _finished(graph: Graph, plan: Plan, contender: Contender, lab: Lab) -> Path:
    """The bundle's folder. It is finished where it was built, as it records the versions there."""
    folder = contender.folder
    lab.workers.write(
        partial(bundle_folder.finish, graph, plan, contender.steps, lab.backends, folder)
    )
    lab.workers.fetch(folder)
    return folder


def _why_not_here(target: Target, backends: Backends) -> str | None:
    if not target.is_this_machine:
        return (
            f"The target is {target.cpu} with {target.isa}, which is not this machine: "
            "run this there, or pass --ray with a cluster that has one"
        )
    reasons = ((name, backend.unavailable()) for name, backend in backends.items())
    return next((f"The backend {name!r} cannot run: {why}" for name, why in reasons if why), None)


def _require_here(target: Target, backends: Backends, alternative: str) -> None:
    if reason := _why_not_here(target, backends):
        raise InputError(f"{reason}. Otherwise, {alternative}.")


def _require_pins(pinned: Mapping[int, str], verdict: Verdict) -> None:
    placed = {index for candidate in verdict.placed for index in candidate.region.indices}
    if any(backend != HOST and index not in placed for index, backend in pinned.items()):
        raise InputError(f"The pins cannot be met. {' '.join(verdict.notes)} Remove them.")


def _prepared(
    source: ModelSource, options: Options, lab: Lab, folder: Path
) -> tuple[Workload, list[str]]:
    lab.progress("Preparing the model")
    model = open_model(source, folder, options.libraries)
    samples = read_samples(options.inputs, model.inputs, model.overridable)
    notes = []
    if not samples:
        samples = [made_up_sample(model.inputs, options.shape or {})]
        notes.append("The sample was made up: pass --inputs to tune and check on real data.")
    graph = prepare(model, samples, threads=lab.target.threads, freeze=options.freeze)
    return Workload(graph, samples, lab, options.freeze, bool(options.pins)), notes


def _estimator(
    graph: Graph, samples: Sequence[Feeds], options: Options, lab: Lab
) -> tuple[str, Estimator]:
    can_run = options.ray is not None or not _why_not_here(lab.target, lab.backends)
    default = "measure" if can_run else "analytic"
    chosen = default if options.estimator is None else options.estimator
    if not isinstance(chosen, str):
        return type(chosen).__name__, chosen
    if chosen == "mock":
        return chosen, MockEstimator({n: b.spec.mock_cost for n, b in lab.backends.items()})
    if chosen == "analytic":
        kernels = frozenset(name for name, b in lab.backends.items() if b.kind == "kernel")
        devices = frozenset(name for name, b in lab.backends.items() if b.is_device)
        return chosen, AnalyticEstimator(lab.target, kernels, device_backends=devices)
    if isinstance(lab.workers, Cluster):
        return chosen, ClusterEstimator(graph, samples, lab, lab.workers)
    _require_here(lab.target, lab.backends, "pass --estimator analytic")
    return chosen, MeasuredEstimator(graph, samples, lab)


def _search(
    workload: Workload, options: Options, *, to_confirm: bool
) -> tuple[Search, list[Placement], SearchReport]:
    """The finished search, with the best placement and, to confirm, its alternatives."""
    graph, samples, lab = workload.graph, workload.samples, workload.lab
    offers = Offers(graph, lab.backends, pinned_nodes(graph, options.pins, lab.backends))
    name, estimator = _estimator(graph, samples, options, lab)
    if cache_key := getattr(estimator, "cache_key", None):
        reach = options.budget, list(lab.backends), dict(options.pins), options.prune, options.ray
        estimator = CachedEstimator(
            estimator,
            lab.cache,
            lambda backend, label: (cache_key, lab.context(backend, label)),
            reach,
            lambda: lab.timer.was_crowded,
        )
    runs_regions = to_confirm or name == "measure"
    verify: Verify = RegionCheck(workload, options.tolerance) if runs_regions else lambda _: {}
    search = Search(offers, estimator, verify, prune=options.prune)
    if options.strategy == "greedy":
        placements = [search.greedy()]
    else:
        placements = search.cheapest(alternatives=to_confirm)
    report = search.report()
    hits = estimator.hits if isinstance(estimator, CachedEstimator) else 0
    report = replace(
        report, strategy=options.strategy, estimator=name, measured=report.measured - hits
    )
    if to_confirm:
        search.around([])  # The survey shows each node's price on the host.
    return search, placements, report


def _planned(
    source: ModelSource, plan: Plan, options: Options, folder: Path
) -> tuple[Graph, list[Candidate]]:
    model = open_model(source, folder, options.libraries)
    if model.sha256 != plan.model_sha256:
        raise InputError(
            f"The plan is for another model (SHA-256 {str(plan.model_sha256)[:12]}, not "
            f"{model.sha256[:12]}): run `collage partition` on this one."
        )
    graph = prepare_again(model, plan.shapes, freeze=plan.frozen)
    return graph, cover_of(plan, graph, backends_of(plan.target))
