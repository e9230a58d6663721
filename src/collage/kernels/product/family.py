"""Offers MatMul, Gemm and pointwise Conv, with the element-wise nodes behind them."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.anchor import add_bias, anchor_of, constant_weights, fits_blocks
from collage.kernels.broadcast import blocked_operands, epilogue_of
from collage.kernels.conv.axis import windows_of
from collage.kernels.family import (
    Call,
    Family,
    Knobs,
    Operand,
    need,
    only_output,
    round_up,
    shape_of,
)
from collage.kernels.product.kernel import Depthwise, Product
from collage.kernels.tile import Tile, tile_shapes
from collage.kernels.translate import Translation, is_elementwise
from collage.plan.target import Target

_OPS = ("MatMul", "Gemm", "Conv")
_BLOCK_FLOATS = 100_000  # of packed rows, which should stay in the second-level cache


def _is_pointwise(node: Node) -> bool:
    weights = node.input(1)
    is_1x1 = weights is not None and (weights.shape or ())[2:] == (1, 1)
    unpadded = not any(node.attributes.get("pads", ()))
    return is_1x1 and unpadded and node.attributes.get("group", 1) == 1


def _is_depthwise(node: Node) -> bool:
    weights = node.input(1)
    shape = (weights and weights.shape) or ()
    return len(shape) == 4 and shape[:2] == (node.attributes.get("group", 1), 1)


def _matrix(node: Node) -> NDArray[Any]:
    """The weights as [depth][column]."""
    weights = constant_weights(node).array()
    if node.op == "Conv":
        need(_is_pointwise(node), "it is not pointwise")
        return weights[:, :, 0, 0].T
    need(weights.ndim == 2 and weights.size, "its weights are not one matrix")
    need(not node.attributes.get("transA"), "its rows are transposed")
    return weights.T if node.attributes.get("transB") else weights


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


def _depthwise(nodes: Sequence[Node], lanes: int) -> tuple[Depthwise, list[Operand]]:
    node, *activation = nodes
    need(node.op == "Conv" and _is_depthwise(node), "what precedes it is not depthwise")
    weights, windows = constant_weights(node), tuple(windows_of(node))
    need(windows[0].taps * windows[1].taps <= 49, "its depthwise filter is too large")
    translation = Translation(node.outputs[0])
    add_bias(translation, node)
    epilogue = epilogue_of(
        translation, activation, node.outputs[0], nodes[-1].outputs[0], blocked=True
    )
    need(all(map(callable, translation.operands)), "its depthwise part reads other tensors")

    def packed() -> NDArray[Any]:
        return weights.array().reshape(shape_of(weights)[0] // lanes, lanes, -1).swapaxes(1, 2)

    return Depthwise(windows, epilogue), [packed, *translation.operands]


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    before, node, after = anchor_of(region, _OPS)
    lanes, blocked = target.instructions.lanes, node.op == "Conv"
    data, result = (before[0] if before else node).reads[0], node.outputs[0]
    depth, columns = _matrix(node).shape
    need(len(shape_of(data)) >= 2 and not data.is_constant, "its input is not a matrix")
    translation, strides = Translation(result), ()
    if blocked:
        fits = fits_blocks(data, depth, target) and fits_blocks(result, columns, target)
        need(fits, "it cannot be blocked")
        add_bias(translation, node)
        strides = tuple(node.attributes.get("strides", (1, 1)))
    elif node.op == "Gemm":
        _add_gemm_terms(translation, node)
    need(not before or strides == (1, 1), "it is strided")
    depthwise, more = _depthwise(before, lanes) if before else (None, [])
    epilogue = epilogue_of(translation, after, result, only_output(region), blocked=blocked)
    paired = tuple(range(0, lanes, lanes // knobs["pairs"])) if knobs["pairs"] else ()
    tile = Tile(knobs["rows"], knobs["vectors"], lanes, paired)
    rank = len(shape_of(data))
    kernel = Product(rank, depth, columns, tile, knobs["block"], epilogue, strides, depthwise)
    return Call(
        kernel,
        [data, lambda: kernel.pack(_matrix(node)), *translation.operands, *more],
        blocked_operands(translation, epilogue, 2) | frozenset([0] * blocked),
        blocked,
    )


def _variants(region: Region, target: Target) -> list[Knobs]:
    isa = target.instructions
    depth, columns = _matrix(anchor_of(region, _OPS)[1]).shape
    # Each block reads all the weights, so large ones need more rows to be worth the wait.
    fewest = 192 if depth * columns > 100_000 else 48

    def variant(rows: int, vectors: int, pairs: int = 0, shrink: int = 1) -> Knobs:
        block = min(max(_BLOCK_FLOATS // depth, fewest), 256) // shrink
        return {"rows": rows, "vectors": vectors, "pairs": pairs, "block": round_up(block, rows)}

    shapes = sorted(tile_shapes(isa), key=lambda shape: round_up(columns, shape[1] * isa.lanes))
    variants = [variant(*shapes[0]), variant(*shapes[1]), variant(*shapes[0], shrink=3)]
    if depth >= 128 and isa.lanes == 8:  # Only there do some CPUs have adders to spare.
        variants[1:1] = [variant(4, 2, 1), variant(4, 2, 2)]
    _call(region, variants[0], target)
    return variants


def _anchors() -> rules.Rule:
    depthwise = rules.op("Conv", rules.anything, rules.constant, where=_is_depthwise)
    normalized = rules.optional("BatchNormalization", depthwise)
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
                "Conv", rules.either(rules.anything, activated), rules.constant, where=_is_pointwise
            ),
        ),
        lambda region: len(region.outputs) == 1,
    )


FAMILY = Family("product", rules.fuse(_anchors(), is_elementwise), _variants, _call)
