"""The source and the sink of an 8-bit product, or of a pointwise layer with its channels last.

The sums are exact. The epilogue takes them as floats, and its result is stored as it is or as
codes. Besides the usual tensors there are `zero`, the input's zero point, and for each column its
`bias` and the `totals` of its weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Rows, Sums
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.indices import Expr, any_of, choose, divide_up, equal, index, least
from collage.kernels.codegen.vector import broadcast, converted, to_codes
from collage.kernels.sizes import padded_stride

_ROWS_AHEAD = 8


class RowsOfCodes(Protocol):
    grid: list[Expr]  # the result's axes, but for its columns
    count: Expr  # of all rows
    block: int


@dataclass(frozen=True)
class CodeRows:
    rank: int
    block: int  # the most rows that are packed at once

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundCodeRows":
        return _BoundCodeRows(self, b, gemm)


class _BoundCodeRows:
    def __init__(self, source: CodeRows, b: Builder, gemm: Gemm) -> None:
        self.b, self.block, self.micro_kernel = b, source.block, gemm.micro_kernel
        self.depth, self.stride = gemm.weights.depth, padded_stride(gemm.weights.depth)
        *self.grid, depth = b.shape("input", source.rank)
        b.require(equal(depth, self.depth * gemm.micro_kernel.per_word))
        self.count = b.let(prod(self.grid, start=index(1)))
        self.packed = b.allocate(gemm.micro_kernel.rows, source.block * self.stride)

    def tasks(self, chunks: int) -> Tasks:
        return tasks_for(self.b, self.count, 1, self.block, chunks)

    def pack(self, share: Share) -> None:
        b, micro = self.b, self.micro_kernel
        with b.loop(share.count) as row:
            codes = b.tensor("input", micro.per_word).at((share.first + row) * self.depth)
            for word, _ in b.vectors(self.depth):
                words = micro.as_words(b, (codes + word).load())
                (self.packed + row * self.stride + word).store(words)

    def rows(self, share: Share) -> Iterator[Rows]:
        yield Rows(lambda plane: self.packed, share.count, self.block, self.depth, self.stride)


@dataclass(frozen=True)
class IntegerOutput:
    columns: int
    epilogue: Epilogue

    def bind(self, b: Builder, gemm: Gemm, source: RowsOfCodes) -> "_BoundIntegerOutput":
        return _BoundIntegerOutput(self, b, gemm, source)


class _BoundIntegerOutput:
    def __init__(self, sink: IntegerOutput, b: Builder, gemm: Gemm, source: RowsOfCodes) -> None:
        self.sink, self.b, self.shape = sink, b, [*source.grid, sink.columns]
        self.epilogue = sink.epilogue.bind(b, self.shape)
        shift = gemm.micro_kernel.shift(b.tensor("input").dtype)
        self.zero = b.let(converted(b.number("zero"), "int32") + shift)
        self.steps = []  # of each operand, from one row to the next
        for access in sink.epilogue.operands:
            *own_grid, own_columns = access.sizes(b, len(self.shape))
            own_rows = b.let(prod(own_grid, start=index(1)))
            b.require(any_of(equal(own_rows, 1), equal(own_rows, source.count)))
            self.steps.append(b.let(choose(equal(own_rows, 1), 0, own_columns)))
        self.width = gemm.weights.chunk * gemm.tile.vectors * b.lanes
        self.results = b.allocate("int32", source.block * self.width)

    def sums(self, share: Share, rows: Rows, chunk: Expr) -> Sums:
        return Sums(lambda plane: self.results, self.width)

    def finish(self, share: Share, rows: Rows, chunk: Expr) -> None:
        b, columns, output = self.b, self.sink.columns, self.b.tensor("output")
        start = b.let(chunk * self.width)
        count = b.let(least(self.width, columns - start))
        offsets = b.stack_array("int32", self.width)
        with b.loop(divide_up(count, b.lanes)) as vector:
            bias, totals = (
                (b.tensor(n) + start + vector * b.lanes).load() for n in ("bias", "totals")
            )
            (offsets + vector * b.lanes).store(bias - broadcast(b, self.zero) * totals)
        origins = self.epilogue.rows([*[0] * (len(self.shape) - 1), start])
        with b.loop(share.count) as row:
            place, sums = b.let(share.first + row), self.results.at(row * self.width)
            operands = [o.at(place * step) for o, step in zip(origins, self.steps, strict=True)]
            target = output.at(place * columns + start)
            pairs = zip(operands, self.sink.epilogue.operands, strict=True)
            for ahead in (target, *(operand for operand, access in pairs if access.is_large)):
                for line in range(0, self.width, ahead.line):
                    (ahead + _ROWS_AHEAD * columns + line).prefetch()
            for column, mask in b.vectors(count):
                exact = (sums + column).load() + (offsets + column).load()
                value = self.epilogue.apply(
                    b.let(converted(exact, "float32")), operands, column, mask
                )
                value = value if output.dtype == "float32" else to_codes(b, value, output.dtype)
                (target + column).store(value, mask)

    def check(self) -> None:
        pass
