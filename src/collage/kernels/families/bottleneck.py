"""Offers a pointwise Conv that widens an image, perhaps a depthwise one, and a pointwise one.

They run as one pass in blocks. The knobs are those of a direct product, for the last layer, but
`block` counts rows of the image.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.product.direct import DirectOutput
from collage.kernels.codegen.product.expanded import ExpandedRows
from collage.kernels.families.tuning import core_knobs, direct_gemm, direct_tile
from collage.kernels.family import Call, Family, Knobs, Operand, need, only_output, shape_of
from collage.kernels.matching.anchor import add_bias
from collage.kernels.matching.depthwise import blocked_part, is_depthwise
from collage.kernels.matching.epilogue import blocked_epilogue
from collage.kernels.matching.product import is_pointwise, matrix_of, need_whole_images, sides_of
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.plan.machine import Isa
from collage.plan.target import Target

_CACHED_FLOATS = 100_000  # A wide image of fewer stays in the second-level cache anyway.
# Each row of pixels reads all the weights, so those must stay in that cache, and the row be long.
_MOST_WEIGHTS, _FEWEST_PIXELS = 20_000, 24


def _layers(region: Region) -> list[Sequence[Node]]:
    """Each convolution with its epilogue. A layer reads only the last value of the one before."""
    starts = [i for i, node in enumerate(region.nodes) if node.op == "Conv"]
    need(len(starts) in (2, 3) and starts[0] == 0, "it is not two or three convolutions")
    layers = [region.nodes[start:end] for start, end in pairwise([*starts, len(region)])]
    for layer, following in pairwise(layers):
        own = Region.of(region.graph, (node.index for node in layer))
        readers = region.graph.readers[following[0].reads[0].name]
        is_chained = own.outputs == following[0].reads[:1] and len(readers) == 1
        need(is_chained and len(own.inputs) == 1, "its wide layers share values with other nodes")
    return list(layers)


def _is_unstrided_pointwise(node: Node) -> bool:
    return is_pointwise(node) and set(node.attributes.get("strides", [1])) == {1}


def _pointwise(
    layer: Sequence[Node], prefix: str, isa: Isa
) -> tuple[Epilogue, dict[str, Operand], frozenset[str]]:
    (node, *after), result = layer, layer[0].outputs[0]
    need(_is_unstrided_pointwise(node), "it is not pointwise")
    need(all(sides_of(node, isa)), "it cannot be blocked")
    translation = Translation(result, prefix)
    add_bias(translation, node)
    found = blocked_epilogue(translation, after, result, layer[-1].outputs[0], isa)
    need_whole_images(translation, result)
    return found


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    (first, *middle, last), isa = _layers(region), target.instructions
    activation, inputs, blocked = _pointwise(first, "expanded", isa)
    depthwise = None
    for layer in middle:
        depthwise, operands, own = blocked_part(layer, isa)
        inputs, blocked = inputs | operands, blocked | own
    epilogue, operands, own = _pointwise(last, "operand", isa)
    (channels, depth), columns = sides_of(first[0], isa), sides_of(last[0], isa)[1]
    dividing = [vectors for vectors in range(1, 5) if depth // isa.lanes % vectors == 0]
    tile = direct_tile(depth, shape_of(first[0].outputs[0])[3], isa, dividing)
    source = ExpandedRows(channels, tile, activation, depthwise, knobs["block"])
    sink = DirectOutput(columns, epilogue)
    kernel, widths = direct_gemm(source, depth, columns, sink, knobs, isa.lanes)
    width = tile.vectors * isa.lanes
    inputs = {
        "input": first[0].reads[0],
        "expansion": matrix_of(first[0]).in_panels(FLOAT32, channels, [width] * (depth // width)),
        "weights": matrix_of(last[0]).in_panels(FLOAT32, depth, widths),
        **inputs,
        **operands,
    }
    return Call(
        kernel, inputs, {"output": only_output(region)}, blocked | own | {"input", "output"}
    )


def _variants(region: Region, target: Target) -> list[Knobs]:
    """A band's first rows are expanded again by the band above, so tall ones do the least work."""
    (_, *middle, (last, *_)), isa = _layers(region), target.instructions
    need(columns := sides_of(last, isa)[1], "it cannot be blocked")
    knobs = core_knobs("direct", FLOAT32, direct_tile(columns, shape_of(last.outputs[0])[3], isa))
    return [{**knobs, "block": rows} for rows in ((32, 14) if middle else (2,))]


def _widens(node: Node) -> bool:
    narrow, wide = node.reads[0].shape or (), node.outputs[0].shape or ()
    if not (len(wide) == 4 and _is_unstrided_pointwise(node) and wide[1] > narrow[1]):
        return False
    is_large = prod(wide[1:]) >= _CACHED_FLOATS and wide[3] >= _FEWEST_PIXELS
    return is_large and narrow[1] * wide[1] <= _MOST_WEIGHTS


_LAYERS = rules.fuse(
    rules.op_predicate(lambda node: is_pointwise(node) or is_depthwise(node)), is_elementwise
)


def _offers(scope: Region) -> Iterator[rules.Offer]:
    longest = {offer.region.first: offer.region for offer in _LAYERS.offers(scope)}

    def behind(layer: Region) -> Region | None:
        readers = scope.graph.successors[layer.indices[-1]]
        return longest.get(readers[0]) if len(readers) == 1 else None

    for layer in (own for own in longest.values() if _widens(own.nodes[0])):
        if (following := behind(layer)) and is_depthwise(following.nodes[0]):
            layer, following = layer | following, behind(following)
        if following and is_pointwise(following.nodes[0]):
            whole = layer | following
            if len(whole.outputs) == 1 and whole.is_convex:
                yield rules.Offer(whole)


FAMILY = Family("bottleneck", rules.Rule(_offers), _variants, _call)
