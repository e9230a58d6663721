"""Attention as one kernel: softmax(f(Q K^T)) V, where f is any scaling and masking.

A head's keys and values are packed once. A block of queries then gets all its scores, their
softmax and the weighted values while they are in the cache. Moves around the products cost
nothing: they become strides. Both products go through the GEMM core's macro-kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import BoundEpilogue, Epilogue
from collage.kernels.codegen.gemm.balanced_rows import balanced_panels
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.matrix_unit import MatrixUnit
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums, Write
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.pipeline import pipelined
from collage.kernels.codegen.gemm.rounding import room_for_rounded, round_row, rounded_panels
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import (
    Expr,
    any_of,
    divide_up,
    dot,
    equal,
    least,
    negated,
    odd_lines,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.strided import Move, Strided, moved
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.transcendental import exp_of_negative
from collage.kernels.codegen.vector import (
    across_each,
    first_lane,
    larger,
    peak,
    reduced,
    select,
    splat,
    square_at,
    summed,
    total,
)
from collage.kernels.program import WAYS
from collage.kernels.sizes import ceil_div, round_up

_KEYS_AT_ONCE = 256  # Their values stay in the first-level cache.
_KEYS_A_STEP = 4
_PAIRED_NORMS = 1024.0  # the most that those of a query and a key multiply to, roughly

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
        if self.micro_kernel.is_paired:
            _Paired(self, b).emit()
        else:
            (_OnMatrixUnit if self.micro_kernel.is_matrix else _Emitter)(self, b).emit()


@dataclass(frozen=True)
class _Block:
    """Of queries, which are packed."""

    rows: Expr
    is_new: Expr  # Its head's keys and values have just been packed.
    scoring: BoundEpilogue
    place: list[Expr]  # its head, and its first query
    output: Pointer
    stride: Expr  # of the output's rows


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
        self.score_row = odd_lines(b, self.key_panels * self.width)
        self.sum_row = round_up(self.heads.value_size, self.width)
        self.query_row = round_up(self.heads.key_size, b.lanes)
        self.packed_keys = b.allocate("float32", self.key_panels * self.width * self.query_row)
        # The second product takes several keys in a step. The spare ones have weights of zero.
        self.run = 0 if kernel.micro_kernel.rounds_rows else _KEYS_A_STEP
        self.depth = b.let(divide_up(self.keys, self.run) * self.run) if self.run else self.keys
        self.packed_values = b.allocate("float32", self.depth * self.sum_row)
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
            pack, stride = self.macro_kernel.pack_columns, k_strides[1]
            if self.heads.are_keys_dense:
                pack, stride = self.macro_kernel.pack_panels, k_strides[0]
            pack(self.packed_keys, self.heads.key_size, self.keys, k, stride, self.query_row)
            self.macro_kernel.pack_panels(
                self.packed_values, self.keys, self.heads.value_size, v, v_strides[0], self.depth
            )
        rows = b.let(least(kernel.block, self.queries - first))
        with b.loop(rows) as row:
            for column, mask in b.vectors(self.heads.key_size):
                value = (q + (first + row) * q_strides[0] + column).load(mask)
                target = self.packed_queries + row * self.query_row + column
                target.store(math.prod(of_scores, start=value))
        self._attend(
            _Block(rows, is_new, scoring, [*place, first], output + first * strides[0], strides[0]),
            b.let(math.prod(of_values, start=splat(b, 1.0))),
        )

    def _attend(self, block: _Block, scale: Expr) -> None:
        b = self.b
        self._score(block, Sums(lambda _: self.scores, self.score_row))
        with b.loop(block.rows) as row:
            *place, first = block.place
            self._softmax(row, block.scoring, block.scoring.rows([*place, first + row, 0]))
        sizes = block.rows, self.kernel.block, self.depth, self.score_row
        weights = Rows(lambda _: self.scores, *sizes, run=self.run, run_stride=self.run)
        self._multiply(weights, self._values(), Sums(lambda _: self.sums, self.sum_row), block)
        with b.loop(block.rows) as row:
            factor = b.let(scale * splat(b, 1.0 / self.totals[row]))
            for column, mask in b.vectors(self.heads.value_size):
                value = (self.sums + row * self.sum_row + column).load() * factor
                (block.output + row * block.stride + column).store(value, mask)

    def _score(self, block: _Block, scores: Sums) -> None:
        self._multiply(*self._scored(block), scores, block)

    def _rounded(self, panels: Panels, block: _Block) -> Panels:
        return rounded_panels(self.b, self.kernel.micro_kernel, panels, panels.count, block.is_new)

    def _multiply(self, rows: Rows, panels: Panels, sums: Sums, block: _Block) -> None:
        self.macro_kernel.multiply(
            self.macro_kernel.rounded(rows), self._rounded(panels, block), sums
        )

    def _scored(self, block: _Block) -> tuple[Rows, Panels]:
        """The queries and the keys."""
        kernel, depth = self.kernel, self.query_row
        rows = Rows(lambda _: self.packed_queries, block.rows, kernel.block, depth, self.query_row)
        schedule = Schedule(fetching_tiles=ceil_div(kernel.block, kernel.tile.rows))
        return rows, Panels(self.packed_keys, self.key_panels, kernel.tile.vectors, depth, schedule)

    def _values(self) -> Panels:
        count, vectors = self.sum_row // self.width, self.kernel.tile.vectors
        return Panels(self.packed_values, count, vectors, self.depth, Schedule(_KEYS_AT_ONCE))

    def _softmax(self, row: Expr, scoring: BoundEpilogue, operands: Sequence[Pointer]) -> None:
        """Leaves the row's weights, and their total."""
        b = self.b
        scores = (self.scores + row * self.score_row).hoisted()

        def score(column: Expr, mask: Expr) -> Expr:
            value = scoring.apply((scores + column).load(), operands, column, mask)
            value = value if mask is None else select(b, mask, value, -math.inf)
            (scores + column).store(value)
            return value

        scored = starmap(score, b.vectors(self.keys, WAYS))
        shift = peak(b, reduced(b, scored, partial(larger, b), -math.inf))

        def weight(vector: Expr) -> Expr:
            place = scores + vector * b.lanes
            place.store(own := exp_of_negative(b, b.let(place.load() - shift)))
            return own

        weights = summed(b, divide_up(self.keys, b.lanes), weight)
        self.totals[row] = first_lane(b, total(b, weights))
        if self.heads.zeroes_nan:
            with b.when(negated(self.totals[row] > 0.0)):
                self.totals[row] = tirx.const(1.0, "float32")
                with b.loop(divide_up(self.keys, b.lanes)) as vector:
                    (scores + vector * b.lanes).store(splat(b, 0.0))


class _Paired(_Emitter):
    """Only the scores are paired: a masked key's values would share their rounding errors.

    A score's error grows with its two norms, however their channels meet. So a block whose norms
    are large is multiplied plainly.
    """

    def __init__(self, kernel: Attention, b: Builder) -> None:
        super().__init__(replace(kernel, micro_kernel=FLOAT32), b)
        self.paired, self.words = kernel.micro_kernel, self.key_panels * self.width * self.query_row
        self.balanced_keys = b.allocate("float32", self.words)

    def _score(self, block: _Block, scores: Sums) -> None:
        b, (queries, keys), unit = self.b, self._scored(block), self.paired.unit
        assert isinstance(unit, PairedUnit)
        keys = replace(keys, start=self.balanced_keys)
        with b.when(block.is_new):
            for word, mask in b.vectors(self.words):
                (keys.start + word).store((self.packed_keys + word).load(mask), mask)
        keys = balanced_panels(b, unit, keys, keys.count, block.is_new)
        macro_kernel = MacroKernel(b, self.paired, self.kernel.tile)
        queries = macro_kernel.rounded(queries)
        assert queries.steps and keys.scales
        steps, facts = queries.steps(0), keys.scales
        of_queries = ((steps + row).load(mask) for row, mask in b.vectors(block.rows))
        of_keys = ((facts + fact).load() for fact in self._key_steps())
        first, second = (peak(b, reduced(b, own, tirx.Max, 0.0)) for own in (of_queries, of_keys))
        with b.when(first_lane(b, first * second) * self.query_row <= _PAIRED_NORMS):
            macro_kernel.multiply(queries, keys, scores)
        with b.otherwise():
            super()._score(block, scores)

    def _key_steps(self) -> Iterator[Expr]:
        """A loop over the places of their vectors, among the panels' facts."""
        with self.b.loop(self.key_panels) as panel, self.b.loop(self.kernel.tile.vectors) as vector:
            yield panel * COLUMN_FACTS * self.width + vector * self.b.lanes


class _OnMatrixUnit(_Emitter):
    """The passes over the scores would take longer than the products, so there are only two.

    The first scores them as they leave the unit. The second rounds their exponentials at once, as
    the largest of those is 1.
    """

    def _attend(self, block: _Block, scale: Expr) -> None:
        b, micro, most = self.b, self.kernel.micro_kernel, self.kernel.block
        assert isinstance(micro.unit, MatrixUnit)
        self.in_lanes = b.allocate("float32", most * b.lanes)  # a row's peak, then its total
        with b.loop(most) as row:
            (self.in_lanes + row * b.lanes).store(splat(b, -math.inf))
        queries, keys = self._scored(block)
        keys = replace(self._rounded(keys, block), schedule=Schedule())
        pipelined(
            b, micro.unit, self.macro_kernel.rounded(queries), keys, partial(self._scorer, block)
        )
        weights = self._exponentials(block, scale)
        values = self._rounded(self._values(), block)
        pipelined(b, micro.unit, weights, values, partial(self._writer, block))

    def _scorer(self, block: _Block, panel: Expr) -> Write:
        b, operands = self.b, block.scoring.rows([*block.place, 0])
        columns = self._columns(panel, self.keys)

        def write(row: Expr, values: Sequence[Expr]) -> None:
            own, peaks = block.scoring.moved(operands, -2, row), self.in_lanes + row * b.lanes
            largest = peaks.load()
            for value, (column, mask) in zip(values, columns, strict=True):
                score = select(b, mask, block.scoring.apply(value, own, column, mask), -math.inf)
                (self.scores + row * self.score_row + column).store(score)
                largest = larger(b, score, largest)
            peaks.store(largest)

        return write

    def _exponentials(self, block: _Block, scale: Expr) -> Rows:
        """Also leaves in `totals` what each row's result is multiplied by."""
        b, micro, limits = self.b, self.kernel.micro_kernel, self.kernel.micro_kernel.scaling
        codes = room_for_rounded(b, micro, block.rows, self.kernel.block, self.keys)
        factor = limits.rows.peak if limits and limits.rows else 1.0
        for place, peaks in self._combined(block, tirx.Max):
            is_masked = tirx.EQ(peaks, splat(b, -math.inf))
            place.store(select(b, is_masked, 0.0, peaks) if self.heads.zeroes_nan else peaks)
        with b.loop(block.rows) as row:
            scores, shift = self.scores.at(row * self.score_row), b.let(splat(b, self.totals[row]))
            sums = b.variable(splat(b, 0.0))

            def read(column: Expr, mask: Expr) -> Expr:
                weight = exp_of_negative(b, b.let((scores + column).load(mask) - shift))
                weight = weight if mask is None else select(b, mask, weight, 0.0)
                sums.set(sums.get() + weight)
                return weight

            target = codes.plane(0).at(row * codes.stride)
            round_row(b, micro, read, self.keys, factor, target, codes.part_stride)
            (self.in_lanes + row * b.lanes).store(sums.get())
        for place, totals in self._combined(block, tirx.Add):
            own = b.let(scale / (totals * splat(b, factor)))
            # The largest weight is about 1, unless the row is masked whole or has a NaN.
            place.store(
                select(b, totals > splat(b, 0.5), own, 0.0) if self.heads.zeroes_nan else own
            )
        return replace(codes, steps=None)

    def _writer(self, block: _Block, panel: Expr) -> Write:
        columns = self._columns(panel, self.heads.value_size)

        def write(row: Expr, values: Sequence[Expr]) -> None:
            factor = splat(self.b, self.totals[row])
            for value, (column, mask) in zip(values, columns, strict=True):
                (block.output + row * block.stride + column).store(value * factor, mask)

        return write

    def _columns(self, panel: Expr, count: Expr) -> list[tuple[Expr, Expr]]:
        """Each of a panel's vectors, with its mask."""
        starts = [self.b.let(panel * self.width + i) for i in range(0, self.width, self.b.lanes)]
        return [(start, self.b.mask(0, count - start)) for start in starts]

    def _combined(
        self, block: _Block, combine: Callable[[Expr, Expr], Expr]
    ) -> Iterator[tuple[Pointer, Expr]]:
        """A loop over vectors of rows: their place in `totals`, and each one's lanes combined."""
        b = self.b
        with b.loop(divide_up(block.rows, b.lanes)) as i:
            rows = square_at(b, self.in_lanes + i * b.lanes**2)
            yield self.totals + i * b.lanes, across_each(b, rows, combine)
