"""Generated pools of channels-last images."""

from collage import rules
from collage.gpu.call import Call, Family
from collage.gpu.codegen.images import Pool
from collage.gpu.families.layers import window_of
from collage.gpu.layout import channels_last, image_shape, operand
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output

POOLS = ("AveragePool", "MaxPool")


def pool_of(region: Region) -> Pool:
    node, result = region.nodes[0], only_output(region)
    need(len(node.outputs) == 1 and result.dtype == "float32", "its result is not just float32")
    shape, extent = image_shape(node.reads[0]), image_shape(result)[2:]
    window = window_of(node, node.attributes.get("kernel_shape") or shape[2:])
    mean = "mean_with_pads" if node.attributes.get("count_include_pad") else "mean"
    return Pool("max" if "Max" in node.op else mean, shape, extent, window)


def _calls(region: Region, knobs: Knobs) -> list[Call]:
    pool, data = pool_of(region), channels_last(region.nodes[0].reads[0])
    return [Call(pool, {"input": operand(data)}, {"output": channels_last(only_output(region))})]


FAMILY = Family("pool", rules.op_predicate(lambda node: node.op in POOLS), _calls)
