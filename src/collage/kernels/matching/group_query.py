"""Reads ONNX Runtime's `GroupQueryAttention`, which onnxruntime-genai's models use."""

import numpy as np

from collage.graph.graph import Graph, Node
from collage.graph.region import Region
from collage.kernels.codegen.attention import Factor
from collage.kernels.codegen.cache.heads import CachedHeads, Rotary
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.strided import Cut, Move, Part, Transposed
from collage.kernels.family import Operand, need, shape_of
from collage.kernels.matching.cached import Match
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.translate import Translation

GROUP_QUERY = "com.microsoft.GroupQueryAttention"

_INPUTS = "queries keys values past_keys past_values lengths total cos sin"
_READ = {"num_heads", "kv_num_heads", "scale", "do_rotary"}
_IDLE = {  # For the other attributes, it is 0.
    "local_window_size": (-1,),
    "smooth_softmax": (-1, 0),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
}


def with_casts(graph: Graph, node: Node) -> Region:
    """With the casts from and to caches in float16, if all four have one."""
    pasts = [graph.producers.get(value.name) for value in node.inputs[3:5] if value]
    readers = [graph.nodes[i] for value in node.outputs[1:] for i in graph.readers[value.name]]
    casts = [own for own in (*pasts, *readers) if own and own.op == "Cast"]
    region = Region.of(graph, [own.index for own in (node, *casts)])
    halves = [value for value in (*region.inputs, *region.outputs) if value.dtype == np.float16]
    is_narrow = len(casts) == len(halves) == 4 and len(region.outputs) == 3
    return region if is_narrow else Region(graph, node.index, 1)


def group_query_of(region: Region, node: Node) -> Match:
    names, casts = _INPUTS.split(), [own for own in region.nodes if own is not node]
    need(not casts or region == with_casts(region.graph, node), "it has further nodes")
    stored = {cast.outputs[0]: cast.reads[0] for cast in casts}
    stored |= {cast.reads[0]: cast.outputs[0] for cast in casts}
    given = {name: value for name, value in zip(names, node.inputs, strict=False) if value}
    unread = {name: x for name, x in node.attributes.items() if name not in _READ}
    need(all(x in _IDLE.get(name, (0,)) for name, x in unread.items()), "it has a rare form")
    need(len(node.outputs) == 3 and not any(node.inputs[len(names) :]), "it has a rare form")
    need({"past_keys", "past_values"} <= given.keys(), "it has no cache")
    need(all(value.dtype == np.float32 for value in node.outputs), "it is not float32")
    count, groups = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    size, rotary = shape_of(given["past_keys"])[3], None
    if node.attributes.get("do_rotary"):
        rotary = Rotary(shape_of(given["cos"])[1], is_tabled=True)
    inputs: dict[str, Operand] = {name: stored.get(x, x) for name, x in given.items()}
    factors, first = [], 0
    for side, own in zip(names, (count, groups, groups), strict=False):
        moves: tuple[Move, ...] = Cut((own, size)), Transposed((0, 2, 1, 3))
        if "keys" not in given:  # The three lie side by side.
            moves = Part(2, (count + 2 * groups) * size, first, own * size), *moves
        factors.append(Factor(side if side in given else "queries", 3, moves))
        first += own * size
    heads = CachedHeads(
        *(factors[0], factors[1], factors[2], count, groups, size, size, "buffer", rotary),
        *(node.attributes.get("scale") or size**-0.5, _no_scoring(node), "", False, "merged"),
    )
    results = (stored.get(value, value) for value in node.outputs)
    outputs = dict(zip(("output", "present_keys", "present_values"), results, strict=True))
    return Match(region, heads, inputs, outputs)


def _no_scoring(node: Node) -> Epilogue:
    return epilogue_of(Translation(result := node.outputs[0]), (), result, result)
