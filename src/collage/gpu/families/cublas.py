"""cuBLASLt: products with their epilogues, stacks of them, and batches of computed matrices.

The knob `heuristic` is an algorithm's place in cuBLAS's own ranking.
"""

import math
from collections.abc import Sequence

from collage import rules
from collage.gpu.call import HALVES, Call, Family, storage
from collage.gpu.codegen.images import Window
from collage.gpu.families.layers import OPS, STACKS, fused_of, is_layer, with_tails
from collage.gpu.layout import operand, row_major
from collage.gpu.recipe import Recipe
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output, shape_of

_HEURISTICS = 6


def _recipe(knobs: Knobs, batch: int, sizes: Sequence[int], activation: str | None) -> Recipe:
    """Only a layer has an `activation`, be it empty."""
    config = {"dtype": storage(knobs), "tf32": knobs.get("rung") == "tf32", "batch": batch}
    config |= {"sizes": sizes, "is_layer": activation is not None, "activation": activation or ""}
    return Recipe("cublas.product", config | {"heuristic": knobs["heuristic"]})


def _layer(region: Region, knobs: Knobs) -> list[Call]:
    fused, dtype = fused_of(region), storage(knobs)
    problem = fused.problem
    need(problem.window == Window((1, 1)) and fused.layers[0].groups == 1, "it is not pointwise")
    # Its GELU is the approximation by tanh, which is off by about as much as a half's rounding.
    activations = ("", "relu", *["gelu"] * (knobs.get("rung") in HALVES))
    need(fused.activation in activations, f"cuBLAS has no exact {fused.activation}")
    sizes = problem.rows, problem.depth, problem.columns
    recipe = _recipe(knobs, problem.stack, sizes, fused.activation)
    return [Call(recipe, fused.inputs(dtype), {"output": fused.output(dtype)})]


def _batched(region: Region, knobs: Knobs) -> list[Call]:
    node, result, dtype = region.nodes[0], only_output(region), storage(knobs)
    first, second = node.inputs
    assert first and second
    left, right = shape_of(first), shape_of(second)
    need(
        result.dtype == "float32" and min(len(left), len(right)) > 1,
        "they are not float32 matrices",
    )
    batch = math.prod(right[:-2])
    need(batch == 1 or left[:-2] == right[:-2], "it broadcasts its matrices")
    sizes = math.prod(left[:-1]) // max(batch, 1), left[-1], right[-1]
    inputs = {"input": row_major(first, dtype), "weights": row_major(second, dtype)}
    return [
        Call(
            _recipe(knobs, batch, sizes, None),
            {name: operand(tensor) for name, tensor in inputs.items()},
            {"output": row_major(result, dtype)},
        )
    ]


def _variants(region: Region, rung: str) -> list[Knobs]:
    return [{"heuristic": rank} for rank in range(_HEURISTICS)]


def _is_product(node: Node) -> bool:
    return is_layer(node) and math.prod((node.reads[1].shape or ())[2:]) == 1


_RUNGS = ("tf32", *HALVES)
_COMPUTED = rules.op_predicate(
    lambda node: (
        node.op == "MatMul"
        and not (node.reads[-1].is_constant and len(node.reads[-1].shape or ()) == 2)
    )
)
FAMILIES = [
    Family("product", with_tails(*OPS, where=_is_product), _layer, _variants, _RUNGS),
    Family("stack", STACKS, _layer, _variants, _RUNGS),
    Family("batched", _COMPUTED, _batched, _variants, _RUNGS),
]
