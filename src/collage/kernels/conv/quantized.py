"""Offers convolutions on uint8 with int8 weights: QLinearConv, and its QDQ group taken whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.conv.axis import Axis, windows_of
from collage.kernels.conv.integer import IntegerConvolution, IntegerWinograd
from collage.kernels.conv.layout import Layout
from collage.kernels.family import Call, Family, Knobs, Unsupported, need, shape_of
from collage.kernels.tile import tile_shapes
from collage.plan.target import Target

_BLOCK_WORDS = 60_000  # of transformed inputs, which should stay in the second-level cache
_DEEPEST = 16_000  # products in a sum that cannot overflow 32 bits, even when doubled twice


@dataclass(frozen=True)
class _Layer:
    node: Node
    data: Value
    input_zero: int
    weights: NDArray[Any]
    bias: NDArray[Any]
    scales: NDArray[Any]  # from a sum to the output's steps, for each filter
    output_zero: int


def _constant(value: Value | None, *dtypes: type) -> NDArray[Any]:
    if value is None or not value.is_constant or value.dtype not in dtypes:
        raise Unsupported("it is not uint8 with constant int8 weights, scales and zero points")
    return value.array()


def _operands(region: Region) -> tuple[Node, Sequence[Value | None]]:
    """The convolution, and its operands in QLinearConv's order."""
    last, producers = region.nodes[-1], region.graph.producers
    if last.op == "QLinearConv":
        return last, [last.input(position) for position in range(9)]
    node = producers[last.reads[0].name]
    data, weights, *bias = (producers[value.name] for value in node.inputs if value)
    operands = [source.input(position) for source in (data, weights) for position in range(3)]
    scales = [_constant(source.input(1), np.float32) for source in (data, weights, *bias)]
    need(scales[1].size == 1 or weights.attributes.get("axis", 1) == 0, "it is not per filter")
    for source in bias:
        has_no_zero = source.input(2) is None or not _constant(source.input(2), np.int32).any()
        is_usual = has_no_zero and np.allclose(scales[2], scales[0] * scales[1], rtol=1e-5, atol=0)
        need(is_usual, "its bias has a scale of its own")
    return node, [*operands, last.input(1), last.input(2), bias[0].input(0) if bias else None]


def _layer(region: Region) -> _Layer:
    node, (data, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias) = _operands(region)
    weights = _constant(w, np.int8)
    scales = [_constant(value, np.float32).ravel() for value in (x_scale, w_scale, y_scale)]
    zeros = [_constant(value, np.uint8) for value in (x_zero, y_zero)]
    need(all(array.size == 1 for array in (*zeros, *scales[::2])), "it is not per tensor")
    need(w_zero is None or not _constant(w_zero, np.int8).any(), "its weights are not symmetric")
    need(weights.ndim == 4 and node.attributes.get("group", 1) == 1, "it is grouped or not 2-D")
    need(scales[1].size in (1, len(weights)) and weights[0].size <= _DEEPEST, "it is too deep")
    assert data is not None
    return _Layer(
        node,
        data,
        int(zeros[0].item()),
        weights,
        _constant(bias, np.int32) if bias else np.zeros(len(weights), np.int32),
        np.broadcast_to(scales[0] * scales[1] / scales[2], len(weights)),
        int(zeros[1].item()),
    )


def _layout(layer: _Layer, knobs: Knobs, lanes: int) -> Layout:
    filters, channels, *taps = layer.weights.shape
    need(channels % (2 * lanes) == 0 == filters % lanes, "its channels do not fill vectors")
    transforms = (IntegerWinograd(*map(int, part.split("/"))) for part in knobs["tile"].split(","))
    axes = tuple(map(Axis, windows_of(layer.node, taps), transforms))
    tile = knobs["rows"], knobs["vectors"], knobs["units"]
    return Layout(axes, 1, channels // 2, filters, lanes, *tile, late=False)


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    layer = _layer(region)
    layout = _layout(layer, knobs, target.instructions.lanes)
    kernel = IntegerConvolution(layout, layer.input_zero, layer.output_zero)

    def words() -> NDArray[Any]:
        doubled = layer.weights[None].astype(np.float32) * 2**kernel.doublings
        halves = [layout.pack(doubled[:, :, half::2]) for half in (0, 1)]
        return np.stack(halves, axis=-1).astype(np.int16).view(np.float32).ravel()

    operands = [words, lambda: layer.bias, lambda: layer.scales]
    return Call(kernel, [layer.data, *operands], channels_last=True)


def _variants(region: Region, target: Target) -> list[Knobs]:
    layer, lanes = _layer(region), target.instructions.lanes
    windows = windows_of(layer.node, layer.weights.shape[2:])
    lengths = [w.taps_a_phase if w.stride == 1 else 1 for w in windows]
    winograd = ",".join("1/1" if taps == 1 else "2/2" if taps % 3 else "2/3" for taps in lengths)
    rows, vectors = tile_shapes(target.instructions)[0]
    pixels = np.prod(shape_of(region.nodes[-1].outputs[0])[2:])

    def variant(tile: str, words: int) -> Knobs:
        # One register fewer than for floats is free: a product passes through it.
        knobs = {"tile": tile, "rows": rows - 1, "vectors": vectors, "units": 1}
        layout = _layout(layer, knobs, lanes)
        tiles = min(max(words // (layout.positions * layout.depth), 25), 125, int(pixels))
        return knobs | {"units": max(1, tiles // layout.last.interleaved)}

    first, second = (variant(winograd, _BLOCK_WORDS // part) for part in (1, 3))
    return [first] if first == second else [first, second]


_DEQUANTIZED = rules.op("DequantizeLinear")
_CONVOLUTION = rules.either(
    rules.op("Conv", *[_DEQUANTIZED] * 3),
    rules.op("Conv", *[_DEQUANTIZED] * 2, where=lambda node: node.input(2) is None),
)
_PATTERN = rules.either(rules.op("QLinearConv"), rules.op("QuantizeLinear", _CONVOLUTION))

FAMILY = Family(
    "quantized", rules.pattern(_PATTERN, lambda region: len(region.outputs) == 1), _variants, _call
)
