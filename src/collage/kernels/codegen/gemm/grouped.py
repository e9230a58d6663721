"""Weights of four to eight bits, in groups of depths that each have a step of their own.

The rows are rounded to bytes in the same groups. A group's products are added as integers, and
then scaled into float totals. Codes are unsigned, and lie in planes of 8, 4, 2 and 1 bits:

    weights   [panel][run of 32 depths][plane][line][a tile's width], each word four bytes
    steps     [panel][group][a tile's width], in float32 or bfloat16. `zeros` are bytes, likewise.
    a row     [group][its codes, in the order `depth_order`; its step; minus its offset]
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add, or_

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.scaling import RUN
from collage.kernels.codegen.gemm.units import Tile, TileProduct, Totals, VectorUnit
from collage.kernels.codegen.indices import Expr, divide, negated
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    bits_of,
    broadcast,
    converted,
    first_lane,
    fma,
    from_bits,
    hadamard,
    integers,
    joined,
    larger,
    peak,
    reduced,
    select,
    shorts,
    shuffle,
    splat,
    total,
    unary,
)
from collage.plan.machine import Isa

_WORDS = RUN // 4
_FACTS = 2  # words behind a group of a row
_STEPS_AHEAD = 512  # that are prefetched
_NEGLIGIBLE, _HUGE = 1e-30, 1e30


def planes_of(bits: int) -> list[tuple[int, int]]:
    """Each one's width, and its lowest bit in a code."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(width, sum(widths[:number])) for number, width in enumerate(widths)]


def depth_order(bits: int) -> list[int]:
    """Of a run. A line's low halves make one word and its high ones the next, as in MatMulNBits."""
    return (
        list(range(RUN)) if bits == 8 else [i // 8 * 8 + i % 4 * 2 + i // 4 % 2 for i in range(RUN)]
    )


@dataclass(frozen=True)
class GroupedUnit(VectorUnit):
    """`multiply_add` takes the unsigned weights first. With `widen`, it adds up in 16 bits."""

    widen: Callable[[Builder, Expr, Expr], Expr] | None = field(default=None, repr=False)
    bits: int = 8
    group: int = RUN

    @property
    def lines(self) -> int:
        """Of a panel, for one group."""
        return self.bits * self.group // RUN

    def tiles(self, isa: Isa) -> list[Tile]:
        return [Tile(4, 3), Tile(6, 2)] if isa.registers >= 32 else [Tile(5, 2)]

    def multiply(self, b: Builder, work: TileProduct) -> None:
        width = work.tile.vectors * b.lanes
        # The other tensors are laid out as the weights are, with fewer lines.
        first = b.let(divide(work.panel.offset, self.lines))
        steps, zeros = (b.tensor(n).at(first) if b.has(n) else None for n in ("steps", "zeros"))
        assert steps
        starts = [splat(b, 0.0)] * work.tile.vectors
        if b.has("biases"):
            biases = b.tensor("biases").at(divide(first, work.iterations))
            starts = [(biases + v * b.lanes).load() for v in range(work.tile.vectors)]
        totals = {(row, v): b.variable(starts[v]) for row, v in work.cells}
        with b.loop(work.iterations) as i:
            work.prefetch(i)
            left = work.run(i).hoisted()
            (steps + i * width + _STEPS_AHEAD).prefetch()
            facts = [
                left + row * work.strides[0] + self.group // 4 for row in range(work.tile.rows)
            ]
            offsets = [broadcast(b, tirx.reinterpret("int32", own[1])) for own in facts]
            firsts = [integers(b, 0)] * len(facts) if zeros else offsets
            sums = {(row, v): b.variable(firsts[row]) for row, v in work.cells}
            if work.unpacked:
                self._add_bytes(
                    b, work, work.unpacked.at(i * (self.group // 4) * width), left, sums
                )
            else:
                self._add_group(b, work, work.panel.at(i * self.lines * width), left, sums)
            for v in range(work.tile.vectors):
                step = (steps + i * width + v * b.lanes).load()
                if steps.dtype == "uint16":
                    step = from_bits(b, converted(step, "int32") << integers(b, 16))
                zero = zeros and b.let(
                    converted((zeros + i * width + v * b.lanes).load(), "float32")
                )
                for row, own in enumerate(facts):
                    value = converted(sums[row, v].get(), "float32")
                    if zeros:
                        value = fma(b, zero, converted(offsets[row], "float32"), value)
                    factor = splat(b, tirx.reinterpret("float32", own[0]))
                    totals[row, v].set(fma(b, value * factor, step, totals[row, v].get()))
        work.finish(b, {cell: own.get() for cell, own in totals.items()})

    def unpacked(self, b: Builder, panel: Pointer, width: int, lines: int) -> Pointer | None:
        """For many rows. Without VNNI, doing that for each tile would take half of the time."""
        if not self.widen:
            return None
        runs = lines // self.bits
        codes = b.allocate("uint8x4", runs * _WORDS * width)
        with b.loop(runs) as run, b.loop(width // b.lanes) as v:
            source = panel + run * self.bits * width + v * b.lanes
            for word in range(_WORDS):
                target = codes + (run * _WORDS + word) * width + v * b.lanes
                target.store(self._codes(b, source, width, word))
        return codes

    @property
    def _together(self) -> int:
        """So many words' pairs of products fit 16 bits."""
        return min(_WORDS, 256 >> self.bits + 1) if self.widen else 1

    def _add_bytes(
        self, b: Builder, work: TileProduct, codes: Pointer, left: Pointer, sums: Totals
    ) -> None:
        """The registers hold either the sums, or a whole run's parts of them."""
        assert self.widen
        vectors, is_deep = range(work.tile.vectors), self._together == _WORDS
        words = range(1 if is_deep else min(self._together, 2))
        with b.loop(self.group // RUN) as run:
            parts = {cell: b.variable(shorts(b, 0)) for cell in sums}
            with b.loop(_WORDS // len(words)) as step:
                first = b.let(run * _WORDS + step * len(words))
                lines = [codes + (first + i) * len(vectors) * b.lanes for i in words]
                weights = [[(line + v * b.lanes).load() for line in lines] for v in vectors]
                for row in range(work.tile.rows):
                    xs = [
                        b.let(broadcast(b, left[row * work.strides[0] + first + i])) for i in words
                    ]
                    for v in vectors:
                        part = parts[row, v].get() if is_deep else shorts(b, 0)
                        for own, x in zip(weights[v], xs, strict=True):
                            part = b.let(self.multiply_add(b, own, x, part))
                        if is_deep:
                            parts[row, v].set(part)
                        else:
                            sums[row, v].set(self.widen(b, part, sums[row, v].get()))
            for cell, own in sums.items() if is_deep else ():
                own.set(self.widen(b, parts[cell].get(), own.get()))

    def _add_group(
        self, b: Builder, work: TileProduct, lines: Pointer, left: Pointer, sums: Totals
    ) -> None:
        tile, width, together = work.tile, work.tile.vectors * b.lanes, self._together
        with b.loop(self.group // RUN) as run:
            start, share = lines + run * self.bits * width, self.bits * width // _WORDS
            for first in range(0, _WORDS, together):
                parts = {cell: b.variable(shorts(b, 0)) for cell in sums} if self.widen else sums
                for word in range(first, first + together):
                    work.fetch_ahead(start, word * share, (word + 1) * share)
                    columns = range(0, width, b.lanes)
                    codes = [self._codes(b, start + column, width, word) for column in columns]
                    for row in range(tile.rows):
                        x = b.let(broadcast(b, left[row * work.strides[0] + run * _WORDS + word]))
                        for v, own in enumerate(codes):
                            parts[row, v].set(self.multiply_add(b, own, x, parts[row, v].get()))
                if self.widen:
                    for cell, own in sums.items():
                        own.set(self.widen(b, parts[cell].get(), own.get()))

    def _codes(self, b: Builder, lines: Pointer, width: int, word: int) -> Expr:
        """One word of a run, for a vector of columns."""
        if self.bits == 8:
            return (lines + word * width).load()
        fields = []
        for size, lowest in planes_of(self.bits):
            line, shift = divmod(word * size, 8)
            x = bits_of(b, (lines + (lowest + line) * width).load())
            x = (
                x >> integers(b, shift - lowest)
                if shift >= lowest
                else x << integers(b, lowest - shift)
            )
            fields.append(x & integers(b, 0x01010101 * ((1 << size) - 1 << lowest)))
        return b.let(tirx.reinterpret(f"uint8x{4 * b.lanes}", reduce(or_, fields)))

    def rounded(
        self,
        b: Builder,
        rows: Rows,
        read: Callable[[Expr], Callable[[Expr, Expr], Expr]],
        is_new: Expr,
    ) -> Rows:
        """As MatMulNBits rounds them. They are conditioned first if the kernel has that tensor."""
        groups, words = rows.depth // self.group, self.group // 4 + _FACTS
        codes = b.allocate("int8x4", rows.most * groups * words)
        with b.when(is_new), b.outlined(), b.loop(rows.count) as row:
            source = read(row)

            def round_(group: Expr) -> Expr:
                depths = [group * self.group + i for i in range(0, self.group, b.lanes)]
                floats = _conditioned(b, [source(depth, None) for depth in depths], depths)
                return self._round(b, floats, codes.at((row * groups + group) * words))

            sizes = reduced(b, map(round_, b.unrolled(groups, 2)), add, 0.0)
            b.require(negated(b.any_lane(negated(sizes < splat(b, _HUGE)))))
        own = Rows(lambda plane: codes, rows.count, rows.most, groups * self.lines, groups * words)
        return replace(own, run=self.lines, run_stride=words, may_be_few=rows.may_be_few)

    def _round(self, b: Builder, floats: list[Expr], target: Pointer) -> Expr:
        """Gives a sum of their magnitudes, which shows NaN."""
        sizes = [unary(b, "fabs", x) for x in floats]
        largest = peak(b, reduce(lambda x, y: larger(b, x, y), sizes))
        factor = select(b, largest > splat(b, _NEGLIGIBLE), splat(b, 127.0) / largest, 0.0)
        whole = [b.let(converted(unary(b, "rint", x * factor), "int32")) for x in floats]
        count = RUN // b.lanes
        for run in range(self.group // RUN):
            in_bytes = b.let(converted(joined(b, whole[run * count :][:count]), "int8"))
            (target + run * _WORDS).store_words(shuffle(b, [in_bytes], depth_order(self.bits)))
        zero = 1 if b.has("zeros") else 1 << self.bits - 1
        facts = largest / splat(b, 127.0), total(b, sum(whole[1:], whole[0])) * integers(b, -zero)
        for number, fact in enumerate(facts):
            target[self.group // 4 + number] = tirx.reinterpret("int8x4", first_lane(b, fact))
        return sum(sizes[1:], sizes[0])


def _conditioned(b: Builder, floats: list[Expr], depths: list[Expr]) -> list[Expr]:
    if not b.has("conditioning"):
        return floats
    pairs = (b.tensor("conditioning") + 2 * depth for depth in depths)
    centred = [
        fma(b, x, own.load(), (own + b.lanes).load()) for x, own in zip(floats, pairs, strict=True)
    ]
    return hadamard(b, centred, 1)
