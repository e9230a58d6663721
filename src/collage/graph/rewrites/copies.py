"""Drops the nodes that change nothing. Exporters leave many, and they hide patterns."""

from collage.graph.graph import op_of
from collage.graph.rewrites.draft import Draft, Nodes, rename_reads


def drop_copies(draft: Draft, nodes: Nodes) -> Nodes:
    originals: dict[str, str] = {}
    for node in nodes:
        rename_reads(node, originals)
        if op_of(node) in ("Cast", "Identity"):
            source, result = draft.values[node.input[0]], draft.values[node.output[0]]
            # NumPy takes None for float64, so it is tested first.
            if source.dtype is not None and source.dtype == result.dtype:
                originals[result.name] = source.name
    return nodes
