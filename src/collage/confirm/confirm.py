"""Costs do not quite add up, so the best covers and each single engine race end to end."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from collage.bundle.steps import Toolchain, write_steps
from collage.confirm.comparison import Comparison
from collage.confirm.decide import LEG_SECONDS, Handicaps, leader, settle, wins
from collage.confirm.judge import Judge
from collage.confirm.race import Contender, Times
from collage.confirm.racing import Racing
from collage.confirm.regions import subject_of
from collage.confirm.repair import without_faults
from collage.confirm.untuned import Workload
from collage.cost.runner import Runner
from collage.cost.timing import representatives
from collage.files import digest
from collage.graph.graph import Graph
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.plan.cost import Invalid, Wrong
from collage.plan.target import HOST
from collage.runtime.manifest import Step
from collage.workers.crowding import CROWDED
from collage.workers.local import JobFailed

_PRICE_OF_NOISE = 1.08  # how much faster a cover must be to beat one that is within the tolerance
_FAR_AHEAD = 1.2  # times as fast as an engine was in an earlier race
_WORTH_REPAIRING = 1.05  # times the saving of the best cover that passed
_PROBES = range(8, 32)  # for one repair: as many whatever the budget, and at most

Placed = list[Candidate]  # a cover, less what the host runs
Built = Mapping[frozenset[Candidate], Contender]  # by what is placed


class Proposer(Protocol):
    def saving(self, candidate: Candidate) -> float:
        """What it is expected to save against the host."""

    def alone_on(self, backend: str) -> Placed:
        """As much of the model as one backend takes and gets right."""


@dataclass(frozen=True)
class Verdict:
    placed: Placed  # of the plan to keep
    contender: Contender
    comparison: Comparison
    notes: list[str]
    faults: Mapping[Candidate, Invalid]  # the regions that made a plan fail its check
    is_settled: bool = True  # More rounds would not change it.


def build_contender(
    name: str, graph: Graph, cover: Sequence[Candidate], runner: Runner
) -> Contender:
    toolchain, failures = runner.compile(cover)
    for candidate, reason in failures.items():
        raise JobFailed(f"{candidate}: {reason}")
    folder = graph.folder / name
    placed = [candidate for candidate in cover if not candidate.on_host]
    steps = runner.workers.write(partial(_write_folder, graph, placed, toolchain, folder))
    return Contender(name, folder, steps, [output.name for output in graph.outputs])


def _reused_or_built(
    name: str, graph: Graph, placed: Placed, runner: Runner, built: Built
) -> Contender:
    known = built.get(frozenset(placed))
    return replace(known, name=name) if known else build_contender(name, graph, placed, runner)


def _write_folder(
    graph: Graph, placed: Sequence[Candidate], toolchain: Toolchain, folder: Path
) -> list[Step]:
    folder.mkdir()
    return write_steps(graph, placed, replace(toolchain, has_plain_paths=True), folder)


def confirm(
    workload: Workload,
    covers: Sequence[Placed],
    proposer: Proposer,
    *,
    tolerance: float,
    obey: bool,
    budgeted: Collection[str] = (),
    built: Built = MappingProxyType({}),
) -> Verdict:
    """Keep a cover only where it wins beyond the noise, or with `obey` wherever it is right.

    A clear win on a quiet machine is remembered, and not raced again. A cover with rungs has
    been scored already, so its `budgeted` outputs only have to be sound. Under another budget, one
    that is far ahead of where the engines stood then does not race them again, and a tie
    between covers gets no further leg. What is `built` already is not built again.
    """
    graph, runner = workload.graph, workload.runner
    contexts = [runner.context(name) for name in runner.backends]
    key = digest(subject_of(workload), list(map(identity_of, covers)), contexts, tolerance, obey)
    if known := runner.cache.get("race", key):
        runner.progress("Building the plan that won an earlier race")
        placed = [_restored(graph, entry) for entry in known["placed"]]
        return Verdict(
            placed,
            _reused_or_built("plan", graph, placed, runner, built),
            Comparison.from_json(known["comparison"]),
            [*known["notes"], "The race's figures are from the cache of an earlier run."],
            {
                _restored(graph, entry): (Wrong if kind == [Wrong.kind] else Invalid)(reason)
                for entry, reason, *kind in known["faults"]
            },
        )
    contest = _Contest(workload, proposer, tolerance, budgeted, built)
    engines_key = digest(subject_of(workload), contexts, tolerance)
    earlier = runner.cache.get("engines", engines_key) if budgeted and not obey else None
    verdict = contest.run(covers, obey=obey, earlier=earlier and Comparison.from_json(earlier))
    comparison = verdict.comparison
    is_disturbed = comparison.crowding > CROWDED or runner.timer.was_crowded or contest.was_starved
    if not verdict.placed or comparison.speedup.low <= 1 or is_disturbed:
        return verdict
    subject = f"{len(graph.nodes)} nodes"
    if budgeted and contest.raced_engines:  # A tie between covers says nothing against this.
        runner.cache.put("engines", engines_key, subject, asdict(comparison))
    if verdict.is_settled:
        record = {
            "placed": list(map(_stored, verdict.placed)),
            "comparison": asdict(comparison),
            "notes": verdict.notes,
            "faults": [(_stored(c), why.reason, why.kind) for c, why in verdict.faults.items()],
        }
        runner.cache.put("race", key, subject, record)
    return verdict


def identity_of(cover: Sequence[Candidate]) -> object:
    return list(map(_stored, cover))


def _stored(candidate: Candidate) -> Any:
    return candidate.region.indices, candidate.backend, candidate.label, candidate.variant


def _restored(graph: Graph, stored: Any) -> Candidate:
    indices, backend, label, variant = stored
    return Candidate(Region.of(graph, indices), backend, label, tuple(map(tuple, variant)))


class _Contest:
    def __init__(
        self,
        workload: Workload,
        proposer: Proposer,
        tolerance: float,
        budgeted: Collection[str],
        built: Built,
    ) -> None:
        self._workload, self._proposer, self._budgeted = workload, proposer, budgeted
        self._graph, self._runner = graph, runner = workload.graph, workload.runner
        self._build = partial(_reused_or_built, graph=graph, runner=runner, built=built)
        host = self._build(HOST, placed=[])
        self._judge = Judge(host, workload.cases, runner, tolerance)
        self._racing = Racing(self._judge, representatives(graph, workload.samples), runner)
        self._built = {HOST: host}
        self._plans: dict[str, Placed] = {}
        self._faults: dict[Candidate, Invalid] = {}
        self._probes = 0
        self.raced_engines = True  # and did not take their figures from an earlier race

    @property
    def was_starved(self) -> bool:
        return self._judge.was_starved

    def run(self, covers: Sequence[Placed], *, obey: bool, earlier: Comparison | None) -> Verdict:
        judge, runner, is_first_budget = self._judge, self._runner, not earlier
        if is_first_budget:
            judge.enter_engines(self._graph.folder)
        for cover in covers:
            if len(self._standing) < 2 or runner.seconds_left > 3 * LEG_SECONDS:
                self._enter(cover)
        self._repair()
        times = self._first_leg(decides=not obey and bool(self._standing))
        if earlier and not self._is_far_ahead(times, earlier):
            judge.enter_engines(self._graph.folder)
            times, earlier = self._first_leg(decides=True), None
        if not obey and self._enter_faster_engine(times):
            times = self._first_leg(decides=True)
        is_settled, self.raced_engines = True, not earlier
        if not obey:
            arguments = judge, self._racing, runner, times, self._handicaps(times)
            times, is_settled = settle(*arguments, breaks_ties=is_first_budget)
        handicaps = self._handicaps(times)
        best = leader(times, {n: h for n, h in handicaps.items() if obey or wins(times, n)})
        placed, comparison = self._plans.get(best, []), self._racing.comparison(times, best)
        notes = self._notes(times, is_mix=bool(placed))
        if earlier and earlier.engines[1:]:
            comparison = comparison.with_engines_of(earlier)
            notes.append("The other engines' figures are from the cache of an earlier run.")
        return Verdict(placed, self._built[best], comparison, notes, self._faults, is_settled)

    @property
    def _standing(self) -> list[str]:
        return [name for name in self._plans if name not in self._judge.problems]

    def _enter(self, placed: Placed) -> bool:
        """Whether it is new, and passes."""
        if not placed or set(placed) in map(set, self._plans.values()):
            return False
        name = f"plan {len(self._plans) + 1}"
        self._plans[name] = placed
        self._runner.progress(f"Building {name}")
        try:
            budgeted = self._budgeted if any(candidate.rung for candidate in placed) else ()
            self._built[name] = replace(self._build(name, placed=placed), budgeted=budgeted)
        except JobFailed as failure:
            self._judge.disqualify(name, failure)
            return False
        return self._judge.enter(self._built[name]) is None

    def _repair(self) -> None:
        """Enter what is sound of the most promising plan that failed, if that is worth having."""
        savings = {n: sum(map(self._proposer.saving, plan)) for n, plan in self._plans.items()}
        if not (failed := [name for name in self._plans if name not in self._standing]):
            return
        name = max(failed, key=savings.__getitem__)
        if any(_WORTH_REPAIRING * savings[other] > savings[name] for other in self._standing):
            return
        self._runner.progress(f"Looking for what is wrong with {name}")
        regions = sorted(self._plans[name], key=self._proposer.saving, reverse=True)
        problem = self._judge.problems[name]
        kept, self._faults = without_faults(regions, problem, self._probe, self._may_probe)
        self._enter([candidate for candidate in self._plans[name] if candidate in kept])

    def _may_probe(self) -> bool:
        has_time = self._runner.seconds_left > 3 * LEG_SECONDS
        return self._probes < (_PROBES.stop if has_time else _PROBES.start)

    def _probe(self, placed: Placed) -> Invalid | None:
        self._probes += 1
        name, placed = f"probe {self._probes}", sorted(placed, key=lambda c: c.region.first)
        try:
            return self._judge.check(build_contender(name, self._graph, placed, self._runner))
        except JobFailed as failure:
            return Invalid(f"it fails: {failure}")
        finally:
            self._runner.workers.write(partial(shutil.rmtree, self._graph.folder / name, True))

    def _first_leg(self, *, decides: bool) -> Times:
        wanted = LEG_SECONDS / 3 if decides else 1.0  # That settles a clear win.
        seconds = min(wanted, self._runner.seconds_left / 3)
        return self._racing.run(seconds, decides=decides)

    def _is_far_ahead(self, times: Times, earlier: Comparison) -> bool:
        bar = _FAR_AHEAD * earlier.pace(earlier.rival)
        return any(times.speedup(name, over=HOST).low > bar for name in self._standing)

    def _enter_faster_engine(self, times: Times) -> bool:
        """Whatever its price was, an engine that is seen to beat every plan gets one."""
        rival = self._racing.rival(times)
        others = (HOST, *self._standing)
        is_ahead = all(times.speedup(rival, over=name).value > 1 for name in others)
        return is_ahead and self._enter(self._proposer.alone_on(rival))

    def _handicaps(self, times: Times) -> Handicaps:
        def handicap(name: str) -> float:
            # Kernels run on the host's threads. An engine's own may fare otherwise when quiet.
            has_engine = any(step.loader for step in self._built[name].steps)
            luck = times.crowding if has_engine and times.crowding > CROWDED else 0.0
            return (1 + luck) * (_PRICE_OF_NOISE if self._judge.is_noisy(name) else 1)

        return {name: handicap(name) for name in self._standing}

    def _notes(self, times: Times, *, is_mix: bool) -> list[str]:
        judge, workload = self._judge, self._workload
        dropped = (name for name in self._plans if name in judge.problems)
        notes = [f"{n.capitalize()} was dropped: {judge.problems[n].reason}." for n in dropped]
        if self._faults:
            more = f", and {len(self._faults) - 1} more" * (len(self._faults) > 1)
            notes.append(f"At fault was {next(iter(self._faults))}{more}.")
        if is_mix:
            notes += judge.reference.poor_samples()
        if is_mix and workload.has_open_sizes and not workload.cases.untuned:
            notes.append(
                "Only the samples' shapes were checked, as the model refuses those that were made "
                "from them: pass --inputs of several shapes."
            )
        if times.threads:
            notes.append(
                f"Other programs kept the machine busy, so the race ran on {times.threads} of "
                f"{self._runner.target.threads} threads."
            )
        return notes
