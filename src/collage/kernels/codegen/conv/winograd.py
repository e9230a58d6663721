"""Winograd's F(m, r): m outputs of an r-tap filter from m + r - 1 multiplications.

The matrices come from Toom-Cook interpolation at infinity, at pairs of opposite points, and at
zero where the count is even. Opposite points share their even and odd halves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.vector import fma, weighted

Matrix = NDArray[np.float64]


@dataclass(frozen=True)
class Winograd:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def _points(self) -> list[float]:
        # Evenly spread on the projective line and drawn a little towards 1, which gave the
        # least rounding error. Few bits keep the coefficients nearly exact.
        angles = (np.arange((self.size - 1) // 2) + 1 - self.size % 2 / 2) * math.pi / self.size
        positive = np.round(np.tan(angles) ** 0.8 * 16) / 16 if self.size > 4 else [1.0]
        pairs = [sign * float(point) for point in positive[: len(angles)] for sign in (1, -1)]
        return pairs + [0.0] * (1 - self.size % 2)

    def _evaluation(self, terms: int) -> Matrix:
        finite = np.array(self._points).reshape(-1, 1) ** np.arange(terms)
        return np.vstack([finite, np.eye(terms)[-1]])

    @cached_property
    def input_matrix(self) -> Matrix:
        """Row i is the monic polynomial that vanishes at all finite points but the i-th."""
        rows = np.zeros((self.size, self.size))
        for row in range(self.size):
            roots = self._points[:row] + self._points[row + 1 :]
            rows[row, : len(roots) + 1] = np.polynomial.polynomial.polyfromroots(roots)
        return np.where(abs(rows) < 1e-12, 0, rows)

    @cached_property
    def filter_matrix(self) -> Matrix:
        scales = np.diag(self.input_matrix @ self._evaluation(self.size).T)
        return self._evaluation(self.taps) / scales[:, None]

    @cached_property
    def output_matrix(self) -> Matrix:
        return self._evaluation(self.outputs).T

    def inputs(self, b: Builder, values: Sequence[Expr]) -> list[Expr]:
        return self._at_points(b, self.input_matrix, values)

    def filters(self, b: Builder, values: Sequence[Expr]) -> list[Expr]:
        return self._at_points(b, self.filter_matrix, values)

    def results(self, b: Builder, products: Sequence[Expr]) -> list[Expr]:
        pairs = (self.size - 1) // 2
        columns = [*range(0, 2 * pairs, 2), *range(2 * pairs, self.size)]
        rest = list(products[2 * pairs :])
        halves = [
            [b.let(products[2 * i] + products[2 * i + 1]) for i in range(pairs)] + rest,
            [b.let(products[2 * i] - products[2 * i + 1]) for i in range(pairs)] + rest,
        ]
        matrix = self.output_matrix
        return [weighted(b, row[columns], halves[i % 2]) for i, row in enumerate(matrix)]

    def _at_points(self, b: Builder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
        results = []
        paired = (self.size - 1) // 2 * 2
        for plus, minus in zip(matrix[0:paired:2], matrix[1:paired:2], strict=True):
            shared = weighted(b, (plus + minus) / 2, values)
            opposed = np.where(abs(plus - minus) < 1e-12, 0, (plus - minus) / 2)
            # The last FMAs apply a factor, which saves the half a multiplication.
            factor = float(opposed[np.flatnonzero(opposed)[-1]])
            half = weighted(b, opposed / factor, values)
            results += [fma(b, half, sign * factor, shared) for sign in (1, -1)]
        return results + [weighted(b, row, values) for row in matrix[paired:]]


class IntegerWinograd(Winograd):
    """F(2, 3) and F(2, 2) only add and subtract, and their filters are whole once doubled."""

    def inputs(self, b: Builder, values: Sequence[Expr]) -> list[Expr]:
        return [_signed_sum(b, signs, values) for signs in self.input_matrix]

    def results(self, b: Builder, products: Sequence[Expr]) -> list[Expr]:
        return [_signed_sum(b, signs, products) for signs in self.output_matrix]


def _signed_sum(b: Builder, signs: Matrix, values: Sequence[Expr]) -> Expr:
    (_, result), *rest = sorted(zip(signs, values, strict=True), key=lambda term: -term[0])
    for sign, value in rest:
        if sign:
            result = result + value if sign > 0 else result - value
    return b.let(result)
