"""The public functions: `optimize` is `partition`, a race of the best plans, and `build`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Unpack

from collage.backends.registry import backends_of, with_backends
from collage.bundle.rewrite import write_rewritten
from collage.confirm.confirm import build_contender
from collage.confirm.regions import RegionCheck
from collage.cost.runner import Runner
from collage.errors import InputError
from collage.files import StrPath, check_file_destination
from collage.graph.graph import Graph
from collage.graph.load import ModelSource
from collage.graph.prepare import open_model
from collage.pipeline.accuracy import with_accuracy
from collage.pipeline.bodies import planned
from collage.pipeline.foreign import buildable_here
from collage.pipeline.options import Keywords, Libraries, Options
from collage.pipeline.plans import as_covered, plan_of
from collage.pipeline.result import Result, bundled
from collage.pipeline.setup import (
    Workspace,
    needing_the_host,
    open_workspace,
    require_here,
    runner_for,
)
from collage.pipeline.stages import (
    cheapest_covers,
    confirmed,
    estimator_for,
    estimator_name,
    prepared,
    proposed,
    report_of,
)
from collage.plan.candidate import Candidate
from collage.plan.plan import Plan, read_plan
from collage.plan.target import HOST, Target
from collage.precision.lowering import lowered
from collage.search.search import Search, Verify


def optimize(model: ModelSource, **keywords: Unpack[Keywords]) -> Result:
    """Search for the fastest mix of backends, confirm it end to end, and build it."""
    options = Options(**keywords)
    target = options.resolved_target()
    if options.ray is None:
        require_here(target, backends_of(target), "`collage partition` can plan without running")
    with _opened(target, options) as (workspace, runner):
        workload, terms = prepared(model, options, runner, Path(workspace.name))
        offers = proposed(workload, terms, options)
        estimator = estimator_for(workload, options)
        check = RegionCheck(workload, options.tolerance)
        search = Search(offers, estimator, check, prune=options.prune)
        placements = cheapest_covers(search, options, alternatives=True)
        lowering = lowered(workload, terms, search) if terms else None
        plan, verdict = confirmed(workload, search, placements, lowering, options)
        return bundled(
            plan, verdict.contender, workload.graph, runner, workspace, verdict.comparison
        )


def partition(model: ModelSource, **keywords: Unpack[Keywords]) -> Plan:
    """Search only. Regions are checked only where they are measured."""
    options = Options(**keywords)
    target = options.resolved_target()
    if options.accuracy is not None and options.ray is None:
        require_here(target, backends_of(target), "--accuracy must run the model, so pass --ray")
    with ExitStack() as afterwards, _opened(target, options) as (workspace, runner):
        afterwards.enter_context(workspace)
        workload, terms = prepared(model, options, runner, Path(workspace.name))
        offers = proposed(workload, terms, options)
        estimator = estimator_for(workload, options)
        is_measured = terms or estimator_name(options, runner) == "measure"
        check: Verify = RegionCheck(workload, options.tolerance) if is_measured else lambda _: {}
        search = Search(offers, estimator, check, prune=options.prune)
        (placement,) = cheapest_covers(search, options, alternatives=False)
        lowering = lowered(workload, terms, search) if terms else None
        placement = (lowering and lowering.placement) or placement
        plan = plan_of(placement, search, report_of(search, options, runner), frozen=options.freeze)
        return with_accuracy(plan, placement, lowering, workload.graph) if lowering else plan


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
    with open_workspace() as workspace:
        graph, cover = _planned(model, plan, options, Path(workspace.name))
        plan, names = as_covered(plan, cover), {candidate.backend for candidate in cover}
        used = {n: b for n, b in backends_of(plan.target).items() if n in names and n != HOST}
        if ray is None:
            require_here(Target(), used, "`collage rewrite` needs no engine")
            plan, cover = buildable_here(plan, cover, used)
        with runner_for(with_backends(plan.target, [*used, HOST]), options, graph.folder) as runner:
            contender = build_contender("bundle", graph, cover, runner)
            return bundled(plan, contender, graph, runner, workspace, None)


def rewrite(
    model: ModelSource, plan: Plan | StrPath, path: StrPath, *, custom_ops: Libraries = None
) -> None:
    """Write standard ONNX in which each of a plan's regions is a local function."""
    plan = plan if isinstance(plan, Plan) else read_plan(Path(plan))
    check_file_destination(Path(path))
    options = Options(custom_ops=custom_ops)
    with open_workspace() as workspace, workspace:
        write_rewritten(*_planned(model, plan, options, Path(workspace.name)), Path(path))


@contextmanager
def _opened(target: Target, options: Options) -> Iterator[tuple[Workspace, Runner]]:
    with (
        open_workspace() as workspace,
        runner_for(target, options, Path(workspace.name)) as runner,
        needing_the_host(),
    ):
        yield workspace, runner


def _planned(
    source: ModelSource, plan: Plan, options: Options, folder: Path
) -> tuple[Graph, list[Candidate]]:
    model = open_model(source, folder, options.libraries)
    if model.sha256 != plan.model_sha256:
        raise InputError(
            f"The plan is for another model (SHA-256 {str(plan.model_sha256)[:12]}, not "
            f"{model.sha256[:12]}): run `collage partition` on this one."
        )
    return planned(model, plan, backends_of(plan.target))
