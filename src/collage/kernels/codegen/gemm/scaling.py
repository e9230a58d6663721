"""How floats become integer codes: each row and each column of a product gets its own step.

A step is as fine as it can be while the codes keep to their limits. The limits are chosen so that
no sum overflows whatever the floats are, so no range needs to be calibrated.
"""

from dataclasses import dataclass
from math import gcd, inf

MOST_DEPTH = 1 << 16  # The limits allow for the rounding of so many codes.
# Squares of smaller floats may underflow, and would then be missing from a norm.
LEAST_STEP = 2.0**-60
RUN = 32  # depths that deep bytes add up in 16 bits, the first two of every four in one half
COLUMN_FACTS = 3  # The tensor `scales` holds each column's step, first sum and bias.


@dataclass(frozen=True)
class Limits:
    """On the codes of one row or one column, before they are rounded."""

    peak: float = inf
    norm: float = inf  # By Cauchy-Schwarz, two norms bound a sum, whatever wraps on the way.
    half_run_norm: float = inf
    pair: float = inf  # on the sum of two neighbours with one sign


@dataclass(frozen=True)
class Scaling:
    rows: Limits | None  # None where they stay floats
    weights: Limits
    wants_conditioning: bool = False

    @property
    def dtype(self) -> str:
        """Of the weights' codes, as a bundle stores them."""
        return "int8" if self.weights.peak < 128 else "int16"


def rotation(depth: int, lanes: int) -> tuple[int, int]:
    """The size of conditioning's Hadamard matrix, and how far apart the depths are that it mixes.

    Depths in different vectors mix without shuffles, so they lie as far apart as registers allow.
    """
    span = gcd(depth, 8 * lanes)
    return min(span, 32), max(span // 32, 1)
