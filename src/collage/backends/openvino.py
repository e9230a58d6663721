"""OpenVINO on the CPU: offered all of the model that it computes rightly, and stretches of that."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from collage import rules
from collage.backends.backend import EngineBackend, has_plain_tensors
from collage.backends.engines import border_problem, large_regions
from collage.graph.graph import Graph, Node, Value, is_random
from collage.graph.region import Region
from collage.plan.candidate import Variant
from collage.plan.machine import features

# Ops are listed, not barred: it ignores attributes that it does not know, and many rarer ops are
# wrong at their edges (a ReduceMax of -inf, a Mod by inf, the rounding of QuantizeLinear).
_MOVING = """And Cast CastLike Concat ConstantOfShape DepthToSpace DequantizeLinear Equal Expand
    Flatten Gather GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual NonZero
    Not Or Pad Reshape ScatterElements ScatterND Shape Size Slice SpaceToDepth Split Squeeze Tile
    Transpose Trilu Unsqueeze Where Xor"""
_COMPUTING = """Abs Acos Acosh Add ArgMax ArgMin Asin Asinh Atan Atanh AveragePool
    BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos Cosh CumSum Div Dropout Einsum Elu Erf
    Exp Floor Gelu Gemm GlobalAveragePool GlobalMaxPool GroupNormalization GRU HardSigmoid HardSwish
    InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Log LogSoftmax LRN LSTM MatMul
    Max MaxPool Mean Min Mish Mul Neg Pow PRelu Range Reciprocal ReduceL1 ReduceL2 ReduceMean
    ReduceProd ReduceSum ReduceSumSquare Relu Resize RMSNormalization RNN Round Selu Sigmoid Sign
    Sin Sinh Softmax Softplus Softsign Sqrt Sub Sum Tan Tanh TopK"""
# It holds int64 in 32 bits and float64 as float32, and may compute float16 as float32. It works on
# other integers as floats, which round and saturate, so it may only move and compare those.
_COMPUTED_TYPES = frozenset(map(np.dtype, ("float32", "bool")))
_MOVED_TYPES = _COMPUTED_TYPES | frozenset(map(np.dtype, ("int32", "int8", "uint8")))
_EXACT_TYPES = dict.fromkeys(_MOVING.split(), _MOVED_TYPES) | dict.fromkeys(
    _COMPUTING.split(), _COMPUTED_TYPES
)
_EXACT_IN_FLOAT = 2**24
_GIVE_SIZES = frozenset({"Shape", "Size", "NonZero", "ArgMax", "ArgMin", "TopK"})
_TAKE_INDICES = frozenset({"Gather", "GatherElements", "GatherND"})
_RESIZE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
# It recognises GELU, HardSwish and their like by constants that may be up to 2.3% off these.
_CURVE_CONSTANTS = (0.044715, math.sqrt(2 / math.pi), math.sqrt(2), math.sqrt(0.5), 1 / 6)
_NEAR, _SAME = 0.025, 1e-5


class OpenVino(EngineBackend):
    distribution = "openvino"
    loader = "collage.runtime.openvino:load"
    _precision = "f32"

    def rule(self) -> rules.Rule:
        def supported(scope: Region) -> list[rules.Offer]:
            small = _small_integers(scope.graph)
            return list(rules.op_predicate(lambda node: _supports(node, small)).offers(scope))

        return large_regions(rules.Rule(supported))

    def check(self, offer: rules.Offer) -> str | None:
        region = offer.region
        if any(value.dims is None for value in region.inputs):
            return "the rank of one of its inputs is not proven"
        return border_problem(region)

    def _rungs(self, offer: rules.Offer) -> Sequence[Variant]:
        is_here = self.target.is_this_machine and "avx512_bf16" in features()
        return [(("rung", "bfloat16"),)] if is_here or self.target.isa == "amx" else []

    def _at_rung(self, rung: str) -> EngineBackend:
        return _InBfloat16(self.spec, self.target) if rung else self

    def compile(self, model: Path, destination: Path) -> None:
        import openvino

        from collage.backends.openvino_guard import add_guard
        from collage.runtime.openvino import configuration

        core = openvino.Core()
        network = core.read_model(model)
        _replace_is_inf(network)
        add_guard(network)
        settings = configuration(self.target.threads, self._precision)
        destination.write_bytes(
            core.compile_model(network, "CPU", settings).export_model().getvalue()
        )


class _InBfloat16(OpenVino):
    loader = "collage.runtime.openvino:load_bfloat16"
    _precision = "bf16"


def _replace_is_inf(network: Any) -> None:
    """In a fused loop its IsInf spoils the input for other readers, on some loads only."""
    from openvino import opset13 as ops

    for node in network.get_ordered_ops():
        if node.get_type_name() == "IsInf":
            x, wanted = node.input_value(0), node.get_attributes()
            above, below = (
                ops.equal(x, ops.constant(value if wanted[key] else np.nan, x.get_element_type()))
                for key, value in (("detect_positive", np.inf), ("detect_negative", -np.inf))
            )
            node.output(0).replace(ops.logical_or(above, below).output(0))


def _supports(node: Node, small: set[Value]) -> bool:
    if node.op not in _EXACT_TYPES or not has_plain_tensors(node) or is_random(node.proto):
        return False
    if _DEPARTS.get(node.op, lambda _: False)(node):
        return False
    # An index that does not fit 32 bits is out of range on the host as well, and the 64-bit
    # extremes among a Slice's bounds just mean "to the end".
    sources = () if node.op in ("Shape", "Size") else _data(node)
    types = _EXACT_TYPES[node.op]
    return all(value.dtype in types or value in small for value in (*sources, *node.outputs))


def _data(node: Node) -> tuple[Value, ...]:
    """What a node reads, less its indices."""
    return node.reads[:1] if node.op in ("Slice", *_TAKE_INDICES) else node.reads


def _small_integers(graph: Graph) -> set[Value]:
    """The integers that are sizes, small constants, or worked out from those alone."""
    wide = {value for value in graph.values.values() if value.dtype in (np.int32, np.int64)}
    small = {v for v in wide if v.is_constant and np.all(np.abs(v.array() / _EXACT_IN_FLOAT) < 1)}
    for node in graph.nodes:
        if node.op in _GIVE_SIZES:
            small.update(wide.intersection(node.outputs[-1:]))  # TopK's first are its values.
        elif node.op in _EXACT_TYPES and all(v in small or v.dtype == bool for v in _data(node)):
            small.update(wide.intersection(node.outputs))
    return small


def _casts_a_float(node: Node) -> bool:
    """To an integer or boolean it truncates or cancels casts where the host does not."""
    return node.reads[0].dtype == np.float32 and node.outputs[0].dtype != np.float32


def _pools_oddly(node: Node) -> bool:
    """It keeps a last window that starts in the padding, and pads dilated windows otherwise."""
    attributes = node.attributes
    overshoot = max(attributes.get("strides", [1])) + max(attributes.get("pads", [0]))
    may_overhang = attributes.get("ceil_mode") and overshoot > min(attributes["kernel_shape"])
    return bool(may_overhang) or max(attributes.get("dilations", [1])) > 1


def _resizes_oddly(node: Node) -> bool:
    attributes = node.attributes
    return (
        attributes.get("mode") == "cubic"
        or bool(attributes.get("antialias"))
        or attributes.get("coordinate_transformation_mode", "half_pixel") not in _RESIZE_COORDINATES
        or (attributes.get("mode", "nearest") == "nearest" and _may_pick_other_pixels(node))
    )


def _may_pick_other_pixels(resize: Node) -> bool:
    """It rounds coordinates otherwise. At fixed sizes, the check on the samples shows that."""
    before, after = resize.reads[0].dims or (), resize.outputs[0].dims or ()
    scales = resize.input(1 if resize.opset < 11 else 2)
    factors = scales.array().tolist() if scales and scales.is_constant else []
    aligns = resize.attributes.get("coordinate_transformation_mode") == "align_corners"
    exact = [f == 1 or (f > 1 and math.log2(f).is_integer() and not aligns) for f in factors]
    if len(exact) != len(before) or "axes" in resize.attributes:
        exact = [bool(exact) and all(exact)] * len(before)
    fixed = [isinstance(a, int) and isinstance(b, int) for a, b in zip(before, after, strict=False)]
    return not (fixed and all(map(operator.or_, exact, fixed)))


def _nears_a_curve(node: Node) -> bool:
    """Whether a factor would be taken for a well-known curve's, and is not that."""
    constants = (v for v in node.reads if v.is_constant and v.dtype == np.float32)
    factors = [v.array().item() for v in constants if math.prod(v.static_shape or ()) == 1]
    return any(_SAME < abs(f / known - 1) < _NEAR for f in factors for known in _CURVE_CONSTANTS)


# Forms of the listed ops in which it departs from the host.
_DEPARTS: Mapping[str, Callable[[Node], bool]] = {
    "AveragePool": _pools_oddly,
    "Cast": _casts_a_float,
    "CastLike": _casts_a_float,
    "Div": _nears_a_curve,
    "LSTM": lambda node: node.input(7) is not None,  # peepholes
    "MaxPool": _pools_oddly,
    "Mul": _nears_a_curve,
    "Resize": _resizes_oddly,
    "SpaceToDepth": lambda node: node.attributes.get("mode") == "CRD",
}
