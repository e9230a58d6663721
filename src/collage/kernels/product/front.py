"""What a blocked pointwise convolution does to its input on the way in.

It may take every few pixels, compute a depthwise convolution, or scale each channel by a gate, as
squeeze-and-excitation layers do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from collage.kernels.broadcast import blocked_strides, strides_of
from collage.kernels.builder import Builder, Expr, any_of, choose, divide_up, dot, equal
from collage.kernels.depthwise.blocked import Depthwise
from collage.kernels.product.direct import Pixels
from collage.kernels.tile import spread

Store = Callable[[Expr, Expr], None]


@dataclass(frozen=True)
class Front:
    strides: tuple[int, ...] = (1, 1)
    depthwise: Depthwise | None = None
    is_gated: bool = False

    @property
    def operand_count(self) -> int:
        return 1 + len(self.depthwise.epilogue.operands) if self.depthwise else int(self.is_gated)

    def bind(self, b: Builder, depth: int, position: int) -> "BoundFront":
        return BoundFront(self, b, depth, position)


class BoundFront:
    """The data is the first input, and the front's own operands start at `position`."""

    def __init__(self, front: Front, b: Builder, depth: int, position: int) -> None:
        self._front, self._b, self._depth, self._position = front, b, depth, position
        self._sizes = batch, channels, *pixels = b.shape(0, 4)
        b.require(equal(channels, depth))
        if front.depthwise:
            self._depthwise = front.depthwise.bind(b, b.tensor(0), self._sizes, position)
            pixels = self._depthwise.pixels
        if front.is_gated:
            gates, *rest = b.shape(position, 4)
            b.require(
                any_of(equal(gates, 1), equal(gates, batch)), *map(equal, rest, (depth, 1, 1))
            )
            self._gate_stride = b.let(choose(equal(gates, 1), 0, depth))
        pixels = [b.let(divide_up(n, s)) for n, s in zip(pixels, front.strides, strict=True)]
        self.grid = [batch, *pixels]  # of the result

    def run(self, block: Expr, place: Sequence[Expr], count: Expr, store: Store) -> None:
        """Calls `store(i, vector)` for `count` pixels of a row, from this place in the grid."""
        b, front = self._b, self._front
        if front.depthwise:
            self._depthwise.run(block, place, count, store)
            return
        strides = blocked_strides(b, strides_of(b, self._sizes))
        pixel = [i * stride for i, stride in zip(place[1:], front.strides, strict=True)]
        source = b.tensor(0).at(dot([place[0], block * b.lanes, *pixel], strides))
        if front.is_gated:
            gates = b.tensor(self._position) + place[0] * self._gate_stride
            gate = (gates + block * b.lanes).load()
        with b.loop(count) as i:
            here = source + i * (front.strides[-1] * b.lanes)
            (here + strides[1] * b.lanes).prefetch()
            store(i, here.load() * gate if front.is_gated else here.load())

    def scratch_floats(self, span: int) -> int:
        lanes = self._b.lanes
        return 0 if self._front == Front() else self._depth // lanes * spread(span * lanes)

    @contextmanager
    def pixels(self, block: Expr, first: Expr, end: Expr, span: int) -> Iterator[Pixels]:
        """What it computes goes through scratch memory. A bare input is read where it lies."""
        b, lanes, (batch, height, width) = self._b, self._b.lanes, self.grid
        plane, pitch = b.let(height * width), spread(span * lanes)
        if is_staged := self.scratch_floats(span):
            with (
                b.unless_scratch_holds(block),
                b.loop(self._depth // lanes) as turn,
                b.runs(first, end, self.grid) as (place, before, count),
            ):
                row = b.scratch.at(turn * pitch + before * lanes)
                self.run(turn, place, count, lambda i, vector: (row + i * lanes).store(vector))
        with b.runs(first, end, [batch, plane]) as ((image, pixel), before, count):
            if is_staged:
                yield Pixels(image, pixel, count, b.scratch.at(before * lanes), lanes, pitch)
            else:
                start = b.tensor(0).at(image * self._depth * plane + pixel * lanes)
                yield Pixels(image, pixel, count, start, lanes, b.let(plane * lanes), is_far=True)
