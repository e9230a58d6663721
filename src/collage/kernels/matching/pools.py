"""Reads the pools and means for which the host would leave its blocked layout."""

import numpy as np

from collage.graph.graph import Graph, Node
from collage.kernels.codegen.window import Window
from collage.kernels.family import need, shape_of
from collage.kernels.matching.blocks import blocked_channels, follows_convolution, has_proven_blocks
from collage.kernels.matching.windows import windows_of
from collage.plan.machine import Isa

POOLS = ("MaxPool", "AveragePool")


def is_mean_of_pixels(node: Node) -> bool:
    if node.op not in ("GlobalAveragePool", "ReduceMean") or len(node.reads[0].dims or ()) != 4:
        return False
    stated = node.input(1)
    axes = stated.array() if stated and stated.is_constant else node.attributes.get("axes", ())
    return node.op != "ReduceMean" or sorted(axis % 4 for axis in np.ravel(axes)) == [2, 3]


def need_blocks_in_front(graph: Graph, node: Node, isa: Isa) -> None:
    need(has_proven_blocks(node.reads[0], isa), "it cannot be blocked")
    need(follows_convolution(graph, node), "its input is not in blocks")


def need_unblocked_on_host(graph: Graph, node: Node, isa: Isa) -> None:
    """The host keeps the blocks for a pool whose channels fill them."""
    need_blocks_in_front(graph, node, isa)
    data = node.reads[0]
    is_padded = blocked_channels(data, isa) > shape_of(data)[1]
    need(is_padded or not isa.shares_blocks, "the host runs it in blocks itself")


def pool_of(node: Node) -> tuple[str, list[Window]]:
    """How it combines the pixels of its windows, and those."""
    attributes, windows = node.attributes, windows_of(node, node.attributes["kernel_shape"])
    is_same = attributes.get("auto_pad", "").startswith("SAME")
    is_usual = all(w.dilation == 1 and not (is_same and w.stride > w.taps) for w in windows)
    need(
        is_usual and not attributes.get("ceil_mode") and len(node.outputs) == 1,
        "it has a rare form",
    )
    average = "average" if attributes.get("count_include_pad") else "average_inside"
    return "max" if node.op == "MaxPool" else average, windows
