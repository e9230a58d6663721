"""What a micro-kernel is: one way to multiply. `table.py` lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.grouped import GroupedUnit
from collage.kernels.codegen.gemm.matrix_unit import MatrixUnit
from collage.kernels.codegen.gemm.narrow_floats import NarrowUnit
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.scaling import Scaling
from collage.kernels.codegen.gemm.units import VectorUnit
from collage.kernels.codegen.gemm.words import Split, in_a_row, side_by_side
from collage.kernels.codegen.indices import Expr, divide_up
from collage.kernels.codegen.pointer import Pointer, word_parts
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import ROUNDER, bits_of, converted, fma, splat
from collage.kernels.sizes import ceil_div


@dataclass(frozen=True)
class Size:
    """Of a product, in the samples."""

    rows: int  # the most
    fewest_rows: int
    depth: int
    columns: int


@dataclass(frozen=True)
class MicroKernel:
    """A row of the table. Words are types such as `float32` or `int16x2`."""

    name: str  # the value of the knob `micro_kernel`
    unit: VectorUnit | MatrixUnit
    isas: tuple[str, ...] = ()  # the instruction sets that it is for. None stands for all.
    takes: tuple[str, ...] = ("float32",)  # the types of activations
    rows: str = "float32"  # the word that the rows are multiplied as
    weights: str = "float32"  # the word that the weights are packed as
    # From a vector of floats to its parts, in the weights' element type. By default, a cast.
    # Where float activations are not multiplied as floats, they are rounded by it too.
    # A scaled row gets a vector of codes instead, which are 16 or 32 bits wide.
    round: Split | None = field(default=None, repr=False)
    # Whether it is exact for these weights, as [depth][column]. None if it takes any.
    holds: Callable[[NDArray[Any]], bool] | None = field(default=None, repr=False)
    # Its place among a float layer's variants, from 0 up. None if it is not worth measuring.
    rank: Callable[[Size], int | None] | None = field(default=None, repr=False)
    speed: float = 1.0  # roughly, as a multiple of float32's
    error: float = 1.0  # its rounding error, likewise
    rung: str = ""  # its name on the precision ladder, if it may be used only under a budget
    scaling: Scaling | None = None  # if it multiplies floats as integer codes

    @property
    def is_integer(self) -> bool:
        return "float32" not in self.takes

    @property
    def is_paired(self) -> bool:
        return isinstance(self.unit, PairedUnit)

    @property
    def is_grouped(self) -> bool:
        return isinstance(self.unit, GroupedUnit)

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.unit, MatrixUnit)

    @property
    def rounds_rows(self) -> bool:
        """Whether each call makes its own copy of them: in other words, or only scaled."""
        return self.is_paired or (not self.is_integer and self.rows != "float32")

    @property
    def sums(self) -> str:
        return "int32" if self.is_integer else "float32"

    @property
    def per_word(self) -> int:
        return word_parts(self.weights)[1]

    @property
    def source_word(self) -> str:
        """What a source packs its rows as."""
        return self.rows if self.is_integer else "float32"

    @property
    def weight_bytes(self) -> int:
        return np.dtype(word_parts(self.weights)[0]).itemsize * self.unit.parts

    @property
    def depths_a_run(self) -> int:
        return self.unit.depth_step * self.per_word

    @property
    def offset(self) -> int:
        """What is added to the rows' scaled codes, where the instruction wants them unsigned."""
        return 128 if self.scaling and self.rows.startswith("uint8") else 0

    def words(self, depth: Expr) -> Expr:
        """The words that are multiplied for a source's row of this many, with their padding."""
        if not self.rounds_rows:
            return depth // self.per_word if isinstance(self.unit, NarrowUnit) else depth
        if isinstance(self.unit, GroupedUnit):
            return depth // self.unit.group * self.unit.lines
        runs = (ceil_div if isinstance(depth, int) else divide_up)(depth, self.depths_a_run)
        return runs * (self.unit.header + self.unit.depth_step)

    def rounded_rows(self, b: Builder, floats: Sequence[Expr], factor: Expr) -> list[Expr]:
        """A vector of words for each part, from a row's next vectors. Scaled rows give a factor."""
        if self.scaling:
            return in_a_row(b, _codes(b, floats, factor, self.offset), self.rows, self.round)
        parts = self._parts(b, floats)
        return [words for part in parts for words in in_a_row(b, part, self.rows, None)]

    def put_weights(self, b: Builder, line: Pointer, width: Expr, floats: Sequence[Expr]) -> None:
        """Store one word's depths of a vector of columns. Each part has a line of the panel."""
        if isinstance(self.unit, NarrowUnit):
            lines = self.unit.lines(b, floats)
        else:
            parts = self._parts(b, _codes(b, floats, 1.0, 0) if self.scaling else floats)
            lines = [side_by_side(b, part, self.weights) for part in parts]
        for number, words in enumerate(lines):
            (line + number * width).store(words)

    def _parts(self, b: Builder, vectors: Sequence[Expr]) -> list[Sequence[Expr]]:
        each = (self.round(b, x) if self.round else [x] for x in vectors)
        return list(zip(*each, strict=True))

    def shift(self, dtype: str) -> int:
        """What `as_words` adds to a code, where the instruction wants bytes of the other sign."""
        own, element = np.iinfo(dtype), np.iinfo(word_parts(self.rows)[0])
        return element.min - own.min if element.bits == own.bits else 0

    def as_words(self, b: Builder, codes: Expr) -> Expr:
        """A vector of words from one of 8-bit activations."""
        dtype, count = word_parts(str(codes.ty.dtype))
        if self.shift(dtype):
            codes ^= tirx.Broadcast(tirx.const(int(np.array(128).astype(dtype)), dtype), count)
        return b.let(converted(codes, word_parts(self.rows)[0]))


def _codes(b: Builder, floats: Sequence[Expr], factor: Expr, offset: int) -> list[Expr]:
    zero = bits_of(b, splat(b, ROUNDER))
    return [b.let(bits_of(b, fma(b, x, factor, ROUNDER + offset)) - zero) for x in floats]
