"""Row-wise work in front of a matrix product, such as a normalisation, done as rows are packed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, equal
from collage.kernels.codegen.program import evaluate, reduce_row
from collage.kernels.program import Program, Slot


@dataclass(frozen=True)
class Front:
    program: Program
    operands: tuple[str, ...]
    matrices: tuple[str, ...]  # These have the shape of `input`. The others are one constant row.

    def check(self, b: Builder, shape: Sequence[Expr]) -> None:
        for name in self.matrices:
            b.require(*map(equal, b.shape(name, len(shape)), shape))

    def vectors(self, b: Builder, row: Expr, depth: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over a row's results: each one's column, value and mask."""
        starts = [b.tensor(n).at(row * depth if n in self.matrices else 0) for n in self.operands]
        known: dict[Slot, Expr] = {}

        def value_at(column: Expr, mask: Expr, slot: Slot = -1) -> Expr:
            def read(operand: int) -> Expr:
                return (starts[operand] + column).load(mask)

            return evaluate(self.program, b, read, slot=slot, known=known)

        for slot in self.program.reductions:
            known[slot] = reduce_row(self.program, b, slot, depth, value_at)
        for column, mask in b.vectors(depth, self.program.ways):
            yield column, value_at(column, mask), mask
