"""Pins: nodes that the user has placed."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from collage.errors import InputError, suggestion
from collage.graph.graph import Graph, Node


def pinned_nodes(
    graph: Graph, pins: Mapping[str, str], backends: Collection[str]
) -> dict[int, str]:
    """The backend of each pinned node. A glob matches a node's name, an output's name or its op."""
    placed: dict[int, str] = {}
    for glob, backend in pins.items():
        pin = f"The pin {glob}={backend}"
        if backend not in backends:
            raise InputError(f"{pin} names no backend in use. {suggestion(backend, backends)}")
        matched = [
            node
            for node in graph.nodes
            if any(name == glob or fnmatchcase(name, glob) for name in _names(node))
        ]
        if not matched:
            hint = suggestion(glob, {name for node in graph.nodes for name in _names(node)})
            raise InputError(f"{pin} matches no node's name, output or op type. {hint}")
        for node in matched:
            if placed.setdefault(node.index, backend) != backend:
                raise InputError(
                    f"{pin} matches {node.op} {node.name!r}, which another pin puts on "
                    f"{placed[node.index]}: make one of them narrower."
                )
    return placed


def _names(node: Node) -> list[str]:
    names = [node.proto.name, node.proto.op_type, node.op, *(value.name for value in node.outputs)]
    return [name for name in names if name]
