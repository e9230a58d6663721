"""Reads a depthwise convolution, which is a kernel of its own or a pointwise one's prologue."""

from collections.abc import Sequence
from math import prod

from collage import rules
from collage.graph.graph import Node
from collage.kernels.codegen.depthwise import Depthwise, strip_for
from collage.kernels.codegen.gemm.packer import Gather, along, sums_of
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.family import Operand, need, shape_of
from collage.kernels.matching.anchor import add_bias, constant_weights
from collage.kernels.matching.blocks import blocked_channels
from collage.kernels.matching.epilogue import blocked_epilogue
from collage.kernels.matching.translate import Translation
from collage.kernels.matching.weights import Matrix
from collage.kernels.matching.windows import windows_of
from collage.plan.machine import Isa

MOST_TAPS = 64  # that are unrolled


def is_depthwise(node: Node) -> bool:
    weights = node.input(1)
    channels = ((weights and weights.shape) or ())[1:2]
    return node.op == "Conv" and channels == (1,) and node.attributes.get("group", 1) > 1


def blocked_part(
    nodes: Sequence[Node], isa: Isa
) -> tuple[Depthwise, dict[str, Operand], frozenset[str]]:
    """A 2-D one with what follows it, its inputs besides `input`, and which are blocked."""
    node, *after = nodes
    need(is_depthwise(node), "it is not depthwise")
    weights = Matrix(constant_weights(node), 1, 0)
    filters, _, *taps = shape_of(weights.value)
    channels = blocked_channels(node.reads[0], isa)
    need(channels and filters == node.attributes["group"], "it cannot be blocked")
    need(prod(taps) <= MOST_TAPS, "its depthwise filter is too large")
    translation = Translation(node.outputs[0], prefix="depthwise")
    add_bias(translation, node)
    results = node.outputs[0], nodes[-1].outputs[0]
    epilogue, inputs, blocked = blocked_epilogue(translation, after, *results, isa)

    def gather() -> Gather:
        places = sums_of(*(along(axis, 4, range(count)) for axis, count in enumerate(taps, 2)))
        return Gather(places, weights.columns(range(channels)), isa.lanes)

    inputs = {"filters": weights.packed(FLOAT32, gather), **inputs}
    strip = strip_for(shape_of(node.outputs[0])[3])
    return Depthwise(tuple(windows_of(node, taps)), epilogue, strip), inputs, blocked


DEPTHWISE = rules.op("Conv", rules.anything, rules.constant, where=is_depthwise)
