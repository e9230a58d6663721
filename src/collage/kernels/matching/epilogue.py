"""Finishes a translation as an epilogue, in the plain layout or in the host's blocked one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Node, Value
from collage.kernels.codegen.epilogue import Access, Epilogue
from collage.kernels.family import Constant, Operand, need, shape_of
from collage.kernels.matching.blocks import blocked_channels
from collage.kernels.matching.translate import Translation
from collage.plan.machine import Isa
from collage.plan.plan import Shape


def accesses(translation: Translation, result: Shape, axis: int) -> tuple[Access, ...]:
    """For a result of this shape, whose vectors follow `axis`."""
    rank = len(result)
    need(all(len(shapes[0]) <= rank for shapes in translation.shapes), "an operand adds axes")

    def varies(operand: Operand, shapes: Sequence[Shape]) -> bool:
        if result[axis] == 1 and isinstance(operand, Value):
            # The samples cannot tell. An open size most likely grows with the result's.
            dims = operand.dims or (None,) * len(shapes[0])
            return ((1,) * (rank - len(dims)) + dims)[axis] != 1
        return any(((1,) * (rank - len(shape)) + shape)[axis] != 1 for shape in shapes)

    def access(name: str, operand: Operand, shapes: Sequence[Shape]) -> Access:
        dims = (operand.dims or ()) if isinstance(operand, Value) else shapes[0]
        flat = tuple(axis for axis, size in enumerate(dims) if size == 1)
        is_varying = rank > 0 and varies(operand, shapes)
        return Access(name, len(shapes[0]), is_varying, result in shapes, flat_axes=flat)

    operands = zip(translation.operands.items(), translation.shapes, strict=True)
    return tuple(access(name, operand, shapes) for (name, operand), shapes in operands)


def epilogue_of(
    translation: Translation,
    nodes: Iterable[Node],
    accumulator: Value,
    result: Value,
    *,
    blocked: bool = False,
) -> Epilogue:
    """For the nodes between `accumulator` and `result`. Its inputs are `translation.operands`."""
    translation.add(nodes)
    need(result.observed == accumulator.observed, "what follows it changes its shape")
    program = translation.program(result)
    need(not program.reductions, "what follows it is not element-wise")
    operands = accesses(translation, shape_of(accumulator), 1 if blocked else -1)
    return Epilogue(program, operands, blocked)


def blocked_epilogue(
    translation: Translation, nodes: Iterable[Node], accumulator: Value, result: Value, isa: Isa
) -> tuple[Epilogue, dict[str, Operand], frozenset[str]]:
    """Likewise in the blocked layout. Also gives its inputs, and names those that are blocked."""
    channels = blocked_channels(accumulator, isa)
    need(channels, "it cannot be blocked")
    translation.add(nodes)
    if is_padded := channels > (own := shape_of(accumulator)[1]):
        is_real = translation.constant(np.ones((own, 1, 1)))
        translation.redefine(
            result, translation("if_positive", is_real, translation.slot(result), 0.0)
        )
    epilogue = epilogue_of(translation, (), accumulator, result, blocked=True)
    inputs, blocked = dict(translation.operands), set()
    operands = {access.name: access for access in epilogue.operands}
    for name, operand in translation.operands.items():
        if not operands[name].varies:
            continue
        if isinstance(operand, Constant):
            inputs[name] = Constant(partial(_padded, operand, channels))
            continue
        assert isinstance(operand, Value)
        need(operand.dtype == np.float32, "an operand cannot be blocked")
        is_per_channel = (operand.dims or ())[-2:] == (1, 1)
        if is_per_channel and is_padded and operand.is_constant:
            inputs[name] = Constant(partial(_padded, operand, channels))
        elif is_padded or not is_per_channel:
            need(blocked_channels(operand, isa) == channels, "an operand cannot be blocked")
            blocked.add(name)
        else:
            operands[name] = replace(operands[name], is_one_pixel=True)
    return replace(epilogue, operands=tuple(operands.values())), inputs, frozenset(blocked)


def _padded(constant: Constant | Value, channels: int) -> NDArray[Any]:
    array = constant.array()
    return np.pad(
        array, [(0, 0)] * (array.ndim - 3) + [(0, channels - array.shape[-3]), (0, 0), (0, 0)]
    )
