"""Strassen's product: seven products of halves in place of eight, an eighth less work.

Both matrices are cut into quarters, numbered row by row. A scheme says which sums of the rows'
quarters meet which stored sum of the weights' quarters, and how the products add up.
"""

from dataclasses import dataclass

Signs = tuple[tuple[int, ...], ...]

# Rows, or columns, that are added to each other share their rounding errors. So their magnitudes
# may differ by no more than this factor.
MOST_UNEVEN = 64.0


@dataclass(frozen=True)
class Scheme:
    row_parts: int
    inputs: Signs  # for each product, the signs of the rows' parts
    first_weights: int  # The products take the stored weights in turn, from this one on.
    results: Signs  # for each part of the result, the signs of the products


STORED_WEIGHTS: Signs = (
    (1, 0, 0, 1),
    (1, 0, 0, 0),
    (0, 1, 0, -1),
    (-1, 0, 1, 0),
    (0, 0, 0, 1),
    (1, 1, 0, 0),
    (0, 0, 1, 1),
)

SEVEN_PRODUCTS = Scheme(
    2,
    (
        (1, 0, 0, 1),
        (0, 0, 1, 1),
        (1, 0, 0, 0),
        (0, 0, 0, 1),
        (1, 1, 0, 0),
        (-1, 0, 1, 0),
        (0, 1, 0, -1),
    ),
    0,
    (
        (1, 0, 0, 1, -1, 0, 1),
        (0, 0, 1, 0, 1, 0, 0),
        (0, 1, 0, 1, 0, 0, 0),
        (1, -1, 1, 0, 0, 1, 0),
    ),
)

# A few rows wait for memory, not arithmetic. They stay whole, and read four of the seven weights.
# So do uneven rows.
FOUR_PRODUCTS = Scheme(1, ((1, 1), (1, 0), (0, 1), (1, 1)), 1, ((1, 0, 1, 0), (0, 1, 0, 1)))
