"""Collage survives a faulty backend by leaving its work to the host, which gives right answers.

So a test of answers alone cannot fail. Here each fault that Collage survives fails the test, unless
it is expected: by `@pytest.mark.expects_fault(pattern)`, or inside `with expecting(pattern)`.
So does a kernel's plain path. A whole call's fallback is a warning, which
pyproject.toml makes an error outside `pytest.warns`.
"""

import logging
import re
from contextlib import contextmanager
from functools import wraps

import pytest

from collage.confirm.comparison import BUNDLE
from collage.confirm.judge import Judge
from collage.confirm.regions import RegionCheck
from collage.cost.measured import MeasuredEstimator
from collage.cost.runner import Runner
from collage.pipeline.result import Result
from collage.plan.cost import Invalid

# No `except Exception` catches it.
Fault = pytest.fail.Exception

_expected = []  # of (pattern, the faults that matched it)


@contextmanager
def allowing(pattern):
    """Gives the list of the faults that matched."""
    _expected.append((pattern, matched := []))
    try:
        yield matched
    finally:
        _expected.pop()


@contextmanager
def expecting(pattern):
    """Unlike `allowing`, fails if no such fault occurs."""
    with allowing(pattern) as matched:
        yield matched
    if not matched:
        pytest.fail(f"No fault matched {pattern!r}.")


def report(culprit, reason):
    fault = f"{culprit}: {reason}"
    lists = [matched for pattern, matched in _expected if re.search(pattern, fault)]
    if not lists:
        pytest.fail(f"A fault that the test does not expect (see tests/strict.py). {fault}")
    for matched in lists:
        matched.append(fault)


def watch(patch):
    """Report from each place where Collage drops a candidate or a plan, and carries on."""

    def instead_of(owner, name):
        original = getattr(owner, name)

        def install(wrapper):
            method = wraps(original)(lambda *given, **named: wrapper(original, *given, **named))
            patch.setattr(owner, name, method)

        return install

    logger = logging.getLogger("collage")
    patch.setattr(logger, "info", lambda text, *values: report("a call", text % values))

    @instead_of(Runner, "compile")
    def _(original, *given, **named):
        toolchain, failures = original(*given, **named)
        for candidate, reason in failures.items():
            report(candidate, reason)
        return toolchain, failures

    @instead_of(MeasuredEstimator, "estimate")
    def _(original, *given, **named):
        for candidate, cost in original(*given, **named):
            if isinstance(cost, Invalid):
                report(candidate, cost.reason)
            yield candidate, cost

    @instead_of(RegionCheck, "__call__")
    def _(original, *given, **named):
        wrong = original(*given, **named)
        for candidate, problem in wrong.items():
            report(candidate, problem.reason)
        return wrong

    @instead_of(Judge, "enter")
    def _(original, judge, contender, *given, **named):
        problem = original(judge, contender, *given, **named)
        # The others are rivals: whole engines, on models that their backends may not offer to take.
        if problem and contender.name.startswith(("plan", BUNDLE)):
            report(contender.name, problem.reason)
        return problem

    @instead_of(Result, "__init__")
    def _(original, result, *given, **named):
        original(result, *given, **named)
        for mix in result.comparison.mixes if result.comparison else ():
            if mix.problem:  # It may also have failed to build, or in the race.
                report("the result", f"{mix.name.capitalize()} was dropped: {mix.problem}")
