"""An accuracy budget: as the user writes it, and as rules for a model's outputs."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from collage.errors import InputError, suggestion, summary
from collage.graph.graph import Graph, Value
from collage.plan.accuracy import Score
from collage.precision.metrics import DISTANCE, METRICS, WORST, Array, Metric

Distance = Callable[[list[Any], list[Any]], float]
Wanted = str | Sequence[str] | Mapping[str, float] | tuple[Distance, float]

_LEAST_LOSS = 1e-16  # stands for a limit of no loss at all, which float32 itself would miss
_EXAMPLE = "such as cosine=0.999 or logits:top1=0.99"


class _Term(NamedTuple):
    glob: str
    metric: str
    limit: float


@dataclass(frozen=True)
class Budget:
    rules: tuple[Score, ...]
    outputs: tuple[str, ...]  # all of the model's
    pickled_distance: bytes = b""  # It runs in the workers, even if it is a lambda.
    caches: frozenset[str] = frozenset()  # A decoder's are judged by what they do to the others.

    @property
    def covered(self) -> set[str]:
        named = {rule.output for rule in self.rules}
        return set(self.outputs) if "" in named else named | self.caches

    def renamed(self, outputs: Sequence[str]) -> "Budget":
        """For a model with the same outputs under other names."""
        names = {"": "", **dict(zip(self.outputs, outputs, strict=True))}
        rules = tuple(replace(rule, output=names[rule.output]) for rule in self.rules)
        caches = frozenset(names[name] for name in self.caches)
        return Budget(rules, tuple(outputs), self.pickled_distance, caches)

    @cached_property
    def distance(self) -> Distance:
        return pickle.loads(self.pickled_distance)  # type: ignore[no-any-return]

    def tallies(self, actual: Sequence[Any], expected: Sequence[Any]) -> list[Array | None]:
        """Of one sample, for each rule."""
        if self.pickled_distance:
            is_alike = all(map(_is_alike, actual, expected))
            found = float(self.distance(list(actual), list(expected))) if is_alike else math.nan
            return [np.array([found, 1.0]) if math.isfinite(found) else None]
        positions = (self.outputs.index(rule.output) for rule in self.rules)
        return [
            metric_of(rule).compare(actual[position], expected[position])
            for rule, position in zip(self.rules, positions, strict=True)
        ]

    def scores(self, tallies: Sequence[Sequence[Array | None]]) -> list[Score]:
        """From each sample's tallies."""

        def scored(rule: Score, own: Sequence[Array | None]) -> Score:
            value, bound = map(metric_of(rule).score, metric_of(rule).judge(own))
            return replace(rule, value=value, bound=bound)

        return list(map(scored, self.rules, zip(*tallies, strict=True)))


def metric_of(rule: Score) -> Metric:
    return METRICS.get(rule.metric, DISTANCE)


def damage(rule: Score, loss: float) -> float:
    """The share of a rule's budget that a loss takes. The shares of independent errors add up."""
    metric = metric_of(rule)
    return min((max(loss, 0) / max(metric.loss(rule.limit), _LEAST_LOSS)) ** metric.power, WORST)


def used_by(score: Score) -> float:
    """The share of its budget, with the margin for the number of samples."""
    assert score.bound is not None
    return damage(score, metric_of(score).loss(score.bound))


def limit_for(rule: Score, share: float) -> float:
    """The limit that this much damage would just fill."""
    metric = metric_of(rule)
    return metric.score(max(metric.loss(rule.limit), _LEAST_LOSS) * share ** (1 / metric.power))


def _is_alike(actual: Any, expected: Any) -> bool:
    return not isinstance(expected, np.ndarray) or actual.shape == expected.shape


def check_wording(wanted: Wanted) -> None:
    """What can be said without the model."""
    if _has_distance(wanted):
        _with_distance(wanted, ())
    else:
        _terms(wanted)


def budget_for(wanted: Wanted, graph: Graph, caches: frozenset[str] = frozenset()) -> Budget:
    names = tuple(output.name for output in graph.outputs)
    if _has_distance(wanted):
        return _with_distance(wanted, names)
    terms, floats = _terms(wanted), [name for name in names if _is_float(graph.values[name])]
    named: dict[str, list[_Term]] = {name: [] for name in names}
    for term in terms:
        matches = [name for name in names if _names(term, name)]
        if not matches:
            raise InputError(
                f"--accuracy names no output: {term.glob!r}. {suggestion(term.glob, names)}"
            )
        if not set(matches) & set(floats):
            raise InputError(
                f"{term.metric} makes no sense for the output {matches[0]!r}, which is not a "
                "tensor of floats: give a budget for one that is, or leave out --accuracy."
            )
        # A cache holds no logits.
        skipped = caches if not term.glob and term.metric in ("kl", "top1") else frozenset()
        for name in (set(matches) & set(floats)) - skipped or matches:
            named[name].append(term)
    rules = [
        rule
        for name in floats
        for rule in _rules(graph.values[name], [t for t in named[name] if t.glob] or named[name])
    ]
    return Budget(tuple(rules), names, caches=caches)


def terms_for(wanted: Wanted, outputs: Sequence[str]) -> Wanted | None:
    """Those rules that concern a model, where a program has several."""
    if _has_distance(wanted):
        return wanted
    own = (t for t in _terms(wanted) if any(_names(t, output) for output in outputs))
    return {f"{term.glob}:{term.metric}": term.limit for term in own} or None


def _names(term: _Term, output: str) -> bool:
    return output == term.glob or fnmatchcase(output, term.glob or "*")


def _is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.kind == "f"


def _rules(output: Value, terms: Sequence[_Term]) -> Iterator[Score]:
    for term in terms:
        if term.metric != "error" and any(shape[-1:] in ((), (1,)) for shape in output.observed):
            raise InputError(
                f"{term.metric} makes no sense for the output {output.name!r}, whose last axis "
                f"holds one number: give it a rule of its own, such as {output.name}:error=0.01."
            )
        yield Score(output.name, term.metric, term.limit)


def _has_distance(wanted: Any) -> bool:
    return isinstance(wanted, tuple | list) and len(wanted) == 2 and callable(wanted[0])


def _with_distance(wanted: Any, outputs: tuple[str, ...]) -> Budget:
    rule = Score("", DISTANCE.name, _limit(DISTANCE, wanted[1]))
    try:
        return Budget((rule,), outputs, cloudpickle.dumps(wanted[0]))
    except Exception as error:
        raise InputError(
            f"The distance cannot be sent to a worker process ({summary(error)}): "
            "let it open what it needs when it is called."
        ) from None


def _terms(wanted: Any) -> list[_Term]:
    texts = [wanted] if isinstance(wanted, str) else wanted
    if isinstance(wanted, Mapping):
        pairs = [(str(key), value) for key, value in wanted.items()]
    elif isinstance(texts, list | tuple) and all(isinstance(t, str) and "=" in t for t in texts):
        pairs = [text.rpartition("=")[::2] for text in texts]
    else:
        pairs = []
    if not pairs:
        raise InputError(f"The accuracy {wanted!r} is not [GLOB:]METRIC=VALUE, {_EXAMPLE}.")
    terms: dict[tuple[str, str], _Term] = {}
    for key, value in pairs:
        glob, _, name = key.rpartition(":")
        if (name := name.strip()) not in METRICS:
            raise InputError(f"No metric is called {name!r}. {suggestion(name, METRICS)}")
        term = _Term(glob, name, _limit(METRICS[name], value))
        if terms.setdefault((glob, name), term) != term:
            raise InputError(f"--accuracy gives {key} two values: keep one.")
    return list(terms.values())


def _limit(metric: Metric, value: Any) -> float:
    try:
        limit = float(value) if isinstance(value, str | Real) else math.nan
    except ValueError:
        limit = math.nan
    if not (0 <= limit <= metric.highest and limit < WORST):
        span = "from 0 to 1, such as 0.99" if metric.is_at_least else "from 0 up, such as 0.01"
        raise InputError(f"{metric.name} is {value!r}, but must be a number {span}.")
    return limit
