"""OpenVINO on the CPU: offered all of the model that it computes rightly, and stretches of that."""

from pathlib import Path

import numpy as np

from collage import rules
from collage.backends.backend import EngineBackend, has_plain_tensors
from collage.graph.graph import Graph, Node, Value, is_random, subgraphs
from collage.graph.region import Region

_STRETCHES = 4
# It holds int64 in 32 bits and float64 as float32, and may compute float16 as float32.
_EXACT_TYPES = frozenset(map(np.dtype, ("float32", "int32", "int8", "uint8", "bool")))
_GIVE_SIZES = frozenset({"Shape", "Size", "NonZero", "ArgMax", "ArgMin", "TopK"})
_TAKE_INDICES = frozenset({"Gather", "GatherElements", "GatherND"})


class OpenVino(EngineBackend):
    distribution = "openvino"
    loader = "collage.runtime.openvino:load"

    def rule(self) -> rules.Rule:
        def supported(scope: Region) -> list[rules.Offer]:
            small = _small_integers(scope.graph)
            return list(rules.op_predicate(lambda node: _supports(node, small)).offers(scope))

        largest = rules.maximal(rules.Rule(supported), rules.neighbours)
        return rules.union(
            largest, rules.composite("stretch", rules.stretches(largest, _STRETCHES))
        )

    def check(self, offer: rules.Offer) -> str | None:
        region = offer.region
        if any(value.dims is None for value in region.inputs):
            return "the rank of one of its inputs is not proven"
        quantizers = (region.graph.producers.get(value.name) for value in region.inputs)
        if any(node and node.op == "DequantizeLinear" for node in quantizers):
            return "it would split a quantised op from its DequantizeLinear"
        return None if region.inputs else "it has no inputs"

    def compile(self, model: Path, destination: Path) -> None:
        import openvino

        from collage.runtime.openvino import configuration

        compiled = openvino.Core().compile_model(model, "CPU", configuration(self.target.threads))
        destination.write_bytes(compiled.export_model().getvalue())


def _supports(node: Node, small: set[Value]) -> bool:
    if "." in node.op or not has_plain_tensors(node) or is_random(node.proto):
        return False
    if any(subgraphs(node.proto)) or _skips_cast(node):
        return False
    # An index that does not fit 32 bits is out of range on the host as well.
    values = node.reads[:1] if node.op in _TAKE_INDICES else node.reads
    values = node.outputs if node.op in ("Shape", "Size") else (*values, *node.outputs)
    is_bounds = node.op == "Slice"  # Their 64-bit extremes just mean "to the end".
    return all(
        value.dtype in _EXACT_TYPES or value in small or (is_bounds and value in node.reads[1:])
        for value in values
    )


def _skips_cast(node: Node) -> bool:
    """From float to an integer or boolean it truncates or cancels casts where the host does not."""
    source, result = node.reads[0].dtype if node.reads else None, node.outputs[0].dtype
    return node.op in ("Cast", "CastLike") and source == np.float32 and result != np.float32


def _small_integers(graph: Graph) -> set[Value]:
    """The int64 values that are sizes, small constants, or worked out from those alone."""
    wide = [value for value in graph.values.values() if value.dtype == np.int64]
    small = {v for v in wide if v.is_constant and np.all(np.abs(v.array() / 2**31) < 1)}
    for node in graph.nodes:
        sources = node.reads[:1] if node.op in ("Slice", *_TAKE_INDICES) else node.reads
        if node.op in _GIVE_SIZES or all(v in small or v.dtype == np.bool_ for v in sources):
            small.update(value for value in node.outputs if value.dtype == np.int64)
    return small
