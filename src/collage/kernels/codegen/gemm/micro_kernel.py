"""What a micro-kernel is: one way to multiply. `table.py` lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.builder import Builder, Expr, Pointer, divide_up, word_parts
from collage.kernels.codegen.gemm.matrix_unit import MatrixUnit
from collage.kernels.codegen.gemm.scaling import Scaling
from collage.kernels.codegen.gemm.units import PairedUnit, VectorUnit
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    ROUNDER,
    bits_of,
    converted,
    fma,
    joined,
    shuffle,
)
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
    # A scaled row gets a vector of codes instead, and gives parts whose low bits are kept.
    round: Callable[[Builder, Expr], list[Expr]] | None = field(default=None, repr=False)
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
    def is_coarse(self) -> bool:
        return self.error >= 1e3

    @property
    def is_paired(self) -> bool:
        return isinstance(self.unit, PairedUnit)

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
            return depth
        runs = (ceil_div if isinstance(depth, int) else divide_up)(depth, self.depths_a_run)
        return runs * (self.unit.header + self.unit.depth_step)

    def rounded(
        self, b: Builder, floats: Sequence[Expr], word: str, factor: Expr = None
    ) -> list[Expr]:
        """Each part of these vectors, in a row, in the elements of `word`.

        Scaled rows give the `factor`. Vectors that are narrowed together take fewer shuffles.
        """
        element = word_parts(word)[0]
        if not self.scaling:
            each = [self.round(b, x) if self.round else [converted(x, element)] for x in floats]
            return [joined(b, part) for part in zip(*each, strict=True)]
        factor, offset = (1.0, 0) if factor is None else (factor, self.offset)
        codes = [b.let(bits_of(b, fma(b, x, factor, ROUNDER + offset))) for x in floats]
        each = [self.round(b, x) if self.round else [x] for x in codes]
        return [converted(joined(b, part), element) for part in zip(*each, strict=True)]

    def put_weights(self, b: Builder, line: Pointer, width: Expr, floats: Sequence[Expr]) -> None:
        """Store one word's depths of a vector of columns. Each part has a line of the panel."""
        picks = [depth * b.lanes + lane for lane in range(b.lanes) for depth in range(len(floats))]
        for number, part in enumerate(self.rounded(b, floats, self.weights)):
            (line + number * width).store(shuffle(b, [part], picks))

    def shift(self, dtype: str) -> int:
        """What `as_words` adds to a code, where the instruction wants bytes of the other sign."""
        own, element = np.iinfo(dtype), np.iinfo(word_parts(self.rows)[0])
        return element.min - own.min if element.bits == own.bits else 0

    def as_words(self, b: Builder, codes: Pointer) -> Expr:
        """A vector of words from 8-bit activations."""
        vector = codes.load()
        if self.shift(codes.dtype):
            sign = tirx.const(int(np.array(128).astype(codes.dtype)), codes.dtype)
            vector ^= tirx.Broadcast(sign, b.lanes * self.per_word)
        return b.let(converted(vector, word_parts(self.rows)[0]))
