"""Finds the normalisation, or the gating, in front of a decoder's products.

A step has so little work there that starting a node takes longer than computing it.
"""

from collections.abc import Iterator, Sequence
from math import prod

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.kernels.codegen.product.front import Front
from collage.kernels.family import Operand, Operands, Unsupported, need, shape_of
from collage.kernels.matching.translate import Translation, is_row_wise

_FEW_ROWS = 8
_MOST_NODES = 16


def front_of(nodes: Sequence[Node], rows: Value) -> tuple[Front | None, Operands]:
    """For the nodes that compute a product's rows. Also gives the inputs, one of them `input`."""
    if not nodes:
        return None, {"input": rows}
    translation = Translation(prefix="front")
    translation.add(nodes)
    program, inputs, matrices = translation.program(rows), dict[str, Operand](), list[str]()
    for name, operand in translation.operands.items():
        if not isinstance(operand, Value):
            raise Unsupported("its rows are scaled by channels")
        if operand.is_constant:
            need(shape_of(operand) == shape_of(rows)[-1:], "a constant in front is not one row")
        else:
            need(operand.observed == rows.observed, "a tensor in front is not as large as its rows")
            matrices.append(name := name if matrices else "input")
        inputs[name] = operand
    need(matrices, "its input is constant")
    return Front(program, tuple(inputs), tuple(matrices)), inputs


def with_fronts(rule: rules.Rule) -> rules.Rule:
    """A rule's offers, and those for a few rows with the row-wise nodes that serve only them."""

    def offers(scope: Region) -> Iterator[rules.Offer]:
        for offer in rule.offers(scope):
            yield offer
            layer = next(n for n in offer.region.nodes if n.op in MULTIPLY_ACCUMULATE_OPS)
            rows = layer.reads[0]
            fewest = min((prod(shape[:-1]) for shape in rows.observed), default=_FEW_ROWS + 1)
            if layer.op != "Conv" and fewest <= _FEW_ROWS:
                nodes = _serving(scope, offer.region, rows)
                grown = Region.of(scope.graph, [*offer.region.indices, *(n.index for n in nodes)])
                if _is_worth_it(nodes, rows) and grown.is_convex:
                    yield rules.Offer(grown, offer.label)

    return rules.Rule(offers)


def _serving(scope: Region, layer: Region, rows: Value) -> list[Node]:
    graph, nodes, wanted, members = scope.graph, list[Node](), {rows.name}, set(layer.members)
    while len(nodes) < _MOST_NODES and (names := wanted & graph.producers.keys()):
        node = max((graph.producers[name] for name in names), key=lambda own: own.index)
        wanted.difference_update(value.name for value in node.outputs)
        is_inner = members.issuperset(graph.successors[node.index])
        is_inner &= node.index in scope.members and node.name not in graph.output_names
        # A bias or a residual is better off behind the product that it follows.
        is_sum = node.op == "Add" and any(_is_product(scope, value) for value in node.reads)
        if is_inner and not is_sum and is_row_wise(node) and not _is_read_behind(layer, node):
            nodes.insert(0, node)
            members.add(node.index)
            wanted.update(value.name for value in node.reads)
    return nodes


def _is_product(scope: Region, value: Value) -> bool:
    node = scope.graph.producers.get(value.name)
    return node is not None and node.op in MULTIPLY_ACCUMULATE_OPS


def _is_read_behind(layer: Region, node: Node) -> bool:
    behind = (own for own in layer.nodes if own.op not in MULTIPLY_ACCUMULATE_OPS)
    return any(node.outputs[0] in own.reads for own in behind)


def _is_worth_it(nodes: Sequence[Node], rows: Value) -> bool:
    """Other work on one tensor can be the epilogue of what makes it."""
    try:
        front, _ = front_of(nodes, rows)
    except Unsupported:
        return False
    return front is not None and bool(front.program.reductions or len(front.matrices) > 1)
