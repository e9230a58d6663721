"""Checks whole models against the host's answers, and admits those that are right to the race."""

import math
import time
from functools import partial
from pathlib import Path

import numpy as np

from collage.backends.backend import EngineBackend, is_exact
from collage.confirm.accuracy import describe
from collage.confirm.comparison import Entry
from collage.confirm.race import Contender, engine_alone, outputs_of
from collage.confirm.reference import Reference
from collage.confirm.untuned import Cases, untuned_text
from collage.cost.runner import Runner
from collage.plan.cost import Invalid, Wrong
from collage.plan.target import HOST
from collage.workers.local import JobFailed, JobStarved

_PEER_LIMIT = 0.01  # An engine that is this near counts as a rival, though a plan would not.


class Judge:
    def __init__(self, host: Contender, cases: Cases, runner: Runner, tolerance: float) -> None:
        self._host, self.cases, self._runner = host, cases, runner
        start = time.monotonic()
        self.reference = Reference(host, cases, runner, 10 * tolerance)
        self._host_seconds = time.monotonic() - start  # to load the model and run it
        self.admitted = {HOST: host}
        self.entries = {HOST: Entry(HOST, error=0.0)}
        self.limits = {HOST: self.reference.usual_limit}  # the widest that each has needed
        self.engines = [HOST]
        self.problems: dict[str, Invalid] = {}  # of those that are not admitted
        self.was_starved = False  # Some contender ran out of time or memory.

    def enter_engines(self, folder: Path) -> None:
        for backend in self._runner.backends.values():
            if isinstance(backend, EngineBackend) and is_exact(backend):
                self.engines.append(backend.name)
                build = partial(engine_alone, backend, self._host, folder)
                try:
                    self.enter(self._runner.workers.write(build, self.patience), _PEER_LIMIT)
                except JobFailed as failure:
                    self.disqualify(backend.name, failure)

    def enter(self, contender: Contender, allowance: float = 0.0) -> Invalid | None:
        """Admit a contender to the race, or say why not. With an allowance, on the samples only."""
        name = contender.name
        try:
            self.entries[name], self.limits[name] = self._examine(contender, allowance)
        except JobFailed as failure:
            self.disqualify(name, failure)
        else:
            if problem := self.entries[name].problem:
                self.problems[name] = Wrong(problem)
            else:
                self.admitted[name] = contender
        return self.problems.get(name)

    def check(self, contender: Contender) -> Wrong | None:
        """Why it would not be admitted. Raises if it fails."""
        problem = self._examine(contender, 0.0)[0].problem
        return Wrong(problem) if problem else None

    def _examine(self, contender: Contender, allowance: float) -> tuple[Entry, float]:
        cases = Cases(self.cases.samples) if allowance else self.cases
        arguments = contender, cases, self._runner.target.threads
        outputs = self._runner.workers.call_within(self.patience, outputs_of, *arguments)
        errors = self.reference.errors(outputs)
        worst, is_budgeted = float(errors.max()), np.isin(contender.outputs, [*contender.budgeted])
        errors = np.where(is_budgeted & np.isfinite(errors), 0.0, errors)
        limits = self.reference.limits(errors)
        problem = None
        for case, output in np.argwhere(errors > np.maximum(limits, allowance))[:1]:
            limit = max(limits[case, output], allowance)
            where = f"{untuned_text(cases.all[case])} " if case >= len(cases.samples) else ""
            problem = f"{where}its output {describe(errors[case, output], limit)}"
        usual = self.reference.usual_limit
        entry = Entry(
            contender.name, error=worst if math.isfinite(worst) else None, problem=problem
        )
        return entry, float(limits.max(where=errors > usual, initial=usual))

    def disqualify(self, name: str, failure: JobFailed) -> None:
        self.was_starved |= isinstance(failure, JobStarved)
        self.admitted.pop(name, None)
        self.problems[name] = Invalid(f"it fails: {failure}")
        self.entries[name] = Entry(name, problem=self.problems[name].reason)

    def is_noisy(self, name: str) -> bool:
        """Whether it is right only by the rule for models that amplify rounding."""
        return self.limits[name] > self.reference.usual_limit

    @property
    def patience(self) -> float:
        """After this long a contender counts as hung."""
        return max(self._runner.seconds_left / 3, 30 + 20 * self._host_seconds)
