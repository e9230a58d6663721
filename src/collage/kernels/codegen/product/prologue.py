"""What a blocked pointwise convolution does to its input on the way in.

It may take every few pixels, compute a depthwise convolution, scale each channel by a gate as
squeeze-and-excitation layers do, or read the pieces of a Concat that is never stored. It may also
normalise and activate, as DenseNet and ResNet v2 do in front of their layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.depthwise import Depthwise
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import (
    Expr,
    any_of,
    blocked_strides,
    choose,
    divide_up,
    dot,
    equal,
    strides_of,
)
from collage.kernels.codegen.view import BoundView, View

Store = Callable[[Expr, Expr], None]


@dataclass(frozen=True)
class Prologue:
    strides: tuple[int, ...] = (1, 1)
    depthwise: Depthwise | None = None
    is_gated: bool = False
    view: View | None = None
    activation: Epilogue | None = None  # whose operands are the same for all pixels

    def bind(self, b: Builder, depth: int) -> "BoundPrologue":
        return BoundPrologue(self, b, depth)


class BoundPrologue:
    """It reads the tensors `input` and `gate`, or a view's pieces."""

    def __init__(self, prologue: Prologue, b: Builder, depth: int) -> None:
        self._prologue, self._b = prologue, b
        self._view = BoundView(b, prologue.view) if prologue.view else None
        self._sizes = self._view.sizes if self._view else b.shape("input", 4)
        batch, channels, *pixels = self._sizes
        b.require(equal(channels, depth))
        self._activation = prologue.activation and prologue.activation.bind(b, self._sizes)
        if prologue.depthwise:
            self._depthwise = prologue.depthwise.bind(b, self._sizes)
            pixels = self._depthwise.pixels
        if prologue.is_gated:
            gates, *rest = b.shape("gate", 4)
            b.require(
                any_of(equal(gates, 1), equal(gates, batch)), *map(equal, rest, (depth, 1, 1))
            )
            self._gate_stride = b.let(choose(equal(gates, 1), 0, depth))
        pixels = [b.let(divide_up(n, s)) for n, s in zip(pixels, prologue.strides, strict=True)]
        self.grid = [batch, *pixels]  # of the result

    def run(self, block: Expr, place: Sequence[Expr], count: Expr, store: Store) -> None:
        """Calls `store(i, vector)` for `count` pixels of a row, from this place in the grid."""
        if not (activation := self._activation):
            self._read(block, place, count, store)
            return
        operands = activation.rows([0, block * self._b.lanes, 0, 0])
        self._read(block, place, count, lambda i, x: store(i, activation.apply(x, operands, 0)))

    def _read(self, block: Expr, place: Sequence[Expr], count: Expr, store: Store) -> None:
        b, prologue = self._b, self._prologue
        if prologue.depthwise:
            self._depthwise.run(block, place, count, store, fetches_next_block=True)
            return
        if self._view:
            read = self._view.blocked_reader([place[0], block * b.lanes, place[1]])
            with b.loop(count) as i:
                store(i, read(place[2] + i))
            return
        strides = blocked_strides(b, strides_of(b, self._sizes))
        pixel = [i * stride for i, stride in zip(place[1:], prologue.strides, strict=True)]
        source = b.tensor("input").at(dot([place[0], block * b.lanes, *pixel], strides))
        if prologue.is_gated:
            gates = b.tensor("gate") + place[0] * self._gate_stride
            gate = (gates + block * b.lanes).load()
        with b.loop(count) as i:
            here = source + i * (prologue.strides[-1] * b.lanes)
            (here + strides[1] * b.lanes).prefetch()
            store(i, here.load() * gate if prologue.is_gated else here.load())
