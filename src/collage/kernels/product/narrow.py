"""Weights in 16 bits, where that loses nothing.

Many networks are trained or published in 16 bits, and only widened for export. Stored as they were,
their weights cross the memory bus in half the time. The arithmetic stays in float32.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Value
from collage.kernels.builder import Builder, Expr, Pointer
from collage.kernels.tir import tirx
from collage.kernels.vector import from_bits, integers
from collage.plan.machine import Isa

FLOAT32, BFLOAT16, FLOAT16 = "float32", "bfloat16", "float16"

# Many regions share one tensor of weights, and each would read it whole.
_narrowest: WeakKeyDictionary[Value, str] = WeakKeyDictionary()


def narrowed(weights: NDArray[np.float32], storage: str) -> NDArray[Any]:
    if storage == FLOAT32:
        return weights
    if storage == BFLOAT16:
        return (weights.view(np.uint32) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return weights.astype(np.float16).view(np.uint16)


def exact_storage(weights: Value, isa: Isa) -> str:
    """The narrowest type that holds every weight, and that the target widens quickly."""
    if weights not in _narrowest:
        flat = weights.array().ravel()
        parts = np.array_split(flat, 1 + len(flat) // 50_000)  # The first one usually settles it.
        exact = (s for s in (BFLOAT16, FLOAT16) if all(_holds(s, part) for part in parts))
        _narrowest[weights] = next(exact, FLOAT32)
    return FLOAT32 if (_narrowest[weights], isa.name) == (FLOAT16, "sse4") else _narrowest[weights]


def _holds(storage: str, weights: NDArray[np.float32]) -> bool:
    if storage == BFLOAT16:
        return not (weights.view(np.uint32) & 0xFFFF).any()
    return np.array_equal(narrowed(weights, storage).view(np.float16), weights)


@dataclass(frozen=True, eq=False)
class _Widening(Pointer):
    storage: str = BFLOAT16

    def load(self, mask: Expr = None, lanes: int = 0) -> Expr:
        b, bits = self.builder, super().load(mask, lanes)
        if self.storage == BFLOAT16:
            return from_bits(b, tirx.Cast(f"int32x{b.lanes}", bits) << integers(b, 16))
        return b.let(tirx.Cast(f"float32x{b.lanes}", tirx.reinterpret(f"float16x{b.lanes}", bits)))


def stored_weights(b: Builder, position: int, storage: str) -> Pointer:
    """An input of any storage, whose loads give float32."""
    if storage == FLOAT32:
        return b.tensor(position)
    return _Widening(b, b.tensor(position, "uint16").buffer, "uint16", storage=storage)
