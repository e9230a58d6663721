"""Floats in 24 bits, which have 16 significant ones. Three lines of a panel hold four depths.

The lowest bytes of the three make up the fourth. They are multiplied with those bytes in place, as
their other bits were chosen to make up for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.units import VectorUnit
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import bits_of, from_bits, integers

DEPTHS = 4


@dataclass(frozen=True)
class NarrowUnit(VectorUnit):
    parts: ClassVar[int] = 3

    def in_words(self, rows: Rows) -> Rows:
        """The same packed floats, counted as the weights are."""
        return replace(rows, depth=rows.depth // DEPTHS, run=rows.run // DEPTHS, step=DEPTHS)

    def lines(self, b: Builder, floats: Sequence[Expr]) -> list[Expr]:
        """For four depths of finite weights."""
        *firsts, last = (b.let(bits_of(b, x)) for x in floats)
        last, sign = b.let(last + integers(b, 128)), integers(b, -1 << 31)
        lines = []
        for number, own in enumerate(firsts):
            byte = b.let((last >> integers(b, 24 - 8 * number)) & integers(b, 255))
            size = tirx.Max((own & ~sign) - byte + integers(b, 128), integers(b, 0))
            line = (own & sign) | (size & integers(b, -256)) | byte
            lines.append(tirx.reinterpret(f"uint8x{4 * b.lanes}", b.let(line)))
        return lines

    def weights(self, b: Builder, line: Pointer, vectors: int) -> Iterator[list[Expr]]:
        def stored(part: int, vector: int) -> Expr:
            return bits_of(b, (line + (part * vectors + vector) * b.lanes).load())

        def fourth(v: int) -> Expr:
            high, middle, low = (stored(part, v) << integers(b, 24 - 8 * part) for part in range(3))
            return high | (middle & integers(b, 0xFF0000)) | (low & integers(b, 0xFF00))

        for depth in range(DEPTHS):
            yield [
                from_bits(b, stored(depth, v) if depth < 3 else fourth(v)) for v in range(vectors)
            ]
