"""The ways to multiply a tile: in vector registers: plainly, or in 16 bits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import cycle, product
from math import gcd
from typing import ClassVar

from collage.kernels.codegen.builder import Builder, Variable
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS, RUN
from collage.kernels.codegen.indices import Expr, choose, equal, negated, remainder
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import broadcast, converted, fma, splat
from collage.kernels.sizes import ceil_div, round_up
from collage.plan.machine import Isa

Cell = tuple[int, int]  # of a tile: a row and a vector
Totals = Mapping[Cell, Variable]

_UNROLLED = 4  # steps, with 32 registers: over more, LLVM loads so far ahead that it spills
_CHAINS = 8  # of sums that do not wait for each other, to keep the multipliers busy


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers while the depth passes."""

    rows: int
    vectors: int


@dataclass(frozen=True)
class Scales:
    """What turns a tile's sums of codes, or of balanced floats, into the product."""

    rows: Pointer | None  # their steps
    columns: Pointer  # their steps, first sums and biases, each a tile's width
    has_offset: bool
    row_offsets: Sequence[Pointer] = ()  # the first sums of balanced rows, for the vectors in turn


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
    is_first: Expr = None  # Unless this holds or is None, the product is added to the sums.
    prefetch: Callable[[Expr], None] = lambda iteration: None  # in each iteration
    is_few: bool = False  # The rows are so few that each sum needs several chains.
    scales: Scales | None = None
    run_starts: Pointer | None = None  # of each iteration, in place of its stride
    part_stride: Expr = 0
    unpacked: Pointer | None = None  # the panel's codes as bytes, if they are stored in fewer bits
    is_last: Expr = None  # If it is given, the sums are scaled only once it holds.
    lines_ahead: int = 0  # of the panel, if it is read once and comes from memory

    def fetch_ahead(self, weights: Pointer, start: int, end: int) -> None:
        """For these words of the panel, just as they are read. A burst would stall the loads."""
        words = range(round_up(start, weights.line), end, weights.line)
        for word in words if self.lines_ahead else ():
            (weights + word + self.lines_ahead * weights.line).prefetch(cache_level=2)

    def run(self, iteration: Expr) -> Pointer:
        """The first row's words in an iteration."""
        starts = self.run_starts
        offset: int = starts[iteration] if starts else iteration * self.strides[1]
        return self.left + offset

    @property
    def cells(self) -> list[Cell]:
        return list(product(range(self.tile.rows), range(self.tile.vectors)))

    def place(self, b: Builder, row: Expr, vector: int) -> Pointer:
        offset: int = row * self.sums_stride + vector * b.lanes
        return self.sums + offset

    def zeros(self, b: Builder) -> Expr:
        """Of the type that the products are added in."""
        are_codes = self.scales and self.scales.rows and not self.scales.row_offsets
        dtype = "int32" if are_codes else self.sums.dtype
        return tirx.Broadcast(tirx.const(0, dtype), b.lanes)

    def finish(self, b: Builder, totals: Mapping[Cell, Expr]) -> None:
        """Set the sums to these totals, or add the totals to them."""
        if self.scales and self.is_last is None:
            self.scale(b, self.scales, range(self.tile.rows), lambda *cell: totals[cell])
            return
        places = {cell: self.place(b, *cell) for cell in totals}
        own = {cell: b.variable(total) for cell, total in totals.items()}
        if self.is_first is not None:
            with b.when(negated(self.is_first)):
                for cell, total in own.items():
                    total.set(total.get() + places[cell].load())
        if self.scales:
            with b.when(self.is_last):
                whole = replace(self, is_first=None, is_last=None)
                whole.finish(b, {cell: total.get() for cell, total in own.items()})
        with b.otherwise() if self.scales else nullcontext():
            for cell, place in places.items():
                place.store(own[cell].get())

    def scale(
        self, b: Builder, scales: Scales, rows: Iterable[Expr], total: Callable[[Expr, int], Expr]
    ) -> None:
        """Like `finish`, for the sums of codes that `total` gives for a row and a vector."""
        width = self.tile.vectors * b.lanes
        steps, first_sums, biases = (scales.columns + fact * width for fact in range(COLUMN_FACTS))
        addends, stride, kept = biases, 0, 1.0
        if self.is_first is not None:  # Choosing the addends takes half the code of a branch.
            addends = b.either(self.is_first, biases, self.sums)
            stride = b.let(choose(self.is_first, 0, self.sums_stride))
            kept = b.let(converted(choose(self.is_first, 1, 0), "float32"))
        columns = range(0, width, b.lanes)
        factors = [(steps + column).load() for column in columns]
        for row in rows:
            step = scales.rows and b.let(splat(b, scales.rows[row]))
            for v, column in enumerate(columns):
                value = converted(total(row, v), "float32")
                if scales.has_offset:
                    value = fma(b, (first_sums + column).load(), kept, value)
                if scales.row_offsets:
                    value = fma(
                        b, scales.row_offsets[v % len(scales.row_offsets)][row], kept, value
                    )
                value = value * step if scales.rows else value
                addend = (addends + row * stride + column).load()
                self.place(b, row, v).store(fma(b, value, factors[v], addend))


@dataclass(frozen=True)
class VectorUnit:
    """Each step broadcasts one word of each row, and multiplies it into one line of the panel."""

    # (b, a row's word in every lane, weights, sums) -> sums
    multiply_add: Callable[[Builder, Expr, Expr, Expr], Expr] = field(repr=False)
    temporaries: int = 0  # registers that it needs

    row_step: ClassVar[int] = 1
    depth_step: ClassVar[int] = 1
    header: ClassVar[int] = 0  # lines of a panel in front of each run of `depth_step` words
    parts: ClassVar[int] = 1

    def tiles(self, isa: Isa) -> list[Tile]:
        """Those that fill the registers."""
        if isa.registers >= 32:
            return [Tile(rows - bool(self.temporaries), v) for rows, v in ((12, 2), (6, 4))]
        free = isa.registers - 1 - self.temporaries  # One holds a row's word.
        return [Tile(free // vectors - 1, vectors) for vectors in (2, 3)]

    def start(self, b: Builder) -> None:
        pass

    def multiply(self, b: Builder, work: TileProduct) -> None:
        width, steps = self.parts * work.tile.vectors * b.lanes, work.steps
        cells, zeros = work.cells, work.zeros(b)
        unrolled = steps if b.isa.registers < 32 else gcd(steps, _UNROLLED)
        unrolled = unrolled if self.parts == 1 else 1
        runs = range(0, unrolled := max(unrolled, self.depth_step), self.depth_step)
        copies = min(len(runs), ceil_div(_CHAINS, len(cells))) if work.is_few else 1
        totals = [{cell: b.variable(zeros) for cell in cells} for _ in range(copies)]
        with b.loop(work.iterations) as i:
            work.prefetch(i)
            with b.loop(steps // unrolled) as part:
                line = work.panel.at((i * steps + part * unrolled) * width)
                left = work.run(i).at(part * unrolled * work.strides[2])
                for step, own in zip(runs, cycle(totals), strict=False):
                    work.fetch_ahead(line, step * width, (step + self.depth_step) * width)
                    self._run(b, work, left + step * work.strides[2], line + step * width, own)
        first, *others = totals
        work.finish(b, {c: sum((own[c].get() for own in others), first[c].get()) for c in cells})

    def _run(
        self, b: Builder, work: TileProduct, left: Pointer, line: Pointer, totals: Totals
    ) -> None:
        """Adds the products of `depth_step` words."""
        for depth, weights in enumerate(self.weights(b, line, work.tile.vectors)):
            for row in range(work.tile.rows):
                word = b.let(broadcast(b, left[row * work.strides[0] + depth]))
                for vector, weight in enumerate(weights):
                    total = totals[row, vector]
                    total.set(self.multiply_add(b, word, weight, total.get()))

    def weights(self, b: Builder, line: Pointer, vectors: int) -> Iterator[list[Expr]]:
        """Those that meet each of the rows' words in a step."""
        yield [(line + v * b.lanes).load() for v in range(vectors)]


@dataclass(frozen=True)
class DeepUnit(VectorUnit):
    """Without VNNI, widening each pair of byte products would take a third of the time.

    So a run of them is added in 16 bits first, on top of the sums that its header holds.
    `multiply_add` does that for one word, and `widen` adds the two halves to the 32-bit sums.
    """

    widen: Callable[[Builder, Expr, Expr], Expr] = field(repr=False, kw_only=True)

    depth_step: ClassVar[int] = RUN // 4
    header: ClassVar[int] = 1

    def multiply(self, b: Builder, work: TileProduct) -> None:
        tile, lanes, (row_stride, iteration_stride, _) = work.tile, b.lanes, work.strides
        width = tile.vectors * lanes
        # The halves fill the registers. The totals move between two places in memory, as LLVM
        # would spill a second copy of what it sees being stored and loaded again.
        even, odd = (b.allocate("int32", tile.rows * width) for _ in range(2))

        def totals(runs: Expr) -> Pointer:
            return b.either(equal(remainder(runs, 2), 0), even, odd)

        places = {(row, v): row * width + v * lanes for row, v in work.cells}
        for place in places.values():
            (even + place).store(work.zeros(b))
        with b.loop(work.iterations) as i:
            work.prefetch(i)
            run, left = work.panel.at(i * work.steps * width), work.left.at(i * iteration_stride)
            work.fetch_ahead(run, 0, work.steps * width)

            def products(step: Expr, sums: Callable[[Cell], Expr]) -> Iterator[tuple[Cell, Expr]]:
                line = run + (step + 1) * width
                weights = [(line + v * lanes).load() for v in range(tile.vectors)]
                for row in range(tile.rows):
                    word = b.let(broadcast(b, left[row * row_stride + step]))
                    for v, weight in enumerate(weights):
                        yield (row, v), self.multiply_add(b, word, weight, sums((row, v)))

            def header(cell: Cell) -> Expr:
                return tirx.reinterpret(f"int16x{2 * lanes}", (run + cell[1] * lanes).load())

            halves = {cell: b.variable(half) for cell, half in products(0, header)}
            with b.loop(1, self.depth_step) as step:
                for cell, half in products(step, lambda cell: halves[cell].get()):
                    halves[cell].set(half)
            old, new = totals(i), totals(i + 1)
            for cell, place in places.items():
                (new + place).store(self.widen(b, halves[cell].get(), (old + place).load()))
        last = totals(work.iterations)
        work.finish(b, {cell: (last + place).load() for cell, place in places.items()})
