"""Vectorised exp, log, sigmoid, tanh, erf, sin and cos, within a few units in the last place.

Each reduces its argument to a short range and evaluates a polynomial, or a ratio of two, that
is fitted here. Infinities and NaN give what the C library gives. Behind a rung, some are
shorter, and within 1e-4.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    ROUNDER,
    bits_of,
    fma,
    from_bits,
    integers,
    larger,
    select,
    smaller,
    splat,
    unary,
)

_LARGEST_REDUCED_ANGLE = 4096.0


@cache
def _fit(
    function: Callable[[float], float], low: float, high: float, above: int, below: int = 0
) -> tuple[list[float], list[float]]:
    """The ratio of polynomials of these degrees with about the least relative error."""
    x = (low + high) / 2 + (high - low) / 2 * np.cos((np.arange(400) + 0.5) * np.pi / 400)
    y = np.array([function(point) for point in x])
    powers = (x / high)[:, None] ** np.arange(max(above, below) + 1)
    terms = np.hstack([powers[:, : above + 1], -y[:, None] * powers[:, 1 : below + 1]])
    denominator = np.ones(1)
    for _ in range(8):
        weights = 1 / (y * (powers[:, : len(denominator)] @ denominator))
        solution = np.linalg.lstsq(terms * weights[:, None], y * weights, rcond=None)[0]
        denominator = np.append(1.0, solution[above + 1 :])
    top, bottom = (p / high ** np.arange(len(p)) for p in (solution[: above + 1], denominator))
    return top.tolist(), bottom.tolist()


def _polynomial(b: Builder, coefficients: Sequence[float], x: Expr) -> Expr:
    result = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = b.kept_in_order(fma(b, result, x, coefficient))
    return result


def _subtract_multiple(b: Builder, x: Expr, count: Expr, constant: float, parts: int) -> Expr:
    """x - count * constant, in parts short enough that the products are exact."""
    for _ in range(parts - 1):
        mantissa, exponent = math.frexp(constant)
        part = math.ldexp(round(mantissa * 2**11), exponent - 11)
        x, constant = fma(b, count, -part, x), constant - part
    return fma(b, count, -constant, x)


def _exp_kernel(r: float) -> float:
    return math.expm1(r) / r


def _exp_parts(b: Builder, x: Expr) -> tuple[Expr, Expr]:
    """m and the bits of n, with exp(x) = m * 2**n."""
    rounded = fma(b, x, 1 / math.log(2), ROUNDER)
    r = _subtract_multiple(b, x, b.let(rounded - splat(b, ROUNDER)), math.log(2), 2)
    return _polynomial(b, [1.0, *_fit(_exp_kernel, -0.35, 0.35, 4)[0]], r), bits_of(b, rounded)


def exp(b: Builder, x: Expr) -> Expr:
    mantissa, rounded = _exp_parts(b, larger(b, -105.0, smaller(b, 89.5, x)))
    power = b.let(rounded - bits_of(b, splat(b, ROUNDER)))
    half = b.let(power >> integers(b, 1))
    for factor in (half, power - half):  # In two steps, 2**n itself never overflows.
        mantissa = b.let(mantissa * from_bits(b, (factor + integers(b, 127)) << integers(b, 23)))
    return mantissa


def exp_of_negative(b: Builder, x: Expr) -> Expr:
    """For softmax: x <= 0 or NaN. Results too small to count are zero, never slow denormals."""
    if b.is_coarse:  # Zero is then left to the rounding.
        power = larger(b, -80.0, x * splat(b, 1 / math.log(2)))
        rounded = b.let(power + splat(b, ROUNDER + 127))
        fraction = b.let(power - (rounded - splat(b, ROUNDER + 127)))
        mantissa = _polynomial(b, _fit(math.exp2, -0.5, 0.5, 3)[0], fraction)
        return b.let(mantissa * from_bits(b, bits_of(b, rounded) << integers(b, 23)))
    mantissa, rounded = _exp_parts(b, x)
    result = mantissa * from_bits(b, (rounded + integers(b, 127)) << integers(b, 23))
    return select(b, x < splat(b, -60.0), 0.0, result)


def sigmoid(b: Builder, x: Expr) -> Expr:
    """Results that would be denormal may be zero, as 2**128 is taken for infinity."""
    mantissa, rounded = _exp_parts(b, larger(b, -30.0, smaller(b, 89.0, x * splat(b, -1.0))))
    power = from_bits(b, (rounded + integers(b, 127)) << integers(b, 23))
    return splat(b, 1.0) / fma(b, mantissa, power, 1.0)


def _log_kernel(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def log(b: Builder, x: Expr) -> Expr:
    is_tiny = b.let(x < splat(b, 2.0**-126))
    bits = b.let(bits_of(b, select(b, is_tiny, x * splat(b, 2.0**24), x)))
    power = b.let((bits - bits_of(b, splat(b, math.sqrt(0.5)))) >> integers(b, 23))
    mantissa = from_bits(b, bits - (power << integers(b, 23)))
    s = b.let((mantissa - splat(b, 1.0)) / (mantissa + splat(b, 1.0)))
    series = _polynomial(b, _fit(_log_kernel, 0.0, 0.03, 3)[0], b.let(s * s))
    exponent = tirx.Cast(str(x.ty), power) - select(b, is_tiny, 24.0, 0.0)
    result = fma(b, exponent, math.log(2), s * series)
    special = select(b, tirx.EQ(x, splat(b, 0.0)), -math.inf, unary(b, "sqrt", x))
    return select(b, tirx.And(x > splat(b, 0.0), x < splat(b, math.inf)), result, special)


def _tanh_kernel(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def _erf_kernel(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _saturating(
    b: Builder, x: Expr, kernel: Callable[[float], float], limit: float, degrees: tuple[int, int]
) -> Expr:
    """An odd function that is 1 from `limit` on."""
    x = larger(b, -limit, smaller(b, limit, x)) if b.is_coarse else x
    square = b.let(x * x)
    top, bottom = (_polynomial(b, p, square) for p in _fit(kernel, 0.0, limit**2, *degrees))
    if b.is_coarse:
        return x * top / bottom
    one = b.intrinsic("copysign", x.ty, splat(b, 1.0), x)
    return select(b, square > splat(b, limit**2), one, x * top / bottom)


def tanh(b: Builder, x: Expr) -> Expr:
    return _saturating(b, x, _tanh_kernel, *((6.0, (3, 3)) if b.is_coarse else (7.9, (4, 4))))


def erf(b: Builder, x: Expr) -> Expr:
    return _saturating(b, x, _erf_kernel, *((3.2, (3, 3)) if b.is_coarse else (3.65, (5, 5))))


def _sin_kernel(square: float) -> float:
    return math.sin(math.sqrt(square)) / math.sqrt(square)


def _wave(b: Builder, x: Expr, name: str, quadrant: int) -> Expr:
    """sin(x + quadrant * pi / 2)."""
    half_periods = fma(b, x, 1 / math.pi, quadrant / 2) if quadrant else x * splat(b, 1 / math.pi)
    rounded = b.let(half_periods + splat(b, ROUNDER))
    count = b.let(rounded - splat(b, ROUNDER) - splat(b, quadrant / 2))
    r = _subtract_multiple(b, x, count, math.pi, 3)
    sine = r * _polynomial(b, _fit(_sin_kernel, 0.0, 2.5, 4)[0], b.let(r * r))
    result = b.variable(from_bits(b, bits_of(b, sine) ^ (bits_of(b, rounded) << integers(b, 31))))
    with b.when(b.any_lane(unary(b, "fabs", x) > splat(b, _LARGEST_REDUCED_ANGLE))):
        result.set(unary(b, name, x))  # the C library's, lane by lane
    return result.get()


def sin(b: Builder, x: Expr) -> Expr:
    return _wave(b, x, "sin", 0)


def cos(b: Builder, x: Expr) -> Expr:
    return _wave(b, x, "cos", 1)
