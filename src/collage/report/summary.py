"""The first screen in words: how much faster, whether the answers match, and what to do next."""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.confirm.comparison import Comparison
from collage.cost.timing import Ratio
from collage.plan.accuracy import Accuracy
from collage.plan.plan import Plan
from collage.plan.target import HOST
from collage.report import budget
from collage.report.explanation import Totals
from collage.report.text import amount

LOAD = "Load the bundle with `collage.load` where you had an `InferenceSession`."
GENAI = "Give onnxruntime-genai the new folder in place of the old one."
EXEC = "Run your program with `collage exec STORE -- COMMAND`."


@dataclass(frozen=True)
class Summary:
    speed: str
    answers: str
    next: str

    def labelled(self) -> list[tuple[str, str]]:
        return [("Speed", self.speed), ("Answers", self.answers), ("Next", self.next)]


def of_race(
    race: Comparison, plan: Plan | None, *, is_rerun: bool = False, usage: str = LOAD
) -> Summary:
    """`is_rerun` is for a race of a finished bundle, which had no say in its plan."""
    sole = _sole_engine(plan) if plan else None
    samples = _held_out(plan.accuracy) if plan and plan.accuracy and not is_rerun else "the samples"
    answers = budget.answers(race.scores, samples) if race.scores else _answers(race)
    advice = _next(race, sole, is_rerun, usage)
    return Summary(" ".join(_speed(race, sole)), " ".join(answers), advice)


def _held_out(accuracy: Accuracy) -> str:
    return f"{accuracy.held_out_samples:,} held-out samples"


def of_scores(accuracy: Accuracy | None) -> str:
    """Empty for a plan that is not lowered."""
    if accuracy and any(score.value is not None for score in accuracy.scores):
        return " ".join(budget.answers(accuracy.scores, _held_out(accuracy)))
    return ""


def of_prediction(predicted: Totals, estimator: str, accuracy: Accuracy | None) -> Summary:
    planned, on_host = predicted.plan, predicted.host
    speed = "No race has measured this plan."
    if planned is not None and on_host is not None:
        speed += (
            f" The search predicts a cost of {amount(planned, estimator)}, against "
            f"{amount(on_host, estimator)} on ONNX Runtime alone."
        )
    return Summary(
        speed,
        of_scores(accuracy) or "The whole model's answers have not been checked with this plan.",
        "Make its bundle with `collage build`, then time and check that with `collage bench`.",
    )


def includes_one(speedup: Ratio) -> bool:
    return speedup.low <= 1 <= speedup.high


def interval(speedup: Ratio) -> str:
    return f"{speedup.low:.2f}-{speedup.high:.2f}"


def qualified_interval(speedup: Ratio) -> str:
    return interval(speedup) + ", which includes 1" * includes_one(speedup)


def is_right(race: Comparison) -> bool:
    if race.scores:
        return all(map(budget.holds, race.scores))
    return race.bundle.error is not None and race.bundle.error <= race.error_limit


def _sole_engine(plan: Plan) -> str | None:
    """The engine that runs the whole plan, if one does."""
    backend, *others = {region.backend for region in plan.regions if region.nodes} or {HOST}
    is_engine = backend == HOST or plan.survey.kinds.get(backend) == "engine"
    return backend if is_engine and not others else None


def _named(engine: str) -> str:
    return "ONNX Runtime" if engine == HOST else engine


def _speedups(race: Comparison) -> dict[str, Ratio]:
    """Of the bundle over each engine that counts."""
    counting = (entry for entry in race.engines if not entry.problem)
    return {e.name: e.speedup for e in counting if e.speedup} | {race.rival: race.speedup}


def _speed(race: Comparison, sole: str | None) -> Iterator[str]:
    if sole:
        yield f"The bundle is {_named(sole)} alone{', so it is no faster' * (sole == HOST)}."
    speedups, subject = _speedups(race), "It" if sole else "The bundle"
    for engine in dict.fromkeys([HOST, race.rival]):
        if engine != sole and engine in speedups:
            is_fastest = engine == race.rival
            other = _named(engine) + ", the fastest single engine" * is_fastest
            yield f"{subject} is {_against(speedups[engine], other)}."
            subject = "It"
    if race.is_busy:
        yield "These figures are unsure, as the machine was busy."


def _against(speedup: Ratio, other: str) -> str:
    bounds = f"95% interval {qualified_interval(speedup)}"
    if speedup.low > 1:
        return f"{speedup.value:.2f}x as fast as {other} ({bounds})"
    verdict = "not measurably faster" if includes_one(speedup) else "slower"
    return f"{verdict} than {other} ({speedup.value:.2f}x, {bounds})"


def _answers(race: Comparison) -> Iterator[str]:
    error, limit = race.bundle.error, f"the limit of {race.error_limit:.1e}"
    if not is_right(race):
        found = f"the error is {error:.1e}, over {limit}" if error else "they differ outright"
        yield f"They do not match ONNX Runtime's on the samples: {found}."
        return
    if not error:
        yield "They equal ONNX Runtime's on the samples."
    elif race.error_rule == "noise":
        yield (
            f"They differ from ONNX Runtime's by {error:.1e} on the samples, within {limit}, "
            "which is three times ONNX Runtime's own noise."
        )
    else:
        yield f"They match ONNX Runtime's on the samples: the error is {error:.1e}, within {limit}."
    if race.amplifies_rounding:
        noise = race.host_error or race.error_limit / 3  # An older race has only the limit.
        yield (
            f"The model amplifies rounding: on other inputs they may differ by about {noise:.0e}, "
            "however close the samples are, as ONNX Runtime differs that much from itself."
        )


def _next(race: Comparison, sole: str | None, is_rerun: bool, use: str) -> str:
    """Only a new search changes a plan, so `collage bench` is advised only to repeat itself."""
    if not is_right(race):
        excuse = (
            "these samples are few" if race.scores else "you chose a --tolerance that allows this"
        )
        return (
            f"Unless {excuse}, do not use the bundle: "
            "run `collage optimize` with these samples among its --inputs."
        )
    is_slower = race.speedup.high < 1 and race.rival != sole
    gains = sole != HOST and not is_slower and _speedups(race).get(HOST, race.speedup).low > 1
    load = use + " Judge its answers on your own task first." * race.amplifies_rounding
    if race.is_busy and not is_rerun:
        again = "Run `collage optimize` again when the machine is quiet: it may find a faster plan."
        return f"{load} {again}" if gains else again
    if sole == HOST:
        where = "`collage explain` says" if is_rerun else "Any notes below say"
        return (
            "The bundle works, but gains nothing over ONNX Runtime. "
            f"{where} why, and whether another `collage optimize` can help."
        )
    if race.is_busy:
        return "Run `collage bench` again when the machine is quiet."
    if gains:
        return load
    return (
        f"The bundle shows no gain over {_named(race.rival if is_slower else HOST)} alone. Only a "
        "new search can change its plan: run `collage optimize` on these samples, without "
        "--pin or --strategy greedy."
    )
