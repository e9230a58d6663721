"""The source and the sink of an 8-bit product, or of a pointwise layer with its channels last.

The sums are exact. A tile passes the whole depth, and is then finished at once: the epilogue takes
its sums as floats, and the result is stored as it is or as codes. Besides the usual tensors there
are `zero`, the input's zero point, and for each column its `bias` and the `totals` of its weights.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Place, Rows, Sums
from collage.kernels.codegen.gemm.tasks import Share, Tasks, tasks_for
from collage.kernels.codegen.gemm.words import to_codes
from collage.kernels.codegen.indices import Expr, any_of, choose, equal, index
from collage.kernels.codegen.vector import broadcast, converted, shuffle
from collage.kernels.sizes import padded_stride


class RowsOfCodes(Protocol):
    grid: list[Expr]  # the result's axes, but for its columns
    count: Expr  # of all rows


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
        self.b, self.columns, self.shape = b, sink.columns, [*source.grid, sink.columns]
        self.epilogue = sink.epilogue.bind(b, self.shape)
        shift = gemm.micro_kernel.shift(b.tensor("input").dtype)
        self.zero = b.let(converted(b.number("zero"), "int32") + shift)
        self.steps = []  # of each operand, from one row to the next
        for access in sink.epilogue.operands:
            *own_grid, own_columns = access.sizes(b, len(self.shape))
            own_rows = b.let(prod(own_grid, start=index(1)))
            b.require(any_of(equal(own_rows, 1), equal(own_rows, source.count)))
            self.steps.append(b.let(choose(equal(own_rows, 1), 0, own_columns)))
        self.gemm, self.width = gemm, gemm.tile.vectors * b.lanes
        self.results = b.allocate("int32", gemm.tile.rows * self.width)

    def sums(self, share: Share, rows: Rows, chunk: Expr) -> Sums:
        b, output = self.b, self.b.tensor("output")

        def corner(place: Place) -> tuple[Expr, Expr]:
            column = self.gemm.first_vector(chunk) * b.lanes + place.panel * self.width
            return b.let(share.first + place.row), b.let(column)

        def prefetch(place: Place) -> None:
            first, start = corner(place)
            for tensor in (output, *self.epilogue.full_size()):
                ahead = tensor.at(first * self.columns + start)
                for row, line in product(range(place.tile.rows), range(0, self.width, tensor.line)):
                    (ahead + row * self.columns + line).prefetch(to_write=tensor is output)

        def finish(place: Place) -> None:
            first, start = corner(place)
            spare = -self.columns % self.width
            with b.when(start + self.width <= self.columns) if spare else nullcontext():
                self._store(first, place.tile.rows, start, self.width)
            if spare:
                with b.otherwise():
                    self._store(first, place.tile.rows, start, self.width - spare)

        return Sums(lambda plane: self.results, self.width, prefetch, finish)

    def _store(self, first: Expr, rows: int, start: Expr, count: int) -> None:
        """A tile's rows, of which `count` columns are real."""
        b, output, columns = self.b, self.b.tensor("output"), range(0, count, self.b.lanes)
        bias, totals = (b.tensor(name).at(start) for name in ("bias", "totals"))
        zero = broadcast(b, self.zero)
        offsets = {c: b.let((bias + c).load() - zero * (totals + c).load()) for c in columns}
        masks = {c: b.mask(0, count - c) if count - c < b.lanes else None for c in columns}
        origins = self.epilogue.rows([*[0] * (len(self.shape) - 1), start])
        with b.loop(rows) as row:
            place, sums = b.let(first + row), self.results.at(row * self.width)
            operands = [o.at(place * step) for o, step in zip(origins, self.steps, strict=True)]
            target = output.at(place * self.columns + start)
            values = []
            for c in b.interleaved(columns):
                exact = b.let(converted((sums + c).load() + offsets[c], "float32"))
                values.append(self.epilogue.apply(exact, operands, c, masks[c]))
            if output.dtype == "float32":
                for c, value in zip(columns, values, strict=True):
                    (target + c).store(value, masks[c])
            else:
                target.store_words(shuffle(b, [to_codes(b, values, output.dtype)], range(count)))

    def finish(self, share: Share, rows: Rows, chunk: Expr) -> None:
        """Each tile has been stored already."""

    def check(self) -> None:
        pass
