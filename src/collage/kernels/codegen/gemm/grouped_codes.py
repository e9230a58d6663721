"""Rounds constant weights to codes in groups, as `grouped.py` reads them. This runs in NumPy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.gemm.codes import Conditioning, Floats, conditioned
from collage.kernels.codegen.gemm.grouped import depth_order, planes_of
from collage.kernels.codegen.gemm.scaling import RUN
from collage.kernels.sizes import round_up

_AT_ONCE = 1 << 17  # weights, which stay in the cache through all the passes
_LEAST_STEP = np.float32(1e-30)


@dataclass(frozen=True)
class GroupedCodes:
    weights: NDArray[np.uint8]  # [byte of the depth][column]
    steps: Floats  # [group][column], which bfloat16 holds
    biases: Floats


def grouped_codes(matrix: Floats, bits: int, lanes: int, own: Conditioning | None) -> GroupedCodes:
    depth, columns = matrix.shape
    weights = np.empty((depth * bits // 8, columns), np.uint8)
    steps, biases = np.empty((depth // RUN, columns), np.float32), np.zeros(columns, np.float32)
    count = round_up(1 + _AT_ONCE // depth, 16)
    for part in (slice(first, first + count) for first in range(0, columns, count)):
        floats = np.ascontiguousarray(matrix[:, part])
        if own:
            biases[part] = own.means @ floats
            floats = conditioned(floats[None], replace(own, period=RUN), lanes)
        codes, steps[:, part] = _rounded(floats.reshape(depth // RUN, RUN, -1), bits)
        weights[:, part] = _in_planes(codes, bits)
    return GroupedCodes(weights, steps, biases)


def _rounded(groups: Floats, bits: int) -> tuple[NDArray[np.uint8], Floats]:
    """There is one more negative code than positive ones, so the largest weight gets that.

    The step is then fitted to the codes, by least squares.
    """
    zero, high, low = 1 << bits - 1, groups.max(axis=1), groups.min(axis=1)

    def codes_for(steps: Floats) -> Floats:
        inverses = np.divide(1, steps, np.zeros_like(steps), where=np.abs(steps) > _LEAST_STEP)
        codes = groups * inverses[:, None]
        return np.clip(np.rint(codes, out=codes), -zero, zero - 1, out=codes)

    codes = codes_for(np.where(high > -low, high, low) / np.float32(-zero))
    products, squares = (np.einsum("gdc,gdc->gc", codes, x) for x in (groups, codes))
    fitted = (products / np.maximum(squares, 1)).view(np.uint32)
    steps = ((fitted + 0x8000) & 0xFFFF0000).view(np.float32)
    return (codes_for(steps) + zero).astype(np.uint8), steps


def _in_planes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    runs, _, columns = codes.shape
    words = codes[:, depth_order(bits)].reshape(runs, RUN // 4, 4, columns)
    lines = np.zeros((runs, bits, 4, columns), np.uint8)
    for size, lowest in planes_of(bits):
        for word in range(RUN // 4):
            line, shift = divmod(word * size, 8)
            lines[:, lowest + line] |= (words[:, word] >> lowest & (1 << size) - 1) << shift
    return lines.reshape(-1, columns)


def in_panels(facts: NDArray[Any], width: int) -> NDArray[Any]:
    """From [group][column] to [panel][group][a tile's width]."""
    padded = np.pad(facts, [(0, 0), (0, -facts.shape[1] % width)])
    return padded.reshape(len(facts), -1, width).swapaxes(0, 1)


def as_bfloat16(steps: Floats) -> NDArray[np.uint16]:
    return (steps.view(np.uint32) >> 16).astype(np.uint16)
