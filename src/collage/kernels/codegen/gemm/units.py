"""The two kinds of hardware that multiply a tile: vector registers, and AMX's matrix registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import gcd
from typing import ClassVar

from collage.kernels.codegen.builder import Builder, Expr, Pointer, index, negated
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import broadcast
from collage.kernels.sizes import ceil_div
from collage.plan.machine import Isa

_UNROLLED = 4  # steps, with 32 registers: over more, LLVM loads so far ahead that it spills
_CHAINS = 8  # of sums that do not wait for each other, to keep the multipliers busy


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers while the depth passes."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class TileProduct:
    """One call of a micro-kernel. The depth passes in iterations of `steps` words."""

    tile: Tile
    left: Pointer  # the first row's first word
    strides: tuple[Expr, Expr, int]  # from there to the next row, iteration and step
    panel: Pointer
    iterations: Expr
    steps: int
    sums: Pointer
    sums_stride: Expr
    is_first: Expr  # Unless this holds or is None, the product is added to the sums.
    prefetch: Callable[[Expr], None]  # in each iteration
    streams: int = 1  # parts of the depth that are read side by side


@dataclass(frozen=True)
class VectorUnit:
    """Each step broadcasts one word of each row, and multiplies it into one line of the panel."""

    # (b, a row's word in every lane, weights, sums) -> sums
    multiply_add: Callable[[Builder, Expr, Expr, Expr], Expr] = field(repr=False)
    temporaries: int = 0  # registers that it needs

    row_step: ClassVar[int] = 1
    depth_step: ClassVar[int] = 1
    parts: ClassVar[int] = 1

    def tiles(self, isa: Isa) -> list[Tile]:
        """Those that fill the registers."""
        shapes = [(6, 2), (4, 3)] if isa.registers < 32 else [(12, 2), (6, 4)]
        return [Tile(rows - self.temporaries, vectors) for rows, vectors in shapes]

    def start(self, b: Builder) -> None:
        pass

    def multiply(self, b: Builder, work: TileProduct) -> None:
        tile, lanes, steps = work.tile, b.lanes, work.steps
        row_stride, iteration_stride, step_stride = work.strides
        cells = list(product(range(tile.rows), range(tile.vectors)))
        zeros = tirx.Broadcast(tirx.const(0, work.sums.dtype), lanes)
        copies = min(work.streams, ceil_div(_CHAINS, len(cells)))
        totals = [{cell: b.variable(zeros) for cell in cells} for _ in range(copies)]
        unrolled = steps if b.isa.registers < 32 else gcd(steps, _UNROLLED)
        unrolled = 1 if work.streams > 1 else unrolled

        def accumulate(starts: Sequence[Expr], length: Expr) -> None:
            with b.loop(length) as i:
                work.prefetch(i)
                with b.loop(steps // unrolled) as part:
                    for within, (stream, start) in product(range(unrolled), enumerate(starts)):
                        step, own = part * unrolled + within, totals[stream % copies]
                        line = work.panel + ((start + i) * steps + step) * (tile.vectors * lanes)
                        weights = [(line + v * lanes).load() for v in range(tile.vectors)]
                        left = work.left + (start + i) * iteration_stride + step * step_stride
                        for row in range(tile.rows):
                            word = b.let(broadcast(b, left[row * row_stride]))
                            for vector, weight in enumerate(weights):
                                total = own[row, vector]
                                total.set(self.multiply_add(b, word, weight, total.get()))

        if work.streams == 1:
            accumulate([0], work.iterations)
        else:
            length, rest = divmod(work.iterations, work.streams)
            accumulate([stream * length for stream in range(work.streams)], length)
            accumulate([work.iterations - rest], rest)
        places = {(row, v): work.sums + row * work.sums_stride + v * lanes for row, v in cells}
        if work.is_first is not None:
            with b.when(negated(work.is_first)):
                for cell, total in totals[0].items():
                    total.set(total.get() + places[cell].load())
        for cell, place in places.items():
            first, *others = (own[cell].get() for own in totals)
            place.store(sum(others, first))


@dataclass(frozen=True)
class MatrixUnit:
    """AMX: eight registers of 16 rows by 16 words. Four hold sums, two rows and two weights.

    A number may be split into parts. Each term names a part of the rows and one of the weights.
    """

    instruction: str
    terms: tuple[tuple[int, int], ...] = ((0, 0),)

    row_step: ClassVar[int] = 16
    depth_step: ClassVar[int] = 16

    @property
    def parts(self) -> int:
        return 1 + max(map(max, self.terms))

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile(32, 2)]

    def start(self, b: Builder) -> None:
        """The host configures its threads' registers in the same way, some versions only once.

        So they are never released.
        """
        configuration = b.stack_array("uint8", 64)
        row_bytes, rows = [64, 0] * 8 + [0] * 16, [16] * 8 + [0] * 8
        for position, byte in enumerate([1, *[0] * 15, *row_bytes, *rows]):
            configuration[position] = tirx.const(byte, "uint8")
        b.intrinsic("x86.ldtilecfg", None, configuration.address())

    def multiply(self, b: Builder, work: TileProduct) -> None:
        def run(instruction: str, registers: Sequence[int], *more: Expr) -> None:
            numbers = (tirx.const(register, "int8") for register in registers)
            b.intrinsic(f"x86.{instruction}", None, *numbers, *more)

        def move(instruction: str, register: int, place: Pointer, stride: Expr) -> None:
            run(instruction, [register], place.address(), index(stride * 4))

        row_stride, iteration_stride, _ = work.strides
        talls, wides = range(work.tile.rows // 16), range(work.tile.vectors)
        width = 16 * len(wides)
        places = {
            2 * tall + wide: work.sums + 16 * (tall * work.sums_stride + wide)
            for tall, wide in product(talls, wides)
        }
        for register in places:
            run("tilezero", [register])
        if work.is_first is not None:
            with b.when(negated(work.is_first)):
                for register, place in places.items():
                    move("tileloadd64", register, place, work.sums_stride)
        with b.loop(work.iterations) as i:
            work.prefetch(i)
            left, panel = work.left + i * iteration_stride, work.panel + i * 16 * self.parts * width
            for before, term in zip([(-1, -1), *self.terms], self.terms, strict=False):
                for tall in talls if term[0] != before[0] else ():
                    place = left + 16 * (tall * row_stride + term[0])
                    move("tileloadd64", 4 + tall, place, row_stride)
                for wide in wides if term[1] != before[1] else ():
                    place = panel + term[1] * width + 16 * wide
                    move("tileloadd64", 6 + wide, place, self.parts * width)
                for tall, wide in product(talls, wides):
                    run(self.instruction, [2 * tall + wide, 4 + tall, 6 + wide])
        for register, place in places.items():
            move("tilestored64", register, place, work.sums_stride)
