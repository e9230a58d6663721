"""Offers MatMul, Gemm and pointwise Conv, with the element-wise nodes and layout behind them."""

from math import gcd, prod
from typing import Any

from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.anchor import add_bias, anchor_of, constant_weights
from collage.kernels.blocks import blocked_channels, blocked_epilogue
from collage.kernels.broadcast import epilogue_of
from collage.kernels.depthwise.family import ANCHOR as DEPTHWISE
from collage.kernels.depthwise.family import blocked_part
from collage.kernels.destination import destination_of, with_destinations
from collage.kernels.family import (
    Call,
    Family,
    Knobs,
    interleaved,
    need,
    only_output,
    round_up,
    shape_of,
)
from collage.kernels.product.kernel import Product
from collage.kernels.product.narrow import FLOAT32, exact_storage
from collage.kernels.product.planar import PlanarProduct
from collage.kernels.tile import Tile, tile_shapes
from collage.kernels.translate import Translation, is_elementwise
from collage.plan.machine import Isa
from collage.plan.target import Target

_OPS = ("MatMul", "Gemm", "Conv")
_BLOCK_FLOATS = 40_000  # of packed rows, which should stay in the second-level cache
_NARROWED_WEIGHTS = 100_000  # Fewer may stay in the cache from one call to the next.


def is_pointwise(node: Node) -> bool:
    weights = node.input(1)
    is_one_tap = node.op == "Conv" and weights is not None and set((weights.shape or ())[2:]) == {1}
    unpadded = not any(node.attributes.get("pads", ()))
    return is_one_tap and unpadded and node.attributes.get("group", 1) == 1


def _matrix(node: Node) -> NDArray[Any]:
    """The weights as [depth][column]."""
    weights = constant_weights(node).array()
    if node.op == "Conv":
        need(is_pointwise(node), "it is not pointwise")
        return weights.reshape(weights.shape[:2]).T
    need(weights.ndim == 2 and weights.size, "its weights are not one matrix")
    need(not node.attributes.get("transA"), "its rows are transposed")
    return weights.T if node.attributes.get("transB") else weights


def _sides(node: Node, isa: Isa) -> tuple[int, ...]:
    """The depth and the columns, with the spare channels of a convolution's blocks."""
    sides = _matrix(node).shape
    if node.op != "Conv":
        return sides
    return blocked_channels(node.reads[0], isa), blocked_channels(node.outputs[0], isa)


def _add_gemm_terms(translation: Translation, node: Node) -> None:
    result = node.outputs[0]
    slot, alpha, beta = (
        translation.slot(result),
        *(node.attributes.get(n, 1.0) for n in ("alpha", "beta")),
    )
    if alpha != 1:
        slot = translation("mul", slot, alpha)
    if node.input(2) is not None and beta != 0:
        slot = translation("fma", translation.slot(node.input(2)), beta, slot)
    translation.redefine(result, slot)


def _planar_call(region: Region, knobs: Knobs) -> Call:
    before, node, after = anchor_of(region, _OPS)
    need(not before and set(node.attributes.get("strides", [1])) == {1}, "it cannot be blocked")
    data, result = node.reads[0], node.outputs[0]
    translation = Translation(result)
    add_bias(translation, node)
    epilogue = epilogue_of(translation, after, result, only_output(region), blocked=False)
    pixels = shape_of(result)[2:]
    for shapes, access in zip(translation.shapes, epilogue.operands, strict=True):
        own = prod(max(shapes, key=sum)[-len(pixels) :])
        need(own == (prod(pixels) if access.varies else 1), "an operand spans only some pixels")
    channels, filters = _matrix(node).shape
    tile = Tile(knobs["rows"], knobs["vectors"], gcd(channels, 4))
    kernel = PlanarProduct(len(pixels) + 2, channels, filters, tile, knobs["panels"], epilogue)
    return Call(kernel, [data, lambda: kernel.pack(_matrix(node)), *translation.operands])


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if "panels" in knobs:
        return _planar_call(region, knobs)
    before, node, after = anchor_of(region, _OPS)
    isa, blocked = target.instructions, node.op == "Conv"
    data, result = (before[0] if before else node).reads[0], node.outputs[0]
    depth, columns = _sides(node, isa)
    need(depth and columns, "it cannot be blocked")
    need(len(shape_of(data)) >= 2 and not data.is_constant, "its input is not a matrix")
    translation = Translation(result)
    strides: tuple[int, ...] = ()
    if blocked:
        add_bias(translation, node)
        strides = tuple(node.attributes.get("strides", (1, 1)))
    elif node.op == "Gemm":
        _add_gemm_terms(translation, node)
    need(not before or strides == (1, 1), "it is strided")
    depthwise, more = blocked_part(before, isa)[:2] if before else (None, [])
    need(all(map(callable, more)), "its depthwise part reads other tensors")
    after, output, destination, stated = destination_of(region, after, isa.lanes)
    need(not (blocked and destination.order), "its layout is the host's")
    if blocked:
        epilogue, operands, reordered = blocked_epilogue(translation, after, result, output, isa)
    else:
        epilogue = epilogue_of(translation, after, result, output, blocked=False)
        operands, reordered = translation.operands, frozenset()
    tile = Tile(knobs["rows"], knobs["vectors"], isa.lanes)
    shape = len(shape_of(data)), depth, columns
    halves, storage = 1 + knobs["strassen"], knobs.get("storage", FLOAT32)
    kernel = Product(
        *shape, tile, knobs["block"], halves, epilogue, destination, strides, depthwise, storage
    )
    operands = [data, lambda: kernel.pack(_matrix(node)), *operands, *more, *stated]
    return Call(kernel, operands, reordered, blocked)


def _variants(region: Region, target: Target) -> list[Knobs]:
    node, isa = anchor_of(region, _OPS)[1], target.instructions
    kinds = [_packed_variants(node, isa)] if all(sides := _sides(node, isa)) else []
    if sides != _matrix(node).shape:  # Spare channels cost time, which the plain layout saves.
        kinds.append(_planar_variants(node, isa))
    return interleaved(kinds, lambda knobs: _call(region, knobs, target))


def _planar_variants(node: Node, isa: Isa) -> list[Knobs]:
    panel_floats = len(_matrix(node)) * isa.lanes
    return [
        {
            "rows": height,
            "vectors": vectors,
            "panels": min(16, 1 + _BLOCK_FLOATS // (panel_floats * vectors)),
        }
        for height, vectors in tile_shapes(isa)
    ]


def _packed_variants(node: Node, isa: Isa) -> list[Knobs]:
    depth, columns = map(int, _sides(node, isa))
    rows: int = prod(shape_of(node.outputs[0])) // _matrix(node).shape[1]
    lanes, shapes = isa.lanes, tile_shapes(isa)

    def variant(strassen: int, block: int, choice: int = 0) -> Knobs:
        def padded_size(shape: tuple[int, int]) -> int:
            tall, wide = (1 + strassen) * shape[0], (1 + strassen) * shape[1] * lanes
            return round_up(rows, tall) * round_up(columns, wide) // (1 + rows * columns // 25)

        # A broadcast to 16 lanes is dear, so there the wider tile has the first place.
        height, vectors = sorted(shapes[:: -1 if lanes == 16 else 1], key=padded_size)[choice]
        block = round_up(block, height * (1 + strassen))
        return {"rows": height, "vectors": vectors, "block": block, "strassen": strassen}

    # Each block reads all the weights, so large ones need more rows to be worth the wait.
    block = min(max(_BLOCK_FLOATS // depth, 96 if depth * columns > 100_000 else 48), 256)
    variants = [variant(0, block), variant(0, 2 * block), variant(0, block, 1)]
    if min(depth, columns) >= 192 and rows >= 96:
        halved = [variant(1, 2 * block), variant(1, block), variant(1, 2 * block, 1)]
        variants = [halved[0], variants[0], *halved[1:], variants[1]]
    storage = exact_storage(constant_weights(node), isa)
    if storage != FLOAT32 and depth * columns >= _NARROWED_WEIGHTS:
        # Widening costs a little arithmetic, which only a few rows have time to spare for.
        fewest_rows = min(map(prod, node.outputs[0].observed)) // _matrix(node).shape[1]
        variants.insert(0 if fewest_rows < 96 else 2, {**variant(0, block), "storage": storage})
    return variants


def _anchors() -> rules.Rule:
    normalized = rules.optional("BatchNormalization", DEPTHWISE)
    activations = ("Relu", "Clip", "HardSwish", "LeakyRelu")
    activated = rules.either(
        normalized,
        *(rules.op(name, normalized) for name in activations),
        *(rules.op("Mul", normalized, rules.op(name)) for name in ("Sigmoid", "HardSigmoid")),
    )
    return rules.pattern(
        rules.either(
            rules.op("MatMul", rules.anything, rules.constant),
            rules.op("Gemm", rules.anything, rules.constant),
            rules.op(
                "Conv", rules.either(rules.anything, activated), rules.constant, where=is_pointwise
            ),
        ),
        lambda region: len(region.outputs) == 1,
    )


FAMILY = Family(
    "product", with_destinations(rules.fuse(_anchors(), is_elementwise)), _variants, _call
)
