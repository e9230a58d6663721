"""What the built-in engine backends offer and refuse alike."""

from collage import rules
from collage.backends.backend import has_plain_tensors
from collage.graph.graph import Node, is_random, subgraphs
from collage.graph.region import Region

_STRETCHES = 4


def large_regions(nodes: rules.Rule) -> rules.Rule:
    """Crossing to an engine is dear, so it gets only its largest regions and stretches of them."""
    largest = rules.maximal(nodes, rules.neighbours)
    return rules.union(largest, rules.composite("stretch", rules.stretches(largest, _STRETCHES)))


def may_leave_host(node: Node) -> bool:
    """Control flow, random ops and users' custom ops stay on the host."""
    is_known = node.proto.domain in ("", "ai.onnx", "com.microsoft")
    is_simple = not any(subgraphs(node.proto)) and not is_random(node.proto)
    return is_known and is_simple and has_plain_tensors(node)


def border_problem(region: Region) -> str | None:
    sources = (region.graph.producers.get(value.name) for value in region.inputs)
    if any(node and node.op == "DequantizeLinear" for node in sources):
        return "it would split a quantised op from its DequantizeLinear"
    return None if region.inputs else "it has no inputs"
