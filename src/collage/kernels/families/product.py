"""Offers MatMul, Gemm and pointwise Conv, with the element-wise nodes and layout behind them.

The family `siblings` offers several products of one input as one. Both have these knobs:

- `algorithm`: `packed` or `strassen`, and for narrow floats `widened` or `widened_pairs`. A 2-D
  convolution in the host's blocks may also be `direct`, and one on plain tensors is `planar`.
- `micro_kernel`, `rows`, `vectors`: a row of the table, and its tile.
- `block`: the most rows that a task takes. For `planar`, the most panels of pixels.
- `rung`, `conditioned`: the precision if it is lowered, and whether the rows are conditioned.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Graph, Value
from collage.graph.region import Region
from collage.kernels.codegen.destination import Destination
from collage.kernels.codegen.gemm.core import Gemm, Weights
from collage.kernels.codegen.gemm.packer import Gather, sums_of
from collage.kernels.codegen.gemm.table import FLOAT32, PAIRED
from collage.kernels.codegen.product.direct import DirectOutput, PixelRows
from collage.kernels.codegen.product.front import Front
from collage.kernels.codegen.product.packed import WHOLE_PANELS, Output, PackedRows, schedule_for
from collage.kernels.codegen.product.planar import PlanarProduct
from collage.kernels.codegen.product.prologue import Prologue
from collage.kernels.codegen.product.schemes import MOST_UNEVEN, STORED_WEIGHTS
from collage.kernels.codegen.product.strassen import StrassenOutput, StrassenRows
from collage.kernels.families.product_tuning import rung_variants, variants_by_algorithm
from collage.kernels.families.tuning import direct_gemm, tile_of, upgraded
from collage.kernels.family import (
    Call,
    Family,
    Knobs,
    Operands,
    interleaved,
    need,
    only_output,
    shape_of,
    supported,
)
from collage.kernels.matching.anchor import add_bias, anchor_of
from collage.kernels.matching.blocked_view import joined
from collage.kernels.matching.depthwise import DEPTHWISE
from collage.kernels.matching.destination import destination_of, with_destinations
from collage.kernels.matching.epilogue import blocked_epilogue, epilogue_of
from collage.kernels.matching.front import front_of, with_fronts
from collage.kernels.matching.product import (
    TRANSPOSED_PRODUCT,
    add_gemm_terms,
    data_and_gate,
    is_pointwise,
    matrix_of,
    need_whole_images,
    prologue_of,
    sides_of,
)
from collage.kernels.matching.rungs import (
    channels_for,
    grouped_operands,
    row_operands,
    weight_operands,
    widening_operands,
)
from collage.kernels.matching.siblings import as_one_product, sibling_offers
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.weights import is_dense, micro_kernel_for
from collage.kernels.sizes import ceil_div, padded_stride, round_up
from collage.plan.machine import Isa
from collage.plan.target import Target
from collage.rules.pattern import Pattern

_OPS = ("MatMul", "Gemm", "Conv", TRANSPOSED_PRODUCT)
_WIDENED = {"widened": FLOAT32.name, "widened_pairs": PAIRED.name}


def _matrix_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    data, result, output = node.reads[0], node.outputs[0], only_output(region)
    need(len(shape_of(data)) >= 2 and not data.is_constant, "its input is not a matrix")
    translation = Translation(result)
    if node.op != "MatMul":
        add_gemm_terms(translation, node)
    after, last, destination, stated = destination_of(output, after, isa.lanes)
    sink = Output(
        matrix_of(node).shape[1], epilogue_of(translation, after, result, last), destination
    )
    front, inputs = front_of(before, data)
    kernel, weights = _packed_gemm(region, front, sink, knobs, isa)
    inputs = {**inputs, **weights, **translation.operands, **stated}
    return Call(kernel, inputs, {"output": output})


def _blocked_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    depth, columns = sides_of(node, isa)
    need(depth and columns, "it cannot be blocked")
    prologue, inputs = prologue_of(before, node, isa)
    of_channels = {own.name for own in prologue.activation.operands} if prologue.activation else ()
    images = {n for n, x in inputs.items() if isinstance(x, Value) and n not in of_channels}
    need(all(inputs[name] in region.inputs for name in images - {"gate"}), "its input is constant")
    translation, output = Translation(result := node.outputs[0]), only_output(region)
    add_bias(translation, node)
    epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
    if knobs["algorithm"] == "direct":
        need_whole_images(translation, result)
        source = PixelRows(prologue, knobs["block"])
        sink = DirectOutput(columns, epilogue)
        kernel, widths = direct_gemm(source, depth, columns, sink, knobs, isa.lanes)
        weights: Operands = {"weights": matrix_of(node).in_panels(FLOAT32, depth, widths)}
    else:
        kernel, weights = _packed_gemm(region, prologue, Output(columns, epilogue), knobs, isa)
    inputs = {**inputs, **weights, **operands}
    return Call(kernel, inputs, {"output": output}, blocked | images | {"output"})


def _packed_gemm(
    region: Region, before: Prologue | Front | None, sink: Output, knobs: Knobs, isa: Isa
) -> tuple[Gemm, Operands]:
    node = anchor_of(region, _OPS)[1]
    matrix, tile, (depth, columns) = matrix_of(node), tile_of(knobs), sides_of(node, isa)
    parts = 2 if knobs["algorithm"] == "strassen" and matrix.passes(_can_mix_columns) else 1
    micro_kernel = micro_kernel_for(knobs["micro_kernel"], isa, matrix if parts == 1 else None)
    block, width = round_up(knobs["block"], parts * tile.rows), tile.vectors * isa.lanes
    prologue, front = (before, None) if isinstance(before, Prologue) else (None, before)
    source = PackedRows(len(shape_of(node.reads[0])), depth, block, prologue, front)
    depth, panels = round_up(ceil_div(depth, parts), isa.lanes), ceil_div(columns, parts * width)
    wide = micro_kernel_for(name, isa) if (name := _WIDENED.get(knobs["algorithm"])) else None
    need(not wide or micro_kernel.holds, "only narrow floats can be widened")
    is_paired = (wide or micro_kernel).is_paired
    schedule = schedule_for(tile, isa.lanes, is_paired=is_paired)
    if micro_kernel.is_grouped:
        need(parts == 1 and not prologue, "only a plain product has weights in groups")
        kernel = Gemm(source, Weights(depth, panels, WHOLE_PANELS), micro_kernel, tile, sink)
        channels = channels_for(region.graph, node, knobs)
        return kernel, grouped_operands(matrix, micro_kernel, width, isa.lanes, channels)
    if parts == 1:
        spare = panels * tile.vectors - ceil_div(columns, isa.lanes)
        # Three vectors seldom divide the columns.
        narrow = spare if is_paired and tile.vectors == 3 and spare < panels else 0
        weights = Weights(depth, panels, schedule, narrow=narrow)
        kernel = Gemm(source, weights, micro_kernel, tile, sink, wide=wide)
        gather = partial(matrix.panels, depth, weights.widths(tile, isa.lanes))
        channels = channels_for(region.graph, node, knobs)
        operands = weight_operands(matrix, micro_kernel, gather, depth, isa.lanes, channels)
        more = widening_operands(matrix, wide, gather, isa.lanes) if wide and is_paired else {}
        return kernel, {**operands, **more}

    def quarters() -> Gather:
        starts = matrix.columns(range(0, 2 * panels * width, 2 * width))
        own = sums_of(starts, matrix.columns(range(width)))
        corners = sums_of(matrix.depths([0, depth]), matrix.columns([0, width]))
        return Gather(matrix.depths(range(depth)), own, width, corners, np.array(STORED_WEIGHTS))

    weights = Weights(depth, panels, schedule, len(STORED_WEIGHTS))
    kernel = Gemm(StrassenRows(source), weights, micro_kernel, tile, StrassenOutput(sink))
    return kernel, weight_operands(matrix, micro_kernel, quarters, depth, isa.lanes)


def _can_mix_columns(weights: NDArray[Any]) -> bool:
    """Strassen adds columns to each other, so one of far larger weights would spoil another."""
    norms = np.sqrt(np.einsum("ij,ij->j", weights, weights))
    return bool(norms.max() <= MOST_UNEVEN * np.median(norms) < np.inf) and is_dense(weights)


def _planar_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    need(not before and set(node.attributes.get("strides", [1])) == {1}, "it cannot be blocked")
    result, output, matrix = node.outputs[0], only_output(region), matrix_of(node)
    translation = Translation(result)
    add_bias(translation, node)
    epilogue = epilogue_of(translation, after, result, output)
    pixels = shape_of(result)[2:]
    for shapes, access in zip(translation.shapes, epilogue.operands, strict=True):
        own = prod(max(shapes, key=sum)[-len(pixels) :])
        need(own == (prod(pixels) if access.varies else 1), "an operand spans only some pixels")
    (channels, filters), tile = matrix.shape, tile_of(knobs)
    micro = micro_kernel_for(knobs["micro_kernel"], isa)
    kernel = PlanarProduct(
        len(pixels) + 2, channels, filters, micro, tile, knobs["block"], epilogue
    )
    weights = row_operands(matrix, micro, round_up(filters, tile.rows), padded_stride(channels))
    inputs = {"input": node.reads[0], **weights, **translation.operands}
    return Call(kernel, inputs, {"output": output})


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if knobs["algorithm"] == "planar":
        return _planar_call(region, knobs, target.instructions)
    is_convolution = anchor_of(region, _OPS)[1].op == "Conv"
    return (_blocked_call if is_convolution else _matrix_call)(region, knobs, target.instructions)


def _variants(region: Region, target: Target) -> Sequence[Knobs]:
    kinds = variants_by_algorithm(anchor_of(region, _OPS)[1], target.instructions)
    return interleaved(kinds, lambda knobs: _call(region, knobs, target))


def _rungs(region: Region, target: Target) -> Sequence[Knobs]:
    variants = rung_variants(region.graph, anchor_of(region, _OPS)[1], target.instructions)
    return supported(variants, lambda knobs: _call(region, knobs, target))


def _siblings_call(region: Region, knobs: Knobs, target: Target) -> Call:
    rewritten, isa = as_one_product(region), target.instructions
    before, node, (*bias, split) = anchor_of(rewritten, _OPS)
    need(len(shape_of(node.reads[0])) >= 2, "its input is not a matrix")
    widths = tuple(shape_of(value)[-1] for value in split.outputs)
    need(all(width % isa.lanes == 0 for width in widths), "its columns do not fill vectors")
    translation = Translation(result := node.outputs[0])
    for add in bias:  # The host's model lacks the joined row, so it is the kernel's own.
        translation.redefine(add.reads[1], translation.constant(add.reads[1].array()))
    epilogue = epilogue_of(translation, bias, result, split.reads[0])
    sink = Output(matrix_of(node).shape[1], epilogue, Destination(parts=widths))
    front, inputs = front_of(before, node.reads[0])
    kernel, weights = _packed_gemm(rewritten, front, sink, knobs, isa)
    outputs = {f"output{number or ''}": value for number, value in enumerate(split.outputs)}
    inputs = {**inputs, **weights, **translation.operands}
    return Call(replace(kernel, widths=widths), inputs, outputs, rewritten=rewritten)


def _siblings_variants(region: Region, target: Target) -> Sequence[Knobs]:
    kinds = variants_by_algorithm(anchor_of(as_one_product(region), _OPS)[1], target.instructions)
    return interleaved(kinds, lambda knobs: _siblings_call(region, knobs, target))


def _siblings_rungs(region: Region, target: Target) -> Sequence[Knobs]:
    rewritten = as_one_product(region)
    variants = rung_variants(rewritten.graph, anchor_of(rewritten, _OPS)[1], target.instructions)
    return supported(variants, lambda knobs: _siblings_call(region, knobs, target))


def _upgrade(knobs: Knobs) -> Knobs:
    if "span" in knobs or "panels" in knobs:
        return upgraded(knobs, "direct" if "span" in knobs else "planar")
    algorithm = "strassen" if knobs.get("strassen") else "packed"
    return upgraded(knobs, algorithm, knobs.get("storage", FLOAT32.name))


def _pre_activation() -> Pattern:
    """Not where a convolution in front can take it, as that is its only reader."""

    def source(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
        node = graph.producers.get(value.name) if value else None
        if not (node and node.op == "Conv" and len(graph.successors[node.index]) == 1):
            yield from rules.either(rules.anything, joined)(graph, value)

    normalized = rules.op("BatchNormalization", source)
    scaled = rules.op("Add", rules.op("Mul", normalized, rules.constant), rules.constant)
    affine = rules.either(normalized, scaled)
    return rules.either(rules.op("Relu", affine), rules.op("LeakyRelu", affine))


def _anchors() -> rules.Rule:
    normalized = rules.optional("BatchNormalization", DEPTHWISE)
    activations = ("Relu", "Clip", "HardSwish", "LeakyRelu")
    activated = rules.either(
        normalized,
        *(rules.op(name, normalized) for name in activations),
        *(rules.op("Mul", normalized, rules.op(name)) for name in ("Sigmoid", "HardSigmoid")),
    )
    gated = rules.op("Mul", where=lambda node: data_and_gate(node) is not None)
    return rules.pattern(
        rules.either(
            rules.op("MatMul", rules.anything, rules.constant),
            rules.op("Gemm", rules.anything, rules.constant),
            rules.op(TRANSPOSED_PRODUCT, rules.anything, rules.constant),
            rules.op(
                "Conv",
                rules.either(rules.anything, activated, gated, joined, _pre_activation()),
                rules.constant,
                where=is_pointwise,
            ),
        ),
        lambda region: len(region.outputs) == 1,
    )


_RULE = with_fronts(with_destinations(rules.fuse(_anchors(), is_elementwise)))
FAMILY = Family("product", _RULE, _variants, _call, _upgrade, _rungs)
SIBLINGS = Family(
    "siblings",
    with_fronts(rules.Rule(sibling_offers)),
    _siblings_variants,
    _siblings_call,
    rungs=_siblings_rungs,
)
