"""Races the contenders that a judge has admitted: who is fastest, and by how much."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from collage.confirm.comparison import BUNDLE, Comparison, Entry
from collage.confirm.judge import Judge
from collage.confirm.race import Contender, Times, combined, heats_of, run_race
from collage.cost.runner import Runner
from collage.plan.target import HOST
from collage.runtime.ort import Feeds
from collage.workers.local import JobFailed


class Racing:
    def __init__(self, judge: Judge, timed: Sequence[Feeds], runner: Runner) -> None:
        """`timed` are the samples that stand for all of them."""
        self._judge, self._timed, self._runner = judge, timed, runner

    def run(self, seconds: float, among: Collection[str] = (), *, decides: bool = False) -> Times:
        """All that were admitted, or the host and `among`. One that fails only now has no times.

        A race that `decides` keeps out of the way of other programs.
        """

        def contenders() -> list[Contender]:
            return [
                c for name, c in self._judge.admitted.items() if not among or name in (HOST, *among)
            ]

        self._runner.progress(f"Racing {', '.join(c.name for c in contenders())}")
        try:
            return self._race(contenders(), seconds, decides)
        except JobFailed:
            for contender in contenders()[1:]:
                try:
                    self._race([self._judge.admitted[HOST], contender], 0.0, False)
                except JobFailed as failure:
                    self._judge.disqualify(contender.name, failure)
        return self._race(contenders(), seconds, decides)

    def _race(self, contenders: Sequence[Contender], seconds: float, decides: bool) -> Times:
        heats = self._runner.workers.call(heats_of, contenders)
        return combined([self._heat(heat, seconds / len(heats), decides) for heat in heats])

    def _heat(self, contenders: Sequence[Contender], seconds: float, decides: bool) -> Times:
        patience = (
            max(seconds, 0) + len(contenders) * self._judge.patience
        )  # The budget may be overrun.
        timer, job = self._runner.timer, partial(run_race, contenders, self._timed, seconds)
        timing = (timer.fairly if decides else timer.once)(job, patience)
        fewer = timing.threads if timing.threads < self._runner.target.threads else 0
        return replace(timing.result, crowding=timing.crowding, threads=fewer)

    def rival(self, times: Times) -> str:
        racing = [
            name
            for name in self._judge.engines
            if name in times.rounds and name in self._judge.admitted
        ]
        return max(racing, key=lambda name: times.speedup(name, over=HOST).value)

    def comparison(self, times: Times, bundle: str) -> Comparison:
        own = times.seconds(bundle) * len(self._judge.cases.samples) / len(self._timed)

        def entry(name: str) -> Entry:
            if name not in times.rounds:
                return self._judge.entries[name]
            # Ratios within rounds are steadier than times, so the times follow from them.
            speedup = times.speedup(bundle, over=name)
            return replace(self._judge.entries[name], seconds=own * speedup.value, speedup=speedup)

        rival, is_lowered = self.rival(times), bool(self._judge.admitted[bundle].budgeted)
        return Comparison(
            [entry(name) for name in self._judge.engines],
            replace(entry(bundle), name=BUNDLE),
            rival,
            times.speedup(bundle, over=rival),
            times.noise,
            min(len(times.rounds[bundle]), len(times.rounds[rival])),
            self._judge.limits[bundle],
            "budget" if is_lowered else "noise" if self._judge.is_noisy(bundle) else "tolerance",
            times.crowding,
            [
                entry(name)
                for name in self._judge.entries
                if name not in (bundle, *self._judge.engines)
            ],
            0.0 if bundle == HOST or is_lowered else float(self._judge.reference.noise.max()),
        )
