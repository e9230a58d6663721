"""Finds how weights follow from a copy that was laid out, joined, widened or scaled.

The way back is a few standard nodes, which ONNX Runtime folds when it loads a model.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from collage.kernels.sizes import round_up

LEAST_OPSET = 7  # for Mul to broadcast

_BLOCKS = (8, 16)  # of the host's channels
_ROUNDING = 2**-21  # of a folded normalisation, and of undoing it
_NEGLIGIBLE = 1e-30

Shape = tuple[int, ...]


class Move(NamedTuple):
    op: str
    argument: Any
    axis: int = 0

    def __call__(self, x: NDArray[Any]) -> NDArray[Any]:
        match self.op:
            case "Reshape":
                return x.reshape(self.argument)
            case "Transpose":
                return x.transpose(self.argument)
        return x[(*[slice(None)] * self.axis, slice(self.argument.start, self.argument.stop))]

    def nodes(self, source: str, result: str) -> list[onnx.NodeProto]:
        if self.op in ("Transpose", "Cast"):
            name = "perm" if self.op == "Transpose" else "to"
            return [helper.make_node(self.op, [source], [result], **{name: self.argument})]
        operand = constant(numpy_helper.from_array(np.array(self.argument)), f"{result}/operand")
        axis: dict[str, Any] = {"axis": self.axis} if self.op == "Gather" else {}
        return [operand, helper.make_node(self.op, [source, *operand.output], [result], **axis)]


def constant(tensor: onnx.TensorProto, name: str) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=tensor)


def nodes_of(moves: Sequence[Move], source: str, result: str) -> Iterator[onnx.NodeProto]:
    for count, move in enumerate(moves, 1):
        made = result if count == len(moves) else f"{result}/collage{count}"
        yield from move.nodes(source, made)
        source = made


def derivation(stored: NDArray[Any], wanted: NDArray[Any]) -> list[Move]:
    """Empty if there is none. Only a scale makes it inexact."""
    types = {str(stored.dtype), str(wanted.dtype)}
    if stored.ndim != wanted.ndim or (len(types) > 1 and types != {"float16", "float32"}):
        return []
    for moves in chain(_columns(stored, wanted), _rearrangements(stored.shape, wanted.shape)):
        made = stored
        for move in moves:
            made = move(made)
        if np.array_equal(made[0], wanted[0]) and np.array_equal(made, wanted):
            cast = Move("Cast", helper.np_dtype_to_tensor_dtype(wanted.dtype))
            return moves if moves and stored.dtype == wanted.dtype else [*moves, cast]
        is_scaled = types == {"float32"} and _factors(made[:1], wanted[:1]) is not None
        if is_scaled and (factors := _factors(made, wanted)) is not None:
            return [*moves, Move("Mul", factors)]
    return []


def _columns(stored: NDArray[Any], wanted: NDArray[Any]) -> Iterator[list[Move]]:
    """Joined matrices may differ in width, so the first weight shows where one starts."""
    if stored.ndim == 2 and len(stored) == len(wanted) and stored.size > wanted.size:
        width = wanted.shape[1]
        for start in np.flatnonzero(stored[0, : 1 - width or None] == wanted[0, 0]):
            yield [Move("Gather", range(start, start + width), 1)]


def _rearrangements(stored: Shape, wanted: Shape) -> Iterator[list[Move]]:
    differing = [axis for axis in range(len(wanted)) if stored[axis] != wanted[axis]]
    if not differing:
        yield []
    elif len(differing) == 1:  # Layers of one input are joined.
        (axis,), size = differing, wanted[differing[0]]
        for start in range(0, stored[axis] - size + 1, size) if stored[axis] % size == 0 else ():
            yield [Move("Gather", range(start, start + size), axis)]
    if len(wanted) == 2 and stored == wanted[::-1]:  # Weights are tied.
        yield [Move("Transpose", (1, 0))]
    if len(wanted) == 4 and max(differing, default=0) < 2:
        crop = [Move("Gather", range(wanted[axis]), axis) for axis in differing]
        for block in (own for own in _BLOCKS if stored[0] == round_up(wanted[0], own)):
            for inner in (own for own in (block, 1) if stored[1] == round_up(wanted[1], own)):
                blocks = Move("Reshape", (stored[0] // block, stored[1] // inner, -1, inner, block))
                yield [blocks, Move("Transpose", (0, 4, 1, 3, 2)), Move("Reshape", stored), *crop]


def _factors(made: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any] | None:
    """For each filter, if it is a multiple of the one that was made."""
    if made.ndim < 2:
        return None
    own, other = (x.reshape(len(x), -1) for x in (made, wanted))
    peaks = np.arange(len(own)), np.abs(own).argmax(axis=1)
    with np.errstate(all="ignore"):
        factors = np.nan_to_num(other[peaks] / own[peaks])
        is_close = np.allclose(own * factors[:, None], other, _ROUNDING, _NEGLIGIBLE)
    return factors.reshape(-1, *[1] * (made.ndim - 1)) if is_close else None
