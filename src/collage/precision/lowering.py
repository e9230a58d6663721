"""Finds the fastest cover that keeps to an accuracy budget.

Damages only propose. A cover is built and scored on samples that took no part in calibration, and
the score corrects the next proposal: back along the frontier if it misses, and on if it has room.
"""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path

from collage.confirm.confirm import Built, build_contender, identity_of
from collage.confirm.race import Contender
from collage.confirm.regions import subject_of
from collage.confirm.untuned import Workload
from collage.cost.timing import Weighted
from collage.errors import InputError
from collage.files import digest
from collage.plan.accuracy import Accuracy, Score, Tradeoff
from collage.plan.candidate import Candidate
from collage.plan.cost import Invalid
from collage.precision.budget import Budget, limit_for, used_by
from collage.precision.damage import damages
from collage.precision.frontier import Point, cheapest_within, outline
from collage.precision.samples import Split
from collage.precision.scoring import scores_of, write_expected
from collage.search.search import Placement, Search
from collage.workers.local import JobFailed

_AIM = 0.9  # of the budget
_FIRST_GUESS = 1.3  # A score's bound over the predicted damage, before any is measured.
# At least, after a miss. It is squared each time: one layer whose damage was underrated can make
# plan after plan miss narrowly.
_BACK_OFF = 0.7
_WORTH_A_TRY = 0.975  # of the time of the best cover that has passed
_MOST_TRIES, _MOST_AFTER_A_PASS = 6, 3
_TRY_SECONDS = 60.0  # are kept for the race and the build


@dataclass(frozen=True)
class Terms:
    """What the user allows, and the samples to show it on."""

    budget: Budget
    split: Split
    lowerable: frozenset[int]


@dataclass(frozen=True)
class Lowering:
    terms: Terms
    placement: Placement | None  # None where no rung keeps to the budget, or gains
    accuracy: Accuracy
    damages: Mapping[Candidate, float]
    built: Built  # for scoring, and of use to the race


def lowered(workload: Workload, terms: Terms, search: Search) -> Lowering:
    on_host = search.known_seconds([c for c in search.costs if c.on_host]) / len(workload.samples)
    is_plain_mean = on_host and not isinstance(workload.samples[0], Weighted)
    split = replace(terms.split, seconds=on_host) if is_plain_mean else terms.split
    found = damages(workload, split, terms.budget, search.faster_rungs())
    search.offers.refused |= {c: why for c, why in found.items() if isinstance(why, Invalid)}
    shares = {c: share for c, share in found.items() if not isinstance(share, Invalid)}
    scorer, best, scores = _Scorer(workload, terms), None, list(terms.budget.rules)
    correction, ceiling, back_off, tries = _FIRST_GUESS, math.inf, _BACK_OFF, 0
    while tries < (_MOST_AFTER_A_PASS if best else _MOST_TRIES):
        point = cheapest_within(search, shares, min(_AIM / correction, ceiling))
        is_late = workload.runner.seconds_left < _TRY_SECONDS
        if not point.damage or (best and (is_late or point.cost > _WORTH_A_TRY * best.cost)):
            break
        if not search.all_right(point.cover):
            continue
        own, tries = scorer.scores(point.cover), tries + 1
        used = used_by(own[0]) if own else math.inf
        if used <= 1:
            best, scores = point, own
        else:
            ceiling, back_off = back_off * point.damage, back_off**2
        scorer.keep_only(best.cover if best else [])
        correction = min(max(used / point.damage, correction / 100), correction * 100)
    need = correction / _AIM
    if best:  # It has passed, so it needs no more than the budget.
        need = min(max(used_by(scores[0]) / _AIM, need * best.damage / 100), 1) / best.damage
    frontier = _frontier(search, shares, scores[0], need, best)
    counts = len(terms.split.calibration), len(terms.split.held_out)
    placement = search.choose(best.cover) if best else None
    accuracy = Accuracy(tuple(scores), *counts, frontier)
    return Lowering(terms, placement, accuracy, shares, scorer.built)


def _frontier(
    search: Search, shares: Mapping[Candidate, float], rule: Score, need: float, best: Point | None
) -> tuple[Tradeoff, ...]:
    """`need` is the budget that a predicted damage of 1 calls for."""
    return tuple(
        Tradeoff(
            limit_for(rule, need * point.damage) if point.damage else None,
            point.cost,
            sum(bool(candidate.rung) for candidate in point.cover),
            point.damage == (best.damage if best else 0),
        )
        for point in outline(search, shares, best)
    )


class _Scorer:
    def __init__(self, workload: Workload, terms: Terms) -> None:
        self._graph, self._runner, self._terms = workload.graph, workload.runner, terms
        contexts = [self._runner.context(name) for name in self._runner.backends]
        samples = [*terms.split.calibration, *terms.split.held_out]
        self._subject = subject_of(workload, samples), contexts, terms.budget.rules
        self.built: dict[frozenset[Candidate], Contender] = {}
        self._numbers = count()

    def _build(self, cover: Sequence[Candidate]) -> Contender:
        name = f"scored {next(self._numbers)} of {self._graph.sha256[:8]}"  # Bodies share a folder.
        self.built[_placed(cover)] = build_contender(name, self._graph, cover, self._runner)
        return self.built[_placed(cover)]

    def keep_only(self, cover: Sequence[Candidate]) -> None:
        """Of the builds, this one and the host's. Each may be larger than the model."""
        for placed in self.built.keys() - {_placed(cover), frozenset()}:
            self._runner.workers.write(partial(shutil.rmtree, self.built.pop(placed).folder, True))

    @cached_property
    def _expected(self) -> Path:
        """The file of the host's outputs."""
        runner, path = self._runner, self._graph.folder / "expected.pickle"
        host = self._build([])
        job = partial(write_expected, host, self._terms.split.held_out, path, runner.target.threads)
        if failure := runner.workers.write(job):
            raise InputError(
                f"The model fails on a sample: pass --inputs that it can run. {failure}"
            )
        return path

    def scores(self, cover: Sequence[Candidate]) -> list[Score]:
        """On the held-out samples, the tightest rule first. None if it cannot be built or run."""
        cache, key = self._runner.cache, digest(self._subject, identity_of(cover))
        # A function of the user's may have changed without a sign.
        is_lasting = not self._terms.budget.pickled_distance
        if is_lasting and (known := cache.get("score", key)):
            return [Score(**entry) for entry in known]
        scores = sorted(self._measure(cover), key=used_by, reverse=True)
        if is_lasting and scores:
            cache.put("score", key, f"{len(self._graph.nodes)} nodes", list(map(asdict, scores)))
        return scores

    def _measure(self, cover: Sequence[Candidate]) -> list[Score]:
        runner, samples, budget = self._runner, self._terms.split.held_out, self._terms.budget
        rungs = sum(bool(candidate.rung) for candidate in cover)
        runner.progress(f"Scoring {rungs} lowered regions on {len(samples)} held-out samples")
        try:
            arguments = self._build(cover), self._expected, samples, budget, runner.target.threads
            return runner.workers.call(scores_of, *arguments)
        except JobFailed as failure:
            runner.progress(f"That plan fails: {failure}")
            return []


def _placed(cover: Sequence[Candidate]) -> frozenset[Candidate]:
    return frozenset(candidate for candidate in cover if not candidate.on_host)
