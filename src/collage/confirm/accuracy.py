"""How far results are from the host's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DIFFERS = "differs from ONNX Runtime's"

# Outliers, such as a mask, are 2^10 or more, and lie over 2^6 above all other values.
_OUTLIER_EXPONENT, _GAP = 10, 6
_LEAST_SCALE = 0.01  # beside outliers; what is smaller may be all rounding error


def error(actual: Any, expected: Any) -> float:
    """For floats, the largest difference over the largest expected magnitude.

    Outliers would hide all else, so they and the other values are judged apart.
    Infinite where shapes, types, other values, infinities or NaN differ at all.
    """
    if isinstance(expected, list | tuple):
        is_alike = isinstance(actual, list | tuple) and len(actual) == len(expected)
        return worst_error(actual, expected) if is_alike else math.inf
    if isinstance(expected, dict):
        is_alike = isinstance(actual, dict) and actual.keys() == expected.keys()
        return (
            error(*(np.array([d[k] for k in expected]) for d in (actual, expected)))
            if is_alike
            else math.inf
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    with np.errstate(all="ignore"):
        return _relative(np.abs(actual - expected).ravel(), np.abs(expected).ravel())


def _relative(differences: NDArray[Any], magnitudes: NDArray[Any], least: float = 0.0) -> float:
    difference, peak = (float(np.max(x, initial=0)) for x in (differences, magnitudes))
    if difference == 0:
        return 0.0
    if not (math.isfinite(difference) and max(peak, least)):
        return math.inf
    found = difference / max(peak, least)
    if peak >= 2**_OUTLIER_EXPONENT:
        exponents = np.frexp(magnitudes)[1].clip(0)
        levels = np.flatnonzero(np.bincount(exponents))
        below_gaps = levels[:-1][(np.diff(levels) > _GAP) & (levels[1:] > _OUTLIER_EXPONENT)]
        if below_gaps.size:
            rest = exponents <= below_gaps[-1]
            return max(found, _relative(differences[rest], magnitudes[rest], _LEAST_SCALE))
    return found


def untipped(actual: Any, expected: Any) -> Any:
    """A float32's last digit can tip it to the next float16, so neighbours there count as equal."""
    if not all(getattr(x, "dtype", None) == np.float16 for x in (actual, expected)):
        return actual
    if actual.shape != expected.shape:
        return actual
    return np.where(np.nextafter(actual, expected) == expected, expected, actual)


def worst_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    return max(map(error, actual, expected), default=0.0)


def describe(found: float, limit: float) -> str:
    if math.isinf(found):
        return f"{_DIFFERS} in shape, type or exact values"
    return f"{_DIFFERS} by {found:.1e} of its peak, over the limit of {limit:.1e}"
