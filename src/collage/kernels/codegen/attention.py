"""Attention as one kernel: softmax(f(Q K^T)) V, where f is any scaling and masking.

A head's keys and values are packed once. A block of queries then gets all its scores, their
softmax and the weighted values while they are in the cache. Moves around the products cost
nothing: they become strides. Both products go through the GEMM core's macro-kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import (
    Builder,
    Expr,
    Pointer,
    any_of,
    divide_up,
    dot,
    equal,
    least,
    negated,
    strides_of,
)
from collage.kernels.codegen.epilogue import BoundEpilogue, Epilogue
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.rounding import rounded_panels
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.strided import Move, Strided, moved
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.transcendental import exp_of_negative
from collage.kernels.codegen.vector import first_lane, larger, peak, select, splat, total, transpose
from collage.kernels.sizes import LINE, ceil_div, round_up

_KEYS_AT_ONCE = 256  # Their values stay in the first-level cache.

Permutation = tuple[int, ...]


@dataclass(frozen=True)
class Factor:
    """How the queries, the keys or the values come from their tensor."""

    name: str
    rank: int
    moves: tuple[Move, ...] = ()  # that give its axes for the products: [heads..., rows, columns]
    scales: tuple[str, ...] = ()  # the inputs, each of one number, that it is multiplied by


@dataclass(frozen=True)
class Heads:
    """What is computed."""

    queries: Factor
    keys: Factor
    values: Factor
    output: Permutation  # as the Transpose behind the second product states it
    key_size: int
    value_size: int
    are_keys_dense: bool  # The keys lie side by side, and not the elements of each.
    scoring: Epilogue
    zeroes_nan: bool  # Weights that are NaN, as in a row that is all masked, count as zero.


@dataclass(frozen=True)
class Attention:
    heads: Heads
    micro_kernel: MicroKernel
    tile: Tile
    block: int  # of queries

    def emit(self, b: Builder) -> None:
        _Emitter(self, b).emit()


class _Emitter:
    def __init__(self, kernel: Attention, b: Builder) -> None:
        self.kernel, self.b, self.width = kernel, b, kernel.tile.vectors * b.lanes
        self.heads = kernel.heads
        factors = self.heads.queries, self.heads.keys, self.heads.values
        self.views = [moved(b, factor.name, factor.rank, factor.moves) for factor in factors]
        shapes = [view.sizes for view in self.views]
        self.batch, self.queries, self.keys = shapes[0][:-2], shapes[0][-2], shapes[1][-1]
        tails = [
            (self.queries, self.heads.key_size),
            (self.heads.key_size, self.keys),
            (self.keys, self.heads.value_size),
        ]
        for shape, tail in zip(shapes, tails, strict=True):
            pairs = zip(shape, self.batch, strict=False)
            shared = (any_of(equal(size, 1), equal(size, heads)) for size, heads in pairs)
            b.require(*shared, *map(equal, shape[-2:], tail), self.keys > 0)
        result = [*self.batch, self.queries, self.heads.value_size]
        self.shape = [result[axis] for axis in self.heads.output]
        steps = strides_of(b, self.shape)
        strides = [steps[self.heads.output.index(axis)] for axis in range(len(result))]
        self.views.append(Strided(b.tensor("output"), result, strides))

        self.key_panels = b.let(divide_up(self.keys, self.width))
        self.score_row = b.let((divide_up(self.key_panels * self.width, 2 * LINE) * 2 + 1) * LINE)
        self.sum_row = round_up(self.heads.value_size, self.width)
        self.query_row = round_up(self.heads.key_size, b.lanes)
        self.packed_keys = b.allocate("float32", self.key_panels * self.width * self.heads.key_size)
        self.packed_values = b.allocate("float32", self.keys * self.sum_row)
        self.scores = b.allocate("float32", kernel.block * self.score_row)
        self.sums = b.allocate("float32", kernel.block * self.sum_row)
        self.packed_queries = b.allocate("float32", kernel.block * self.query_row)
        self.totals = b.allocate("float32", kernel.block)

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        scoring = self.heads.scoring.bind(b, [*self.batch, self.queries, self.keys])
        of_scores, of_values = (
            [splat(b, b.number(name)) for name in names]
            for names in (
                self.heads.queries.scales + self.heads.keys.scales,
                self.heads.values.scales,
            )
        )
        blocks = b.let(divide_up(self.queries, kernel.block))
        b.launch(math.prod(self.batch, start=blocks), output=self.shape)

        self.macro_kernel = MacroKernel(b, kernel.micro_kernel, kernel.tile)
        head, block = b.split(b.task, [0, blocks])
        place, first = b.split(head, self.batch), b.let(block * kernel.block)
        q, k, v, output = (view.start.at(dot(place, view.strides[:-2])) for view in self.views)
        q_strides, k_strides, v_strides, strides = (view.strides[-2:] for view in self.views)
        with b.when(is_new := b.claim_scratch(head)):
            self._pack_keys(k, *k_strides)
            self.macro_kernel.pack_panels(
                self.packed_values, self.keys, self.heads.value_size, v, v_strides[0]
            )
        rows = b.let(least(kernel.block, self.queries - first))
        with b.loop(rows) as row:
            for column, mask in b.vectors(self.heads.key_size):
                value = (q + (first + row) * q_strides[0] + column).load(mask)
                target = self.packed_queries + row * self.query_row + column
                target.store(math.prod(of_scores, start=value))
        self._score(rows, is_new)
        with b.loop(rows) as row:
            self._softmax(row, scoring, scoring.rows([*place, first + row, 0]))
        self._weigh(rows, is_new)
        with b.loop(rows) as row:
            factor = b.let(math.prod(of_values, start=splat(b, 1.0 / self.totals[row])))
            for column, mask in b.vectors(self.heads.value_size):
                value = (self.sums + row * self.sum_row + column).load() * factor
                (output + (first + row) * strides[0] + column).store(value, mask)

    def _pack_keys(self, keys: Pointer, size_stride: Expr, key_stride: Expr) -> None:
        b, kernel, lanes, depth = self.b, self.kernel, self.b.lanes, self.heads.key_size
        if self.heads.are_keys_dense:
            self.macro_kernel.pack_panels(
                self.packed_keys, self.heads.key_size, self.keys, keys, size_stride
            )
            return

        def transposed(column: Expr, count: int, mask: Expr) -> None:
            floats = transpose(b, [(row + column).load(mask) for row in rows])
            for i in range(count):
                (into + (column + i) * self.width).store(floats[i])

        with b.loop(self.key_panels * kernel.tile.vectors) as group:
            panel, vector = b.split(group, [0, kernel.tile.vectors])
            into = self.packed_keys.at(panel * (depth * self.width) + vector * lanes)
            rows = [
                keys.at(least(group * lanes + lane, self.keys - 1) * key_stride)
                for lane in range(lanes)
            ]
            with b.loop(depth // lanes) as step:
                transposed(step * lanes, lanes, None)
            if rest := depth % lanes:
                transposed(depth - rest, rest, b.mask(0, rest))

    def _multiply(self, rows: Rows, panels: Panels, sums: Sums, is_new: Expr) -> None:
        panels = rounded_panels(self.b, self.kernel.micro_kernel, panels, panels.count, is_new)
        self.macro_kernel.multiply(self.macro_kernel.rounded(rows), panels, sums)

    def _score(self, count: Expr, is_new: Expr) -> None:
        kernel, depth = self.kernel, self.heads.key_size
        rows = Rows(lambda _: self.packed_queries, count, kernel.block, depth, self.query_row)
        schedule = Schedule(fetching_tiles=ceil_div(kernel.block, kernel.tile.rows))
        keys = Panels(self.packed_keys, self.key_panels, kernel.tile.vectors, depth, schedule)
        self._multiply(rows, keys, Sums(lambda _: self.scores, self.score_row), is_new)

    def _softmax(self, row: Expr, scoring: BoundEpilogue, operands: Sequence[Pointer]) -> None:
        """Leaves the row's weights, and their total."""
        b = self.b
        scores = (self.scores + row * self.score_row).hoisted()
        largest = b.variable(splat(b, -math.inf))
        for column, mask in b.vectors(self.keys):
            value = scoring.apply((scores + column).load(), operands, column, mask)
            value = value if mask is None else select(b, mask, value, -math.inf)
            (scores + column).store(value)
            largest.set(larger(b, largest.get(), value))
        shift, weights = peak(b, largest.get()), b.variable(splat(b, 0.0))
        with b.loop(divide_up(self.keys, b.lanes)) as vector:
            place = scores + vector * b.lanes
            weight = exp_of_negative(b, b.let(place.load() - shift))
            place.store(weight)
            weights.set(weights.get() + weight)
        self.totals[row] = first_lane(b, total(b, weights.get()))
        if self.heads.zeroes_nan:
            with b.when(negated(self.totals[row] > 0.0)):
                self.totals[row] = tirx.const(1.0, "float32")
                with b.loop(divide_up(self.keys, b.lanes)) as vector:
                    (scores + vector * b.lanes).store(splat(b, 0.0))

    def _weigh(self, count: Expr, is_new: Expr) -> None:
        kernel, panels = self.kernel, self.sum_row // self.width
        rows = Rows(lambda _: self.scores, count, kernel.block, self.keys, self.score_row)
        schedule = Schedule(_KEYS_AT_ONCE)
        values = Panels(self.packed_values, panels, kernel.tile.vectors, self.keys, schedule)
        self._multiply(rows, values, Sums(lambda _: self.sums, self.sum_row), is_new)
