"""The axes along which a value repeats itself, as a padding mask does for each query.

A kernel reads only the first slice along them. They follow from one set of shapes, so a step
checks them in the values that it is given.
"""

from functools import lru_cache

import numpy as np

from collage.gpu.codegen.operands import View
from collage.graph.graph import Graph, Value
from collage.graph.work import Kind, kind_of
from collage.kernels.family import shape_of
from collage.runtime.gpu.schedule import repeats_along

_BY_CHANNEL = ("BatchNormalization", "DequantizeLinear", "QuantizeLinear")
_MOST_STEPS = 16  # from a mask back to what it is made of


def uniform_axes(graph: Graph, value: Value) -> tuple[int, ...]:
    """They count from the last, as broadcasting does."""
    shape = shape_of(value)
    axes = (axis for axis in range(-len(shape), 0) if shape[axis] > 1)
    return tuple(axis for axis in axes if _repeats(graph, value, axis, _MOST_STEPS))


def without_repeats(view: View, axes: tuple[int, ...]) -> View:
    strides = np.array(view.strides)
    strides[list(axes)] = 0
    return View(view.name, tuple(strides.tolist()), view.offset)


@lru_cache(maxsize=1024)
def _repeats(graph: Graph, value: Value, axis: int, steps: int) -> bool:
    if (shape := value.shape) is None:
        return False
    if len(shape) < -axis or shape[axis] == 1:
        return True
    if value.is_constant:
        return repeats_along(value.array(), axis)
    node = graph.producers.get(value.name)
    if not (node and steps) or kind_of(node) > Kind.BROADCAST or node.op in _BY_CHANNEL:
        return False
    operands = node.reads[:1] if node.op == "Expand" else node.reads
    return all(_repeats(graph, own, axis, steps - 1) for own in operands)
