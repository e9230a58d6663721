"""Multiplies a tile in AMX's registers. Of the eight, four hold sums, two rows and two weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.units import Tile, TileProduct
from collage.kernels.codegen.indices import Expr, index, negated
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import converted, weighted
from collage.plan.machine import Isa

SIDE = 16  # A register has so many rows, of so many words.

Term = tuple[int, int]  # a part of the rows, and one of the weights


@dataclass(frozen=True)
class Pass:
    """Terms that are added up in the same registers, as they have one factor."""

    terms: tuple[Term, ...] = ((0, 0),)
    factor: float = 1.0


@dataclass(frozen=True)
class MatrixUnit:
    """A number may be split into parts, whose products make up the whole."""

    instruction: str
    passes: tuple[Pass, ...] = (Pass(),)

    row_step: ClassVar[int] = SIDE
    depth_step: ClassVar[int] = SIDE
    header: ClassVar[int] = 0

    @property
    def parts(self) -> int:
        return 1 + max(max(term) for own in self.passes for term in own.terms)

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile(2 * SIDE, 2)]

    def start(self, b: Builder) -> None:
        """The host configures its threads' registers in the same way, some versions only once.

        So they are never released.
        """
        configuration = b.stack_array("uint8", 64)
        row_bytes, rows = [64, 0] * 8 + [0] * 16, [SIDE] * 8 + [0] * 8
        for position, byte in enumerate([1, *[0] * 15, *row_bytes, *rows]):
            configuration[position] = tirx.const(byte, "uint8")
        b.intrinsic("x86.ldtilecfg", None, configuration.address())

    def multiply(self, b: Builder, work: TileProduct) -> None:
        """Sums of codes pass through memory to be scaled."""
        if not work.scales:
            self._pass(b, work, self.passes[0])
            return
        width = work.tile.vectors * SIDE
        buffers = [b.allocate("int32", work.tile.rows * width) for _ in self.passes]
        for own, buffer in zip(self.passes, buffers, strict=True):
            self._pass(b, replace(work, sums=buffer, sums_stride=width, is_first=None), own)

        def total(row: Expr, vector: int) -> Expr:
            return self.total(b, [buffer + row * width + vector * SIDE for buffer in buffers])

        with b.loop(work.tile.rows) as row:
            work.scale(b, work.scales, [row], total)

    def total(self, b: Builder, sums: Sequence[Pointer]) -> Expr:
        """A vector of floats, from each pass's sums."""
        floats = [b.let(converted(own.load(), "float32")) for own in sums]
        return weighted(b, (own.factor for own in self.passes), floats)

    def clear(self, b: Builder, tile: Tile) -> None:
        for tall, wide in _cells(tile):
            _run(b, "tilezero", [2 * tall + wide])

    def step(self, b: Builder, work: TileProduct, own: Pass, iteration: Expr) -> None:
        """Adds the products of one run. Each register is loaded just before it is needed."""
        row_stride, width = work.strides[0], work.tile.vectors * SIDE
        left, panel = work.run(iteration), work.panel + iteration * SIDE * self.parts * width
        # Streamed, the rows leave the panel in the first-level cache. But taps share their rows.
        load_rows = "tileloadd64" if work.run_starts else "tileloaddt164"
        for before, term in zip([(-1, -1), *own.terms], own.terms, strict=False):
            for tall, wide in _cells(work.tile):
                if not wide and term[0] != before[0]:
                    place = left + SIDE * tall * row_stride + term[0] * work.part_stride
                    _move(b, load_rows, 4 + tall, place, row_stride)
                if not tall and term[1] != before[1]:
                    place = panel + term[1] * width + SIDE * wide
                    _move(b, "tileloadd64", 6 + wide, place, self.parts * width)
                _run(b, self.instruction, [2 * tall + wide, 4 + tall, 6 + wide])

    def store(self, b: Builder, work: TileProduct) -> None:
        _move_sums(b, "tilestored64", work)

    def _pass(self, b: Builder, work: TileProduct, own: Pass) -> None:
        self.clear(b, work.tile)
        if work.is_first is not None:
            with b.when(negated(work.is_first)):
                _move_sums(b, "tileloadd64", work)
        with b.loop(work.iterations) as i:
            work.prefetch(i)
            self.step(b, work, own, i)
        self.store(b, work)


def _cells(tile: Tile) -> list[tuple[int, int]]:
    return list(product(range(tile.rows // SIDE), range(tile.vectors)))


def _run(b: Builder, instruction: str, registers: Sequence[int], *more: Expr) -> None:
    numbers = (tirx.const(register, "int8") for register in registers)
    b.intrinsic(f"x86.{instruction}", None, *numbers, *more)


def _move(b: Builder, instruction: str, register: int, place: Pointer, stride: Expr) -> None:
    _run(b, instruction, [register], place.address(), index(stride * 4))


def _move_sums(b: Builder, instruction: str, work: TileProduct) -> None:
    for tall, wide in _cells(work.tile):
        place = work.sums + SIDE * (tall * work.sums_stride + wide)
        _move(b, instruction, 2 * tall + wide, place, work.sums_stride)
