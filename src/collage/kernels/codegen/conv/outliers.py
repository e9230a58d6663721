"""Finds the outputs of a Winograd tile that an outlier has spoiled without reaching them.

Every output of a tile is a sum of the same products. Outside an outlier's windows its share of
them cancels, but their rounding stays: up to about 1e-6 of the largest product.
"""

from collections.abc import Iterator

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, all_of, divide, least, most, negated
from collage.kernels.codegen.vector import splat, unary

# An output is spoiled where the products exceed it by this factor, and exceed 1 by it as well.
# On even data they are up to 30 times the outputs. Without the second condition, every edge of
# silence or of a blank border would count, though its error is far below what activations resolve.
# A micro-kernel that rounds more coarsely than float32 lowers it by as much.
MOST_CANCELLED = 1024.0


def filter_groups(b: Builder, first: Expr, filters: int, groups: int) -> Iterator[Expr]:
    """Yields the lanes of each group in the vector of filters from `first` on.

    An outlier reaches all of its group. A few of the group's lanes may be small by chance, so
    they are left to the vector that has more of them.
    """
    with b.loop(
        divide(first, filters), least(groups, divide(first + b.lanes - 1, filters) + 1)
    ) as i:
        start, end = b.let(i * filters - first), b.let((i + 1) * filters - first)
        with b.when(2 * (least(end, b.lanes) - most(start, 0)) >= min(filters, b.lanes)):
            yield b.mask(start, end)


def is_spoiled(b: Builder, output: Expr, largest_product: Expr, lanes: Expr, limit: float) -> Expr:
    """Whether a pixel is drowned in all these filters, each by its own products."""
    bound = splat(b, limit)
    is_large = b.any_lane(all_of(lanes, largest_product > bound))
    stands_out = b.any_lane(all_of(lanes, unary(b, "fabs", output) * bound > largest_product))
    return all_of(is_large, negated(stands_out))
