"""Offers quantised convolutions and products, with requantisation or a float epilogue.

- `algorithm`: `packed` for a product or a pointwise layer whose channels fill vectors. Other
  convolutions have `patches`, and `winograd` if their channels and filters fill vectors.
  `depthwise` has no further knobs.
- `micro_kernel`, `rows`, `vectors`: a row of the table, and its tile. Only 16 bits leave room for
  Winograd's transforms, so with bytes the `tile` is `1/1,1/1`.
- `block`, or `tile` and `units`: as for a product or a convolution of floats.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Value
from collage.graph.region import Region
from collage.kernels.codegen.code_depthwise import CodeDepthwise
from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.conv.code_patches import CodePatches
from collage.kernels.codegen.conv.filters import filter_gather
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.outputs import Outputs
from collage.kernels.codegen.conv.tiles import Tiles
from collage.kernels.codegen.conv.winograd import IntegerWinograd
from collage.kernels.codegen.depthwise import Depthwise, strip_for
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm, Source, Weights
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Schedule
from collage.kernels.codegen.gemm.packer import Coordinates, Gather, along, padded, sums_of
from collage.kernels.codegen.gemm.table import micro_kernels
from collage.kernels.codegen.product.integer import CodeRows, IntegerOutput
from collage.kernels.families.tuning import core_knobs, tile_of, upgraded
from collage.kernels.family import (
    Call,
    Constant,
    Family,
    Knobs,
    Operand,
    Unsupported,
    interleaved,
    need,
    only_output,
    shape_of,
)
from collage.kernels.matching.depthwise import MOST_TAPS
from collage.kernels.matching.quantized import RULE, Layer, epilogue_for, layer_of
from collage.kernels.matching.weights import micro_kernel_for
from collage.kernels.matching.windows import windows_of
from collage.kernels.sizes import ceil_div, round_up
from collage.plan.machine import Isa
from collage.plan.target import Target

_BLOCK_WORDS = 60_000  # of packed inputs, which should stay in the second-level cache
_WHOLE_PANELS = Schedule(fetching_tiles=8, cache_level=2)
_CHUNK_COLUMNS = 64  # fill a cache line with codes
_UNTRANSFORMED = "1/1,1/1"


def _fills_vectors(layer: Layer, micro_kernel: MicroKernel, isa: Isa) -> bool:
    return layer.weights.shape[0] % (micro_kernel.per_word * isa.lanes) == 0


def _is_product(layer: Layer) -> bool:
    attributes = layer.node.attributes
    is_dense = set(attributes.get("strides", [1])) == {1} and not any(attributes.get("pads", ()))
    return is_dense and prod(layer.taps) == 1


def _product_call(region: Region, layer: Layer, micro: MicroKernel, knobs: Knobs, isa: Isa) -> Call:
    need(_is_product(layer), "it is not pointwise")
    need((rank := len(shape_of(layer.data))) >= 2, "its input is not a matrix")
    depths = layer.weights.depths(range(layer.weights.shape[0]))
    return _gemm_call(region, layer, CodeRows(rank, knobs["block"]), depths, micro, knobs, isa)


def _patches_call(region: Region, layer: Layer, micro: MicroKernel, knobs: Knobs, isa: Isa) -> Call:
    need(layer.taps, "it is not a convolution")
    assert isinstance(layer.input_zero, int)
    windows, channels = tuple(windows_of(layer.node, layer.taps)), layer.weights.shape[0]
    need(windows[1].extent == windows[1].taps, "it is dilated along its width")
    source = CodePatches(windows, channels, layer.input_zero, knobs["block"])
    tall, wide = (along(2 + axis, 4, range(taps)) for axis, taps in enumerate(layer.taps))
    run = sums_of(wide, layer.weights.depths(range(channels)))
    depths = sums_of(tall, padded(run, round_up(len(run), micro.per_word)))
    return _gemm_call(region, layer, source, depths, micro, knobs, isa)


def _gemm_call(
    region: Region,
    layer: Layer,
    source: Source,
    depths: Coordinates,
    micro: MicroKernel,
    knobs: Knobs,
    isa: Isa,
) -> Call:
    need(not layer.data.is_constant, "its input is constant")
    zero, matrix, tile = layer.input_zero, layer.weights, tile_of(knobs)
    epilogue, operands = epilogue_for(region, layer)
    columns, width = matrix.shape[1], tile.vectors * isa.lanes
    panels, chunk = ceil_div(columns, width), ceil_div(_CHUNK_COLUMNS, width)
    weights = Weights(len(depths) // micro.per_word, panels, _WHOLE_PANELS, chunk=chunk)
    kernel = Gemm(source, weights, micro, tile, IntegerOutput(columns, epilogue))
    gather = partial(Gather, depths, matrix.columns(range(panels * width)), width)
    all_but_columns = 0, *range(2, 2 + len(layer.taps))

    def by_vectors(numbers: NDArray[Any]) -> NDArray[Any]:
        return np.pad(numbers.ravel(), (0, -columns % isa.lanes))

    inputs: dict[str, Operand] = {
        "input": layer.data,
        "weights": matrix.packed(micro, gather),
        "zero": zero if isinstance(zero, Value) else Constant(lambda: np.array([zero]), "int32"),
        "bias": Constant(lambda: by_vectors(layer.bias), "int32"),
        "totals": Constant(lambda: by_vectors(matrix.array().sum(axis=all_but_columns)), "int32"),
        **operands,
    }
    images = [name for name, operand in inputs.items() if isinstance(operand, Value)]
    channels_last = frozenset([*images, "output"] if layer.taps else ())
    return Call(kernel, inputs, {"output": only_output(region)}, channels_last=channels_last)


def _layout(layer: Layer, micro: MicroKernel, knobs: Knobs, isa: Isa) -> Layout:
    channels, filters = layer.weights.shape
    need(filters % isa.lanes == 0, "its channels do not fill vectors")
    need(layer.residual is None, "Winograd takes no residual")
    need(micro.per_word == 2 or knobs["tile"] == _UNTRANSFORMED, "its transforms need 16 bits")
    transforms = (IntegerWinograd(*map(int, part.split("/"))) for part in knobs["tile"].split(","))
    axes = tuple(map(Axis, windows_of(layer.node, layer.taps), transforms))
    words = channels // micro.per_word
    return Layout(axes, 1, words, filters, isa.lanes, tile_of(knobs), knobs["units"])


def _winograd_call(
    region: Region, layer: Layer, micro: MicroKernel, knobs: Knobs, isa: Isa
) -> Call:
    layout, zero, scales = _layout(layer, micro, knobs, isa), layer.input_zero, layer.scales
    assert isinstance(zero, int) and scales is not None

    def gather() -> Gather:
        own = filter_gather(layout, *layer.weights.shape, micro.per_word)
        return replace(own, mix=own.mix * 2**layout.transformed_axes)

    def bias() -> NDArray[Any]:
        """The model's, less what the input's zero point adds to each filter's sum."""
        tall, wide = np.ix_(*(axis.read_taps for axis in layout.axes))
        totals = layer.weights.array()[..., tall, wide].sum(axis=(0, 2, 3))
        return np.asarray(layer.bias - (zero + micro.shift(str(layer.data.dtype))) * totals)

    source, sink = Tiles(layout, "channels_last", zero=zero), Outputs(zero=layer.output_zero)
    inputs: dict[str, Operand] = {
        "input": layer.data,
        "weights": layer.weights.packed(micro, gather),
        "bias": Constant(bias, "int32"),
        "scales": Constant(lambda: scales),
    }
    return Call(
        Gemm(source, layout.weights, micro, layout.tile, sink),
        inputs,
        {"output": only_output(region)},
        channels_last=frozenset({"input", "output"}),
    )


def _depthwise_call(region: Region, layer: Layer, isa: Isa) -> Call:
    channels, zero, scales = layer.weights.shape[1], layer.input_zero, layer.scales
    assert isinstance(zero, int) and scales is not None
    need(channels >= isa.lanes and not layer.residual, "it has too few channels, or a residual")
    is_exact = prod(layer.taps) <= MOST_TAPS and np.array_equal(np.float32(layer.bias), layer.bias)
    need(is_exact, "its filter or its bias is too large")
    starts = np.minimum(np.arange(0, channels, isa.lanes), channels - isa.lanes)
    picks, output = starts[:, None] + np.arange(isa.lanes), only_output(region)
    windows, strip = tuple(windows_of(layer.node, layer.taps)), strip_for(shape_of(output)[3])
    kernel = CodeDepthwise(channels, Depthwise(windows, Epilogue(), strip), zero, layer.output_zero)
    inputs: dict[str, Operand] = {
        "input": layer.data,
        "filters": Constant(lambda: np.moveaxis(layer.weights.array()[0, picks], 1, -1)),
        "bias": Constant(lambda: layer.bias[picks]),
        "scales": Constant(lambda: scales[picks]),
    }
    return Call(kernel, inputs, {"output": output}, channels_last=frozenset({"input", "output"}))


def _rows_for_patches(layer: Layer, isa: Isa) -> list[MicroKernel]:
    """Any two weights may share a word there, so each extreme is tested beside itself."""
    weights = layer.weights.array()
    extremes = np.tile([weights.min(), weights.max()], (2, 1))
    rows = micro_kernels(isa, str(layer.data.dtype)).values()
    return [row for row in rows if not row.holds or row.holds(extremes)]


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    layer, isa = layer_of(region), target.instructions
    if layer.is_depthwise:
        return _depthwise_call(region, layer, isa)
    if knobs["algorithm"] == "patches":
        rows = [row for row in _rows_for_patches(layer, isa) if row.name == knobs["micro_kernel"]]
        need(rows, f"{knobs['micro_kernel']} is not exact for its weights")
        return _patches_call(region, layer, rows[0], knobs, isa)
    micro = micro_kernel_for(knobs["micro_kernel"], isa, layer.weights, str(layer.data.dtype))
    need(_fills_vectors(layer, micro, isa), "its channels do not fill vectors")
    call = _product_call if knobs["algorithm"] == "packed" else _winograd_call
    return call(region, layer, micro, knobs, isa)


def _product_variants(layer: Layer, micro: MicroKernel, isa: Isa) -> list[Knobs]:
    (channels, filters), (tall, wide) = layer.weights.shape, micro.unit.tiles(isa)
    words = ceil_div(channels * prod(layer.taps), micro.per_word)
    rows = min(max(_BLOCK_WORDS // words // tall.rows, 8), 32)
    # A row of such a tile is stored as one whole line.
    is_wide = wide.vectors * isa.lanes == _CHUNK_COLUMNS and filters % _CHUNK_COLUMNS == 0
    algorithm = "packed" if _is_product(layer) and _fills_vectors(layer, micro, isa) else "patches"
    return [
        {**core_knobs(algorithm, micro, tile), "block": rows // part * tall.rows}
        for tile in ([wide, tall] if is_wide else [tall])
        for part in (1, 2)
    ]


def _winograd_variants(
    layer: Layer, micros: list[MicroKernel], pixels: int, isa: Isa
) -> list[Knobs]:
    need(micros, "its channels do not fill vectors")
    lengths = [w.taps_a_phase if w.stride == 1 else 1 for w in windows_of(layer.node, layer.taps)]
    tiling = ",".join("1/1" if taps == 1 else "2/2" if taps % 3 else "2/3" for taps in lengths)
    if not isa.has_dot and tiling != _UNTRANSFORMED:  # Then Winograd saves more than bytes do.
        micros = micros[::-1]

    def variant(micro: MicroKernel, room: int) -> Knobs:
        knobs = {**core_knobs("winograd", micro, micro.unit.tiles(isa)[0]), "units": 1}
        knobs["tile"] = tiling if micro.per_word == 2 else _UNTRANSFORMED
        layout = _layout(layer, micro, knobs, isa)
        tiles = min(max(room // (layout.positions * layout.depth), 25), 125, pixels)
        return knobs | {"units": max(1, tiles // layout.last.interleaved)}

    found = [variant(micro, _BLOCK_WORDS // part) for part in (1, 3) for micro in micros][:3]
    return [knobs for position, knobs in enumerate(found) if knobs not in found[:position]]


def _variants(region: Region, target: Target) -> list[Knobs]:
    layer, isa = layer_of(region), target.instructions
    if layer.is_depthwise:
        _depthwise_call(region, layer, isa)
        return [{"algorithm": "depthwise"}]
    rows = micro_kernels(isa, str(layer.data.dtype)).values()
    micros = [row for row in rows if _fills_vectors(layer, row, isa) and layer.weights.fits(row)]
    if not layer.taps or (micros and _is_product(layer)):
        need(micros, "its channels do not fill vectors")
        return _product_variants(layer, micros[0], isa)
    kinds = [_product_variants(layer, _rows_for_patches(layer, isa)[0], isa)[:2]]
    with suppress(Unsupported):
        pixels = prod(shape_of(only_output(region))[2:])
        kinds.insert(isa.has_dot, _winograd_variants(layer, micros, pixels, isa))
    return interleaved(kinds, partial(_call, region, target=target))


def _upgrade(knobs: Knobs) -> Knobs:
    algorithm = "packed" if "block" in knobs else "winograd"
    return upgraded(knobs, algorithm, "uint8" if knobs.get("bytes") else "int16")


FAMILY = Family("quantized", RULE, _variants, _call, _upgrade)
