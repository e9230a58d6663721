"""Rounds constant weights to a rung's codes. This runs in NumPy, when a bundle is built.

Conditioning makes bytes usable. It takes each channel's mean out of the rows, moves the channels'
scales into the weights, and rotates both by a Hadamard matrix, which spreads outliers. In real
arithmetic the product stays the same.
"""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.packer import Gather
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS, LEAST_STEP, RUN, Limits, rotation
from collage.kernels.sizes import round_up

Floats = NDArray[np.float32]

_AT_ONCE = 1 << 18  # weights, which stay in the cache through all the passes


@dataclass(frozen=True)
class Conditioning:
    """A row's value at each depth becomes (value - mean) * factor. Spare depths have no factor."""

    means: Floats
    factors: Floats
    period: int  # the depths that the kernel rotates as one row

    def table(self, lanes: int) -> Floats:
        """For each vector of depths, its factors and then what is added."""
        both = np.stack([self.factors, -self.means * self.factors])[:, : self.period]
        return np.ascontiguousarray(both.reshape(2, -1, lanes).swapaxes(0, 1))


@dataclass(frozen=True)
class Codes:
    weights: NDArray[Any]  # [plane][depth][column]
    scales: Floats  # [panel][plane][fact][a tile's width]


def codes_of(
    plain: Floats, gather: Gather, micro: MicroKernel, lanes: int, conditioning: Conditioning | None
) -> Codes:
    assert micro.scaling and gather.width
    planes, depth, columns = len(gather.mix), len(gather.depths), len(gather.columns)
    dtype = micro.scaling.dtype
    weights = np.zeros((planes, micro.words(depth) * micro.per_word, columns), dtype)
    facts = np.zeros((planes, COLUMN_FACTS, columns), np.float32)
    count = round_up(1 + _AT_ONCE // (planes * depth), 16)
    for own in (slice(first, first + count) for first in range(0, columns, count)):
        floats = gather.apply(plain, own)
        if conditioning:
            facts[:, 2, own] = conditioning.means @ floats
            floats = conditioned(floats, conditioning, lanes)
        if spare := -depth % micro.depths_a_run:
            floats = np.pad(floats, [(0, 0), (0, spare), (0, 0)])
        facts[:, 0, own] = steps = _steps(floats, micro.scaling.weights)
        codes = np.rint(floats / steps[:, None]).astype(dtype)
        if micro.unit.header:
            codes = _with_headers(codes, micro.offset)
        elif micro.offset:
            facts[:, 1, own] = -micro.offset * codes.sum(axis=1, dtype=np.int32)
        weights[:, :, own] = codes
    return Codes(
        weights, facts.reshape(planes, COLUMN_FACTS, -1, gather.width).transpose(2, 0, 1, 3)
    )


def parity_signs(count: int) -> Floats:
    """For each number below `count`: -1 if it has an odd number of ones, and otherwise 1."""
    return np.array([(-1) ** number.bit_count() for number in range(count)], np.float32)


def conditioned(floats: Floats, conditioning: Conditioning, lanes: int) -> Floats:
    (size, distance), factors = rotation(conditioning.period, lanes), conditioning.factors
    signs = parity_signs(size)[np.arange(size)[:, None] & np.arange(size)]
    inverses = np.divide(1 / size, factors, np.zeros_like(factors), where=factors > 0)
    groups = (floats * inverses[:, None]).reshape(-1, size, distance * floats.shape[-1])
    return np.asarray(signs @ groups).reshape(floats.shape)


def _steps(floats: Floats, limits: Limits) -> Floats:
    """For each plane and column."""
    planes, _, columns = floats.shape
    peaks = np.maximum(np.maximum(floats.max(axis=1), -floats.min(axis=1)), LEAST_STEP)
    needs = [np.full_like(peaks, 1 / limits.peak)]
    if min(limits.norm, limits.half_run_norm, limits.pair) < inf:
        floats = floats / peaks[:, None]  # Their squares can then not overflow.
    if limits.norm < inf:
        needs.append(np.sqrt(np.einsum("pdc,pdc->pc", floats, floats)) / limits.norm)
    if limits.half_run_norm < inf:
        halves = np.square(floats).reshape(planes, -1, RUN // 4, 2, 2, columns).sum(axis=(2, 4))
        needs.append(np.sqrt(halves.max(axis=(1, 2))) / limits.half_run_norm)
    if limits.pair < inf:
        needs.append(np.abs(floats[:, ::2] + floats[:, 1::2]).max(axis=1) / limits.pair)
    return np.asarray(peaks * np.max(needs, axis=0), np.float32)


def _with_headers(codes: NDArray[Any], offset: int) -> NDArray[Any]:
    """Each run starts with the two 16-bit sums that take the rows' offset out, as four bytes."""
    planes, _, columns = codes.shape
    runs = codes.reshape(planes, -1, RUN, columns)
    sums = -offset * runs.reshape(planes, -1, RUN // 4, 2, 2, columns).sum((2, 4), np.int32)
    headers = np.stack([sums, sums >> 8], axis=3).astype(np.int8).reshape(planes, -1, 4, columns)
    return np.concatenate([headers, runs], axis=2).reshape(planes, -1, columns)
