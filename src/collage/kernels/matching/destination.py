"""Finds the layout change behind a kernel: a Transpose, perhaps with a Reshape into heads."""

from collections.abc import Iterator, Sequence

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.abi import MAX_RANK
from collage.kernels.codegen.destination import Destination
from collage.kernels.family import need, shape_of
from collage.kernels.matching.view import permutation


def destination_of(
    result: Value, nodes: Sequence[Node], lanes: int
) -> tuple[Sequence[Node], Value, Destination, dict[str, Value]]:
    """The nodes less a final layout change, their result, the change, and its input."""
    if not nodes or nodes[-1].op != "Transpose":
        return nodes, result, Destination(), {}
    *nodes, transpose = nodes
    order, result = permutation(transpose), transpose.reads[0]
    need(0 < len(order) <= MAX_RANK, f"a tensor has no axes, or over {MAX_RANK}")
    if not nodes or nodes[-1].op != "Reshape":
        return nodes, result, Destination(order), {}
    *nodes, reshape = nodes
    need(len(reshape.inputs) == 2, "it has an old or rare form")
    (whole, stated), cut = reshape.reads, shape_of(result)
    need(cut[:-2] == shape_of(whole)[:-1] and len(cut) > 1, "its Reshape does not cut out heads")
    need(cut[-1] and cut[-1] % lanes == 0, "its heads do not fill vectors")
    destination = Destination(order, cut[-1], not reshape.attributes.get("allowzero"))
    return nodes, whole, destination, {"reshape": stated}


def with_destinations(rule: rules.Rule) -> rules.Rule:
    """A rule's offers, and each with the layout change that is its only reader."""

    def offers(scope: Region) -> Iterator[rules.Offer]:
        graph = scope.graph
        for offer in rule.offers(scope):
            yield offer
            region = offer.region
            for op in ("Reshape", "Transpose"):
                readers = graph.successors[region.indices[-1]]
                if [graph.nodes[i].op for i in readers] == [op] and readers[0] in scope.members:
                    region |= Region(graph, readers[0], 1)
            is_transposed = region != offer.region and region.nodes[-1].op == "Transpose"
            if is_transposed and len(region.outputs) == 1 and region.is_convex:
                yield rules.Offer(region, offer.label)

    return rules.Rule(offers)
