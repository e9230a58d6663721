"""Lets a float16 model compute in float32, as CPUs have no arithmetic for float16.

The host does that too, but narrows its results again in front of some ops, and hides the weights
behind casts. Inputs and outputs keep their types.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from collage.graph.graph import op_of, subgraphs
from collage.graph.host import replace_all
from collage.graph.rewrites.draft import Draft, Nodes
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS

_FUSED = """Attention BiasGelu EmbedLayerNormalization FastGelu FusedMatMul Gelu MultiHeadAttention
    QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization"""
_FUSED_OPS = frozenset(f"com.microsoft.{op}" for op in _FUSED.split())
_BIT_EXACT_OPS = ("BitCast", "DequantizeLinear", "QuantizeLinear")
_STATING_A_TYPE = ("dtype", "output_datatype", "value")


def widen_float16(draft: Draft, nodes: Nodes) -> Nodes:
    halves = {name for name, value in draft.values.items() if value.dtype == np.float16}
    if not any(op_of(n) in MULTIPLY_ACCUMULATE_OPS and halves & {*n.output} for n in nodes):
        return nodes
    result: Nodes = []
    wide: dict[str, str] = {}
    for node in nodes:
        if halves.isdisjoint([*node.input, *node.output]) or not _can_widen(draft, node):
            result.append(node)
            continue
        for name in (name for name in node.input if name in halves and name not in wide):
            wide[name] = f"{node.output[0]}/{name}:float32"  # A body may widen it too.
            result.append(_cast(name, wide[name], TensorProto.FLOAT))
        made = {name: f"{name}:float32" for name in node.output if name in halves}
        wide |= made
        for names in (node.input, node.output):
            replace_all(names, (wide.get(name, name) for name in names))
        result += [node, *(_cast(own, name, TensorProto.FLOAT16) for name, own in made.items())]
    return result


def _can_widen(draft: Draft, node: onnx.NodeProto) -> bool:
    """A table stays narrow, as it would only take more memory. A cast that rounds still does."""
    op, values = op_of(node), [draft.values[name] for name in (*node.input, *node.output) if name]
    return (
        ("." not in op or op in _FUSED_OPS)
        and op not in _BIT_EXACT_OPS
        and not (op == "Gather" and values[0].is_constant)
        and not (op == "Cast" and values[1].dtype == np.float16)
        and not any(subgraphs(node))
        and all(attribute.name not in _STATING_A_TYPE for attribute in node.attribute)
        and all(value.dtype is not None for value in values)
    )


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], to=to)
