"""A lowered candidate's second price: the share of the accuracy budget that it takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from collage.confirm.regions import batches, subject_of
from collage.confirm.untuned import Cases, Workload
from collage.files import digest
from collage.plan.accuracy import Score
from collage.plan.candidate import Candidate
from collage.plan.cost import Invalid
from collage.precision import sensitivity
from collage.precision.budget import Budget, damage
from collage.precision.metrics import DISTANCE
from collage.precision.samples import Split
from collage.precision.sensitivity import Finding, Losses
from collage.workers.local import JobFailed

_SECONDS = 15.0  # of disturbed runs in all
_MOST_SAMPLES = 8
_LEAST = 1e-9  # No rung is free, so that backing off always ends at the exact plan.
_SEARCHED = 0.5  # for a branch that has kept to the budget already. Scoring the whole decides.
_UNSEEN = 0.05  # of a user's distance, shared out by the error, in case it moves in steps


def damages(
    workload: Workload, split: Split, budget: Budget, candidates: Sequence[Candidate]
) -> Mapping[Candidate, float | Invalid]:
    """They depend on the weights and the samples, so they are never shared by fingerprint."""
    runner, context = workload.runner, cache(workload.runner.context)
    bodies = {candidate: _SEARCHED for candidate in candidates if candidate.bodies}
    candidates = [candidate for candidate in candidates if candidate not in bodies]
    subject = subject_of(workload, split.calibration), budget.pickled_distance
    keys = {
        c: digest(subject, c.region.indices, c.key, context(c.backend, c.label)) for c in candidates
    }
    findings = {c: known for c, key in keys.items() if (known := runner.cache.get("damage", key))}
    if missing := sorted((c for c in keys if c not in findings), key=lambda c: c.region.indices):
        runner.progress(f"Measuring the damage of {len(missing)} lowered candidates")
        runs = _SECONDS / split.seconds / len({candidate.region for candidate in missing})
        count = min(max(round(runs), 1), _MOST_SAMPLES)
        untuned = workload.cases.untuned[:1]  # The whole plan is tried on the others too.
        cases = Cases(split.calibration[:count], untuned, workload.cases.may_decline)
        for batch in batches(missing, len(cases.all) / len(workload.samples), outputs=True):
            for candidate, finding in _measure(
                workload, batch, cases, budget, math.ceil(0.5 / runs)
            ):
                findings[candidate] = finding
                if not isinstance(finding, str):  # A failure may be for lack of time or memory.
                    runner.cache.put("damage", keys[candidate], str(candidate), finding)
    losses = {c: finding for c, finding in findings.items() if not isinstance(finding, str)}
    shares = {
        c: max(_share(rule, own, budget) for rule in budget.rules) for c, own in losses.items()
    }
    if budget.pickled_distance:
        errors = {
            c: sum(x for key, x in own.items() if "error" in key) for c, own in losses.items()
        }
        scale = _UNSEEN * max(min(sum(shares.values()), 1e6), 1.0) / (sum(errors.values()) or 1)
        shares = {c: share + scale * errors[c] for c, share in shares.items()}
    return bodies | {
        c: shares[c] + _LEAST if c in shares else Invalid(findings[c]) for c in candidates
    }


def _share(rule: Score, losses: Losses, budget: Budget) -> float:
    if rule.metric == DISTANCE.name:
        return damage(rule, losses[DISTANCE.name])
    position = budget.outputs.index(rule.output)
    if rule.metric == "top1":  # It moves in steps. For usual logits, it follows from this.
        return damage(rule, math.sqrt(losses[f"{position} kl"]) / 2)
    return damage(rule, losses[f"{position} {rule.metric}"])


def _measure(
    workload: Workload, batch: Sequence[Candidate], cases: Cases, budget: Budget, together: int
) -> Iterator[tuple[Candidate, Finding]]:
    runner = workload.runner
    toolchain, failures = runner.compile(batch)
    yield from failures.items()
    if not (batch := [candidate for candidate in batch if candidate not in failures]):
        return
    arguments = workload.graph, batch, toolchain, cases, budget, together, runner.target.threads
    try:
        patience = max(runner.seconds_left, 10 * _SECONDS)
        findings = runner.workers.call_within(patience, sensitivity.measure, *arguments)
    except JobFailed as failure:
        if len(batch) == 1:
            yield batch[0], str(failure)
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]) if batch[1:] else ():
            yield from _measure(workload, half, cases, budget, together)
    else:
        yield from zip(batch, findings, strict=True)
