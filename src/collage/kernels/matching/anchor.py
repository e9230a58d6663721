"""What the families that are built around one convolution or product have in common."""

from collections.abc import Container, Sequence

import numpy as np

from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.family import Unsupported, need, shape_of
from collage.kernels.matching.translate import Translation


def anchor_of(region: Region, ops: Container[str]) -> tuple[Sequence[Node], Node, Sequence[Node]]:
    """The region's last node of these ops, between the nodes that feed it and the others."""
    anchors = [node for node in region.nodes if node.op in ops]
    need(anchors, "it has no op that this family computes")
    feeding = {anchors[-1].index}
    for index in reversed(region.indices):
        if index in feeding:
            feeding.update(region.graph.predecessors[index])
    before = [node for node in region.nodes if node.index in feeding][:-1]
    after = [node for node in region.nodes if node.index not in feeding]
    hidden = {value for node in before for value in node.outputs}
    need(all(hidden.isdisjoint(node.reads) for node in after), "an inner value is read twice")
    return before, anchors[-1], after


def constant_weights(node: Node) -> Value:
    weights = node.input(1)
    if weights is None or not weights.is_constant or weights.dtype != np.float32:
        raise Unsupported("its weights are not constant float32")
    return weights


def add_bias(translation: Translation, convolution: Node) -> None:
    """Make a convolution's bias the first step of its epilogue."""
    if (bias := convolution.input(2)) is not None:
        need(bias.is_constant, "its bias is not constant")
        result = convolution.outputs[0]
        column = translation.constant(bias.array().reshape(-1, *[1] * (len(shape_of(result)) - 2)))
        translation.redefine(result, translation("add", translation.slot(result), column))
