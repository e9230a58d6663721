"""What an accuracy budget has bought, and what others would: in words, and for a plot."""

from collections.abc import Iterator, Sequence
from typing import Any

from collage.plan.accuracy import Accuracy, Score, Tradeoff
from collage.precision.metrics import METRICS
from collage.report.ledger import ratio
from collage.report.text import counted

_SHOWN_SCORES = 3


def figure(metric: str, value: float) -> str:
    """With three digits of its distance from the best."""
    if not _is_at_least(metric):
        return f"{value:.3g}"
    return f"{1 - float(f'{1 - value:.3g}'):.12g}"


def _is_at_least(metric: str) -> bool:
    return metric in METRICS and METRICS[metric].is_at_least


def rule(score: Score, limit: float) -> str:
    """As `--accuracy` takes it."""
    return f"{score.metric}={figure(score.metric, limit)}"


def holds(score: Score) -> bool:
    if score.value is None:
        return True
    return score.value >= score.limit if _is_at_least(score.metric) else score.value <= score.limit


def answers(scores: Sequence[Score], samples: str) -> Iterator[str]:
    measured = sorted((score for score in scores if score.value is not None), key=holds)
    if not measured:
        yield "The bundle is lowered under an accuracy budget, which was not measured here."
        return
    verdict = "keep to" if all(map(holds, measured)) else "miss"
    clauses = "; ".join(map(_clause, measured[:_SHOWN_SCORES]))
    more = len(measured) - _SHOWN_SCORES
    yield f"They {verdict} the accuracy budget on {samples}: {clauses}."
    if more > 0:
        yield f"`--json` has {counted(more, 'more score')}."


def _clause(score: Score) -> str:
    assert score.value is not None
    subject = f"{score.metric} of {score.output!r}" if score.output else "your distance"
    side = "at least" if _is_at_least(score.metric) else "at most"
    return f"{subject} is {figure(score.metric, score.value)}, for {side} {score.limit:g}"


def label(accuracy: Accuracy, point: Tradeoff) -> str:
    return "exact" if point.limit is None else rule(accuracy.scores[0], point.limit)


def gains(accuracy: Accuracy) -> list[float]:
    """Each point's predicted speed over that of the first, which is exact."""
    return [ratio(accuracy.frontier[0].cost, point.cost) or 1.0 for point in accuracy.frontier]


def plot(accuracy: Accuracy | None) -> list[dict[str, Any]]:
    """Each point with its loss, which the page draws on a logarithmic axis."""
    if not (accuracy and accuracy.scores):
        return []
    flips = _is_at_least(accuracy.scores[0].metric)
    return [
        {
            "label": label(accuracy, point),
            "loss": None if point.limit is None else max(abs(point.limit - flips), 1e-16),
            "gain": gain,
            "chosen": point.chosen,
        }
        for point, gain in zip(accuracy.frontier, gains(accuracy), strict=True)
    ]
