"""Reads a convolution with its epilogue as one whose vectors follow the pixels."""

from collage.graph.region import Region
from collage.kernels.codegen.conv.planar import PlanarConv
from collage.kernels.family import Call, Constant, need, only_output, shape_of
from collage.kernels.matching.anchor import add_bias, anchor_of, constant_weights
from collage.kernels.matching.depthwise import MOST_TAPS
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.translate import Translation
from collage.kernels.matching.windows import windows_of


def planar_call(region: Region) -> Call:
    before, node, after = anchor_of(region, ("Conv",))
    need(not before, "it starts with an activation")
    weights, output = constant_weights(node), only_output(region)
    filters, channels, *taps = shape_of(weights)
    need(0 < len(taps) <= 3 and all(taps), "it has over three spatial axes, or is empty")
    need(taps[-1] <= MOST_TAPS, "its filter is too large")
    translation = Translation(node.outputs[0])
    add_bias(translation, node)
    epilogue = epilogue_of(translation, after, node.outputs[0], output)
    windows, groups = tuple(windows_of(node, taps)), node.attributes.get("group", 1)
    return Call(
        PlanarConv(windows, groups, channels, filters, epilogue),
        {"input": node.reads[0], "filters": Constant(weights.array), **translation.operands},
        {"output": output},
    )
