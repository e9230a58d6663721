"""Views of images in the host's blocked layout: they cut and join channels, and repeat pixels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from collage.graph.graph import Graph, Node, Value
from collage.kernels.codegen.view import AxisSlice, Piece, View
from collage.kernels.family import Operand, need, shape_of
from collage.kernels.matching.blocks import has_proven_blocks
from collage.kernels.matching.view import moves, view_of
from collage.plan.machine import Isa


def in_blocks(view: View, inputs: Mapping[str, Operand], isa: Isa) -> View:
    """Each piece then states its channels, as a kernel sees only whole blocks."""
    need(view.axis == 1 or not view.pieces[1:], "it does not join channels")
    pieces = [_in_blocks(piece, inputs[piece.name], isa) for piece in view.pieces]
    edges = [piece.slices[1].start for piece in pieces] + [p.slices[1].end for p in pieces[:-1]]
    return View(tuple(pieces), 1, cuts_blocks=any(edge % isa.lanes for edge in edges))


def _in_blocks(piece: Piece, tensor: Operand, isa: Isa) -> Piece:
    assert isinstance(tensor, Value)
    need(has_proven_blocks(tensor, isa), "it cannot be blocked")
    images, channels, rows, columns = piece.slices
    kept = range(shape_of(tensor)[1])[channels.start : channels.end]
    whole = [AxisSlice(0), AxisSlice(1, channels.start, channels.end)]
    whole += [AxisSlice(2, repeat=rows.repeat), AxisSlice(3, repeat=columns.repeat)]
    is_plain = list(piece.slices) == whole and columns.repeat.bit_count() == 1
    need(is_plain and kept, "it moves more than channels and repeated pixels")
    return replace(piece, slices=(images, AxisSlice(1, kept.start, kept.stop), rows, columns))


def blocked_pieces(
    nodes: Sequence[Node], value: Value, isa: Isa
) -> tuple[View, dict[str, Operand]]:
    """What `joined` has matched, or a bare image, as a view with pieces that start at blocks."""
    view, pieces = view_of("input", value, {node.name: node for node in nodes})
    view = in_blocks(view, pieces, isa)
    are_aligned = not any(piece.slices[1].start % isa.lanes for piece in view.pieces)
    need(are_aligned and all(map(moves, nodes)), "its Concat does not join whole blocks")
    need(not any(piece.is_constant for piece in pieces.values()), "its input is constant")
    return view, {**pieces}


def joined_blocks(nodes: Sequence[Node], value: Value, isa: Isa) -> tuple[View, dict[str, Operand]]:
    """Likewise, where they end at blocks too."""
    view, pieces = blocked_pieces(nodes, value, isa)
    is_whole = shape_of(value)[1] % isa.lanes == 0 and not view.cuts_blocks
    need(is_whole, "its Concat does not join whole blocks")
    return view, pieces


def joined(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
    """A pattern: a Concat, with the moves in front that serve only it."""
    node = graph.producers.get(value.name) if value else None
    if node is not None and node.op == "Concat" and moves(node):
        before = (graph.nodes[index] for index in graph.predecessors[node.index])
        own = (n for n in before if n.op in ("Resize", "Slice") and moves(n))
        yield frozenset(
            {node.index, *(n.index for n in own if graph.successors[n.index] == [node.index])}
        )
