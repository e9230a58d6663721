"""Ready checks for finished regions. Each gives the reason to refuse one, or None."""

from collage.graph.graph import nested_nodes, op_of
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS


def needs_multiply_accumulate(region: Region) -> str | None:
    """For a device that is worth the trip only for convolutions and products."""
    ops = {op_of(inner) for node in region.nodes for inner in nested_nodes(node.proto)}
    return None if ops & MULTIPLY_ACCUMULATE_OPS else "it has no multiply-accumulate work"
