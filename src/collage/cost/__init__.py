"""Estimators, which price candidates, and what one of your own needs."""

from collage.cost.estimator import AnalyticEstimator, Estimator, MockEstimator
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Unknown

__all__ = [
    "AnalyticEstimator",
    "Candidate",
    "Cost",
    "Estimator",
    "Invalid",
    "MockEstimator",
    "Seconds",
    "Unknown",
]
