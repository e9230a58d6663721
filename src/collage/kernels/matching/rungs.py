"""The operands of a layer's weights, for any micro-kernel: also a rung's codes and their scales."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Graph, Node
from collage.kernels.codegen.gemm.balance import Balance, balance_of
from collage.kernels.codegen.gemm.codes import Codes, Conditioning, codes_of
from collage.kernels.codegen.gemm.grouped import GroupedUnit
from collage.kernels.codegen.gemm.grouped_codes import (
    GroupedCodes,
    as_bfloat16,
    grouped_codes,
    in_panels,
)
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.packer import Gather, Packer, along, sums_of
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.scaling import MOST_DEPTH
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.family import Constant, Knobs, Operand, Operands, Packed, Unsupported, need
from collage.kernels.matching.weights import Matrix, is_dense
from collage.kernels.sizes import round_up
from collage.plan.accuracy import Channels

# Of the mean spread. A channel that was silent in the samples may not stay so.
_LEAST_SPREAD, _LEAST_NORM = 0.1, 1e-3
_FINE = 1e3  # times float32's error


def can_condition(graph: Graph, node: Node, micro: MicroKernel) -> bool:
    is_wanted = micro.scaling is not None and micro.scaling.wants_conditioning
    # A fine rung gains from it where a few channels are huge, which is in transformers' products.
    is_wanted &= micro.error > _FINE or not node.op.startswith("Conv")
    return is_wanted and node.name in graph.calibration


def channels_for(graph: Graph, node: Node, knobs: Knobs) -> Channels | None:
    """What calibration found in the layer's input, if the knob `conditioned` asks for it."""
    if knobs.get("conditioned") and node.name not in graph.calibration:
        raise Unsupported("it has not been calibrated")
    return graph.calibration[node.name] if knobs.get("conditioned") else None


def weight_operands(
    matrix: Matrix,
    micro: MicroKernel,
    gather: Callable[[], Gather],
    depth: int,
    lanes: int,
    channels: Channels | None = None,
    period: int = 0,
) -> Operands:
    """The kernel conditions a `period` of the depth at a time, or else all of it."""
    as_they_are = matrix.packed(micro, gather)
    if isinstance(micro.unit, PairedUnit):
        return _balanced(matrix, micro.unit, as_they_are, cache(gather), lanes)
    if not micro.scaling:
        return {"weights": as_they_are}
    need(depth <= MOST_DEPTH, "it is too deep for sums of codes")
    need(matrix.passes(_are_finite, in_parts=True), "some of its weights are not finite")
    need(not channels or len(channels.means) == matrix.shape[0], "its calibration does not fit")
    need(not channels or depth % lanes == 0, "its depth cannot be rotated")
    packer, layout = Packer(micro), cache(gather)

    @cache
    def conditioning() -> Conditioning:
        assert channels
        return _conditioning(matrix, layout(), channels, period or depth)

    @cache
    def codes() -> Codes:
        own = conditioning() if channels else None
        return codes_of(matrix.value.array(), layout(), micro, lanes, own)

    def arrays() -> dict[str, NDArray[Any]]:
        plain = codes().weights.reshape(-1, len(layout().columns))
        rows, columns = (along(axis, 2, range(size)) for axis, size in enumerate(plain.shape))
        return packer.arrays(plain, Gather(rows, columns, layout().widths))

    operands: dict[str, Operand] = {
        "weights": Packed(packer.code(micro.scaling.dtype), arrays),
        "scales": Constant(lambda: codes().scales),
    }
    if channels:
        operands["conditioning"] = Constant(lambda: conditioning().table(lanes))
    return operands


def packed_bytes(
    array: Callable[[], NDArray[Any]], micro: MicroKernel, width: int, column_axis: int
) -> Packed:
    """Codes in groups, as they are stored. Their other axes hold the depth."""
    packer = Packer(micro)

    def arrays() -> dict[str, NDArray[Any]]:
        plain = array()
        sizes = enumerate(plain.shape)
        depths = [along(axis, plain.ndim, range(n)) for axis, n in sizes if axis != column_axis]
        columns = along(column_axis, plain.ndim, range(round_up(plain.shape[column_axis], width)))
        return packer.arrays(plain, Gather(sums_of(*depths), columns, width))

    return Packed(packer.code("uint8"), arrays)


def grouped_operands(
    matrix: Matrix, micro: MicroKernel, width: int, lanes: int, channels: Channels | None
) -> Operands:
    depth, unit = matrix.shape[0], micro.unit
    assert isinstance(unit, GroupedUnit)
    need(depth % unit.group == 0, "its last group is not whole")
    need(matrix.passes(_are_finite, in_parts=True), "some of its weights are not finite")
    need(not channels or len(channels.means) == depth, "its calibration does not fit")

    @cache
    def conditioning() -> Conditioning:
        assert channels
        return _conditioning(matrix, matrix.panels(depth, [lanes]), channels, depth)

    @cache
    def codes() -> GroupedCodes:
        return grouped_codes(matrix.array(), unit.bits, lanes, conditioning() if channels else None)

    operands: dict[str, Operand] = {
        "weights": packed_bytes(lambda: codes().weights, micro, width, column_axis=1),
        "steps": Constant(lambda: in_panels(as_bfloat16(codes().steps), width), "uint16"),
    }
    if channels:
        operands["biases"] = Constant(lambda: in_panels(codes().biases[None], width))
        operands["conditioning"] = Constant(lambda: conditioning().table(lanes))
    return operands


def _balanced(
    matrix: Matrix, unit: PairedUnit, plain: Packed, layout: Callable[[], Gather], lanes: int
) -> Operands:
    balance = _balance(matrix, unit, layout)
    weights = replace(plain, arrays=lambda: {**plain.arrays(), **balance().factors()})
    return {"weights": weights, **_balance_operands(balance, layout, lanes)}


def widening_operands(
    matrix: Matrix, paired: MicroKernel, gather: Callable[[], Gather], lanes: int
) -> Operands:
    """For weights that are packed narrow, and balanced in each call."""
    assert isinstance(paired.unit, PairedUnit)
    balance = _balance(matrix, paired.unit, layout := cache(gather))
    return {
        "depth_factors": Constant(lambda: balance().factors()["depth_factors"]),
        "column_factors": Constant(lambda: balance().factors()["column_factors"]),
        **_balance_operands(balance, layout, lanes),
    }


def _balance_operands(
    balance: Callable[[], Balance], layout: Callable[[], Gather], lanes: int
) -> Operands:
    return {
        "scales": Constant(lambda: balance().scales(layout().each_width, lanes)),
        "balance": Constant(lambda: balance().depth_steps),
    }


def row_operands(matrix: Matrix, micro: MicroKernel, rows: int, stride: int) -> Operands:
    """For a product whose rows are the filters, so many and so far apart."""
    if not isinstance(micro.unit, PairedUnit):
        return {"weights": matrix.transposed.in_panels(FLOAT32, rows, [stride])}
    rows, depth = micro.words(rows), micro.words(matrix.shape[0])
    balance = _balance(matrix, micro.unit, lambda: matrix.panels(depth, [rows]))
    plain = matrix.transposed.in_panels(micro, rows, [stride])

    def arrays() -> dict[str, NDArray[Any]]:
        of_depths, of_filters = balance().factors().values()
        padded = np.pad(of_depths, [(0, 0), (0, stride - depth)])
        return {**plain.arrays(), "depth_factors": of_filters, "column_factors": padded}

    return {
        "weights": replace(plain, arrays=arrays),
        "row_steps": Constant(lambda: balance().column_steps),
        "row_offsets": Constant(lambda: -balance().own_products[:, 0]),
        "balance": Constant(lambda: balance().depth_steps),
    }


def _balance(
    matrix: Matrix, unit: PairedUnit, layout: Callable[[], Gather]
) -> Callable[[], Balance]:
    need(matrix.passes(is_dense), "its weights are too sparse to pair")
    return cache(lambda: balance_of(matrix.value.array(), layout(), unit))


def _are_finite(weights: NDArray[Any]) -> bool:
    return bool(np.abs(weights).max() < 1e30)


def _conditioning(matrix: Matrix, gather: Gather, channels: Channels, period: int) -> Conditioning:
    """The error is least where a channel's values and its weights are scaled to be alike."""
    weights = matrix.array()
    axes = list(range(weights.ndim))
    norms = np.sqrt(np.einsum(weights, axes, weights, axes, [0], dtype=np.float64))
    factors = np.sqrt(_floored(norms, _LEAST_NORM) / _floored(channels.spreads, _LEAST_SPREAD))
    own = gather.depths[:, matrix.depth_axis]
    is_real = (gather.depths[:, 0] >= 0) & (own >= 0) & (own < len(factors))
    # Winograd's planes hold differences of pixels, which have no such mean.
    means = channels.means * (len(gather.mix) == 1)
    means, factors = (
        np.where(is_real, x.take(own, mode="clip"), 0).astype(np.float32) for x in (means, factors)
    )
    return Conditioning(means, factors, period)


def _floored(sizes: NDArray[Any], least: float) -> NDArray[Any]:
    """Relative to their mean."""
    return np.asarray(np.maximum(sizes / (sizes.mean() or 1), least))
