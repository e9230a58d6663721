"""ONNX Runtime's own dynamic quantisation, as an engine that has a rung and no exact variant."""

import logging
from collections.abc import Sequence
from pathlib import Path

from collage import rules
from collage.backends.backend import EngineBackend
from collage.backends.engines import border_problem, large_regions, may_leave_host
from collage.graph.graph import Node
from collage.graph.work import has_float_weights, operations
from collage.plan.candidate import Variant

# Its integer convolutions are slower than its floats.
_QUANTIZED_OPS = ("Gemm", "LSTM", "MatMul")


class OrtInt8(EngineBackend):
    distribution = "onnxruntime"
    loader = "collage.runtime.ort_int8:load"
    _is_exact = False

    def rule(self) -> rules.Rule:
        return large_regions(rules.op_predicate(may_leave_host))

    def check(self, offer: rules.Offer) -> str | None:
        nodes = offer.region.nodes
        if 2 * sum(map(operations, filter(_is_quantized, nodes))) <= sum(map(operations, nodes)):
            return "most of its work is not in products with constant weights"
        return border_problem(offer.region)

    def variants(self, offer: rules.Offer) -> Sequence[Variant]:
        return ()

    def _rungs(self, offer: rules.Offer) -> Sequence[Variant]:
        return [(("rung", "dynamic_int8"),)]

    def compile(self, model: Path, destination: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)  # It gives advice through the root logger.
        try:
            quantize_dynamic(
                *(model, destination, _QUANTIZED_OPS),
                per_channel=True,
                reduce_range=not self.target.instructions.has_dot,  # or sums would saturate
            )
        finally:
            logging.disable(logging.NOTSET)


def _is_quantized(node: Node) -> bool:
    return node.op in _QUANTIZED_OPS and has_float_weights(node)
