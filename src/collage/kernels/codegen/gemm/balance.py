"""Prepares constant weights for `PairedUnit`. This runs in NumPy, when a bundle is built.

That unit adds a row's numbers to a column's, which would lose the digits of the smaller one. So
each depth and each column is scaled by a power of two, which is exact, until all are about 1.
`balanced_rows.py` does the same to the rows in each call.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.gemm.codes import parity_signs
from collage.kernels.codegen.gemm.packer import Gather
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.sizes import round_up

Floats = NDArray[np.float32]

_AT_ONCE = 1 << 17  # weights, which stay in the cache through all the passes
_LEAST_STEP = 1e-30  # A column or a depth of smaller weights counts as zeros.


@dataclass(frozen=True)
class Balance:
    """A weight is its packed number, times the step of its depth and that of its column."""

    depth_steps: Floats  # [plane][depth]
    column_steps: Floats  # [plane][column]
    own_products: Floats  # [set of pairs][plane][column]

    def factors(self) -> dict[str, Floats]:
        """For the packer."""
        steps = {"depth_factors": self.depth_steps, "column_factors": self.column_steps}
        return {name: _inverses(own) for name, own in steps.items()}

    def scales(self, widths: Sequence[int], lanes: int) -> Floats:
        """As [panel][plane][fact][column]."""
        turns = np.concatenate([np.arange(w) // lanes % len(self.own_products) for w in widths])
        products, cuts = turns.choose(self.own_products), np.cumsum(widths[:-1], dtype=int)
        facts = [self.column_steps, -products, np.zeros_like(self.column_steps)]
        return np.concatenate(np.split(np.stack(facts, axis=1), cuts, axis=2), axis=None)


def balance_of(plain: Floats, gather: Gather, unit: PairedUnit) -> Balance:
    planes, depth = len(gather.mix), len(gather.depths)
    sets = [np.add.outer(range(0, depth, unit.depth_step), pairs) for pairs in unit.pairs]
    count = round_up(1 + _AT_ONCE // (planes * depth), 16)
    parts, peaks = [], np.zeros((planes, depth), np.float32)
    for first in range(0, len(gather.columns), count):
        floats = gather.apply(plain, slice(first, first + count))
        steps = _powers(np.abs(floats).max(axis=1))
        floats *= _inverses(steps)[:, None]
        peaks = np.maximum(peaks, np.abs(floats).max(axis=2))
        parts.append((floats, steps))
    depth_steps, columns = _powers(peaks), []
    # A positive row's own products would pile up. Thue-Morse signs cancel them in every lane.
    for firsts in sets:
        depth_steps[:, firsts] *= np.outer(*map(parity_signs, firsts.shape))
    for floats, steps in parts:
        floats *= _inverses(depth_steps)[:, :, None]
        sizes = _powers(np.sqrt(np.einsum("pdc,pdc->pc", floats, floats) * np.float32(2 / depth)))
        pairs = ((floats[:, firsts], floats[:, firsts + 1]) for firsts in sets)
        sums = np.array([np.einsum("pdic,pdic->pc", *pair, dtype="f8") for pair in pairs])
        columns.append([steps * sizes, *(sums * _inverses(sizes) ** 2)])
    facts = np.concatenate(columns, axis=-1).astype(np.float32)
    return Balance(depth_steps, facts[0], facts[1:])


def _powers(sizes: Floats) -> Floats:
    """The powers of two at or below them."""
    powers = (sizes.view(np.int32) & -1 << 23).view(np.float32)
    return np.where(sizes < _LEAST_STEP, np.float32(0), powers)


def _inverses(steps: Floats) -> Floats:
    return np.divide(1, steps, np.zeros_like(steps), where=steps != 0)
