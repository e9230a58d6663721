"""The metrics of a budget. Each turns the difference from the host into a loss, 0 at best."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

WORST = 1e30  # stands for an infinite loss, which JSON cannot hold
_SPARE = 1.1  # for what the samples' spread cannot show


@dataclass(frozen=True)
class Losses:
    """For each sample, the sum of its losses and the weight that it has in their mean."""

    sums: Array
    weights: Array

    @property
    def mean(self) -> float:
        total = float(self.sums.sum())
        return min(total / (float(self.weights.sum()) or 1 / WORST), WORST)

    @property
    def bound(self) -> float:
        """What the mean of as many other samples stays under, 19 times in 20."""
        if (freedom := len(self.sums) - 1) < 1 or not 0 < self.mean < WORST:
            return self.mean
        residuals = (self.sums - self.mean * self.weights) / self.weights.mean()
        # Student's 99th percentile, as losses are skewed and a few samples understate that.
        student = 2.33 + 3.7 / freedom + 8.5 / freedom**2
        margin = student * math.sqrt(2 * float(residuals @ residuals) / freedom / (freedom + 1))
        return min(_SPARE * self.mean + margin, WORST)


def _pooled(tallies: Sequence[Array]) -> tuple[float, float]:
    losses = Losses(*np.transpose(tallies))
    return losses.mean, losses.bound


@dataclass(frozen=True)
class Metric:
    name: str
    tally: Callable[[Array, Array], Array]  # of one sample, from two matrices of rows
    loss: Callable[[float], float]  # for a score
    score: Callable[[float], float]  # for a loss
    pooled: Callable[[Sequence[Array]], tuple[float, float]] = _pooled  # the loss, and its bound
    power: int = 1  # to which losses add up, where the errors behind them are independent
    highest: float = math.inf

    @property
    def is_at_least(self) -> bool:
        return self.highest == 1

    def compare(self, actual: Array, expected: Array) -> Array | None:
        """One sample's tally. None where shapes, infinities or NaN differ."""
        if actual.shape != expected.shape:
            return None
        kind, width = np.promote_types(expected.dtype, "f"), max([*expected.shape[-1:], 1])
        actual, expected = (
            x.astype(kind, copy=False).reshape(-1, width) for x in (actual, expected)
        )
        with np.errstate(all="ignore"):
            if (is_odd := ~np.isfinite(expected)).any():
                if not np.array_equal(actual[is_odd], expected[is_odd], equal_nan=True):
                    return None
                fill = -WORST if self.name in ("kl", "top1") else 0  # A mask keeps a class out.
                actual, expected = (np.where(is_odd, fill, x) for x in (actual, expected))
            tally = self.tally(actual, expected)
        return tally if np.isfinite(tally).all() else None

    def judge(self, tallies: Sequence[Array | None]) -> tuple[float, float]:
        """The loss over these samples, and its bound for others."""
        known = [tally for tally in tallies if tally is not None]
        return self.pooled(known) if len(known) == len(tallies) else (WORST, WORST)


def _squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def _error(actual: Array, expected: Array) -> Array:
    return np.array([_squares(actual - expected).sum(), _squares(expected).sum()])


def _cosine(actual: Array, expected: Array) -> Array:
    """From the distance between the rows, which keeps its digits where the cosine is nearly 1."""
    own, other = np.sqrt(_squares(actual)), np.sqrt(_squares(expected))
    losses = (_squares(actual - expected) - (own - other) ** 2) / (2 * own * other)
    return np.array([np.where(own * other > 0, losses.clip(0), own != other).sum(), len(actual)])


def _kl(actual: Array, expected: Array) -> Array:
    """From the shift of the logits, likewise. It is log E exp(shift) - E shift."""
    weights = np.exp(expected - expected.max(axis=1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis=1, keepdims=True)
    shift = actual - expected
    shift -= np.einsum("ij,ij->i", weights, shift)[:, None]
    excess = np.einsum("ij,ij->i", weights, np.expm1(shift.clip(max=80)) - shift, dtype=np.float64)
    return np.array([np.log1p(excess).sum(), len(actual)])


def _decisions(actual: Array, expected: Array) -> Array:
    """For each row: whether it tips, the lead of its best class, and how far that lead moves."""
    best_two = np.argpartition(expected, -2, axis=1)[:, -2:]
    lead, own = (np.diff(np.take_along_axis(x, best_two, axis=1))[:, 0] for x in (expected, actual))
    return np.stack([actual.argmax(axis=1) != expected.argmax(axis=1), lead, np.abs(own - lead)])


def _tipped(tallies: Sequence[Array]) -> tuple[float, float]:
    """Few decisions tip, so their count says little of other samples.

    A decision tips where its lead moves down by more than it is. The bound takes the chance of that
    from how dense the leads are near zero, and how far they move.
    """
    tips, leads, _ = np.concatenate(tallies, axis=1)
    if not len(tips):
        return 0.0, 0.0
    near = max(float(np.median(leads)) / 2, 1 / WORST)
    chances = [np.minimum(0.75 * own[2] * np.exp(-own[1] / near) / near, 1) for own in tallies]
    smooth = Losses(*np.transpose([(own.sum(), len(own)) for own in chances]))
    return float(tips.mean()), min(max(float(tips.mean()), smooth.bound), 1.0)


def _complement(x: float) -> float:
    return max(1 - x, -1.0)


def _square(x: float) -> float:
    return x * x


METRICS: Mapping[str, Metric] = {
    metric.name: metric
    for metric in (
        Metric("error", _error, _square, math.sqrt),
        Metric("cosine", _cosine, _complement, _complement, highest=1),
        Metric("top1", _decisions, _complement, _complement, _tipped, power=2, highest=1),
        Metric("kl", _kl, float, float),
    )
}
# The user's own function gives the tally.
DISTANCE = Metric("distance", _error, float, float, power=2)
