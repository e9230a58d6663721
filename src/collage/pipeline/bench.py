"""Races a bundle against each single engine."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from collage.backends.registry import with_backends
from collage.confirm.comparison import BUNDLE, Comparison
from collage.confirm.judge import Judge
from collage.confirm.race import Contender, host_alone
from collage.confirm.racing import Racing
from collage.confirm.untuned import Cases
from collage.cost.runner import Progress, open_runner
from collage.errors import CollageError, InputError
from collage.graph.samples import made_up_sample, read_samples
from collage.pipeline.options import Options, Samples, check_threads
from collage.plan.accuracy import Score
from collage.plan.plan import read_plan
from collage.plan.target import Target
from collage.precision.budget import Budget
from collage.precision.scoring import scores_of, write_expected
from collage.runtime.manifest import Manifest, fittest, read_manifest
from collage.runtime.ort import Feeds
from collage.workers.local import JobFailed

_LONGEST_RACE = 86_400  # seconds


def bench(
    bundle: Path,
    *,
    inputs: Samples | None,
    threads: int | None,
    seconds: float,
    progress: Progress | None = None,
) -> Comparison:
    """Without `inputs`, on made-up samples of the shapes that the bundle was tuned on."""
    check_threads(threads)
    if not 0 <= seconds <= _LONGEST_RACE:
        raise InputError(f"seconds is {seconds}, but must be from 0 to {_LONGEST_RACE}.")
    bundle = fittest(bundle.absolute())
    manifest = read_manifest(bundle)
    if not manifest.source:
        raise InputError(f"{bundle} lacks the model to race against: build it with its fallback.")
    if misfit := manifest.misfit():
        raise InputError(f"{bundle} does not fit this machine: {misfit}. Optimise the model here.")
    manifest.verify(bundle, manifest.files)
    samples = read_samples(inputs, manifest.inputs, manifest.overridable)
    target = with_backends(Target(threads=threads or manifest.threads), None)
    with (
        tempfile.TemporaryDirectory(prefix="collage-") as folder,
        open_runner(target, Path(folder), folder, progress, time.monotonic()) as runner,
    ):
        host = host_alone(bundle, manifest)
        is_made_up, samples = not samples, samples or _made_up(bundle, manifest)
        try:
            judge = Judge(host, Cases(samples), runner, Options.tolerance)
        except JobFailed as failure:
            raise InputError(f"The model fails on the samples: pass --inputs. {failure}") from None
        judge.enter_engines(Path(folder))
        # It is raced even if it is further off than the default tolerance: the table says so.
        budget = _budget(bundle, host.outputs)
        contender = Contender(BUNDLE, bundle, manifest.steps, host.outputs, budget.covered)
        racing = Racing(judge, samples, runner)
        times = None if judge.enter(contender, allowance=1.0) else racing.run(seconds)
        if times is None or BUNDLE not in times.rounds:
            problem = judge.problems[BUNDLE].reason
            raise CollageError(f"The bundle cannot be raced on these samples: {problem}.")
        scores: Sequence[Score] = budget.rules
        if budget.rules and budget.rules[0].output and not is_made_up:
            path, threads = Path(folder, "expected.pickle"), target.threads
            if why := runner.workers.write(partial(write_expected, host, samples, path, threads)):
                raise InputError(f"The model fails on the samples: pass --inputs. {why}")
            scores = runner.workers.call(scores_of, contender, path, samples, budget, threads)
        return replace(racing.comparison(times, BUNDLE), scores=tuple(scores))


def _budget(bundle: Path, outputs: Sequence[str]) -> Budget:
    """The one that it was lowered under. A distance of the user's is not at hand."""
    with suppress(InputError):  # A bundle runs without its plan.
        if (plan := read_plan(bundle)).accuracy and plan.is_lowered:
            rules = tuple(Score(s.output, s.metric, s.limit) for s in plan.accuracy.scores)
            return Budget(rules, tuple(outputs))
    return Budget((), tuple(outputs))


def _made_up(bundle: Path, manifest: Manifest) -> list[Feeds]:
    shapes = read_plan(bundle).shapes
    names = [argument.name for argument in manifest.inputs if argument.name in shapes]
    tuned = zip(*(shapes[name] for name in names), strict=True) if names else [()]
    return [made_up_sample(manifest.inputs, dict(zip(names, s, strict=True))) for s in tuned]
