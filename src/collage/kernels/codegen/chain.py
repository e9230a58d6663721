"""Memory-bound chains as one kernel: element-wise ops, softmax and normalisations.

The output is computed row by row. Without reductions a row is as many trailing axes as
broadcasting allows; with them it is the last axis, read once more for each reduction while it
is in the cache. An operand that is transposed, sliced, resized or joined is gathered a row at a
time, and a layout change at the end decides where rows are stored. All sizes are the call's own.
There are no knobs. Besides its result, a chain may store values from on the way: its taps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.destination import Destination
from collage.kernels.codegen.epilogue import Access
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    any_of,
    broadcast_shape,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    least,
    most,
    odd_lines,
    remainder,
    strides_of,
)
from collage.kernels.codegen.program import evaluate, reduce_row
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.view import Band, BoundView, View
from collage.kernels.program import Program, Slot
from collage.kernels.sizes import LINE

TASK_ELEMENTS = 8192


@dataclass(frozen=True)
class Chain:
    program: Program
    operands: tuple[Access, ...]
    rank: int
    views: tuple[View | None, ...]  # of each operand. A view has an input for each piece.
    destination: Destination
    taps: tuple[tuple[str, Slot], ...] = ()  # further outputs, each as large as the result

    @property
    def _merges_axes(self) -> bool:
        return not (self.program.reductions or any(self.views) or self.destination.order)

    def emit(self, b: Builder) -> None:
        views = {i: BoundView(b, view) for i, view in enumerate(self.views) if view}
        sizes = [
            [1] * (self.rank - a.rank) + views[i].sizes if i in views else a.sizes(b, self.rank)
            for i, a in enumerate(self.operands)
        ]
        shape = broadcast_shape(b, sizes)
        for _, slot in self.taps:
            own = broadcast_shape(b, [sizes[i] for i in self.program.operands_of(slot)])
            b.require(*map(equal, own, shape))
        destination = self.destination.bind(b, shape)
        outer, width = self._rows(b, sizes, shape)
        rows = b.let(math.prod(outer, start=tirx.const(1, "int64")))
        banded = [i for i, view in enumerate(self.views) if view and view.swaps_last_axes]
        turns = self.destination.swaps_last_axes
        unit = LINE if banded or turns else 1  # of a task's rows
        longest = width if self.program.reductions else TASK_ELEMENTS // unit
        pieces = 1 if self.program.reductions else b.let(divide_up(most(width, 1), longest))
        rows_a_task = b.let(most(1, divide(TASK_ELEMENTS // unit, most(width, 1))) * unit)
        pitch = odd_lines(b, longest)
        tasks = divide_up(rows, rows_a_task) * pieces
        b.launch(tasks, output=destination.shape, **{name: shape for name, _ in self.taps})

        strides = [strides_of(b, operand, broadcast=True) for operand in sizes]
        tensors = [
            b.allocate("float32", unit * pitch) if i in views else b.tensor(access.name)
            for i, access in enumerate(self.operands)
        ]
        block, piece = b.split(b.task, [0, pieces])
        start = b.let(piece * longest)
        count = least(longest, width - start)
        # What a reduction has read is kept for the later passes, if it is slow to work out.
        arguments = (self.program.instructions[s].arguments[0] for s in self.program.reductions)
        kept = {slot: b.allocate("float32", pitch) for slot in arguments if self._is_slow(slot)}
        results = Band(b.allocate("float32", b.lanes * pitch), pitch) if turns else None
        low, high = b.let(block * rows_a_task), b.let(least(rows, (block + 1) * rows_a_task))
        with b.loop(low, high) as row:
            place = b.split(row, outer)
            sources = [t.at(dot(place, s)) for t, s in zip(tensors, strides, strict=True)]
            for i, view in views.items():
                first, wanted = (start, count) if self.operands[i].varies else (0, 1)
                if i in banded:
                    band, is_first = Band(tensors[i], pitch), equal(row, low)
                    copy = view.row_in_band(place[:-1], first, wanted, band, is_first)
                else:
                    view.copy(place[:-1], first, wanted, copy := tensors[i])
                sources[i] = copy.at(0 - first)
            fixed = {
                i: access.read(b, sources[i], 0, None)
                for i, access in enumerate(self.operands)
                if not access.varies
            }
            known: dict[Slot, Expr] = {}
            filled: set[Slot] = set()

            def value_at(column: Expr, mask: Expr, slot: Slot = -1) -> Expr:
                def read(i: int) -> Expr:
                    if i in fixed:
                        return fixed[i]
                    return self.operands[i].read(b, sources[i], column, mask)

                stored = {own: (kept[own] + column).load() for own in filled}
                value = evaluate(self.program, b, read, slot=slot, known=known | stored)
                if slot in kept and slot not in filled:
                    (kept[slot] + column).store(value)
                return value

            for slot in self.program.reductions:
                known[slot] = reduce_row(self.program, b, slot, width, value_at)
                filled |= kept.keys() & self.program.instructions[slot].arguments
            for column, mask in b.vectors(count, self.program.ways):
                offset = row * width + start + column
                for name, slot in self.taps:
                    (b.tensor(name) + offset).store(value_at(start + column, mask, slot), mask)
                value, target = value_at(start + column, mask), destination.output + offset
                if results:
                    (results.start + remainder(place[-2], b.lanes) * pitch + column).store(value)
                    continue
                if self.destination.order:
                    target = destination.at([*place[:-1], start + column])
                destination.store(target, value, mask)
            if results:
                ends = any_of(equal(row + 1, high), equal(place[-2] + 1, shape[-2]))
                destination.store_band(results, [*place[:-1], start], count, row - low, ends)

    def _is_slow(self, slot: Slot) -> bool:
        needed = self.program.needs(slot, self.program.reductions)
        return any(self.program.instructions[own].op == "exp" for own in needed)

    def _rows(
        self, b: Builder, sizes: Sequence[Sequence[Expr]], shape: Sequence[Expr]
    ) -> tuple[list[Expr], Expr]:
        """The sizes of the axes that count rows, and the length of a row."""
        outer, width, in_row = list(shape), 1, all_of()
        for axis in reversed(range(self.rank)):
            fits = (
                equal(operand[axis], shape[axis] if access.varies else 1)
                for operand, access in zip(sizes, self.operands, strict=True)
            )
            in_row = b.let(all_of(in_row, *fits))
            width = b.let(width * choose(in_row, shape[axis], 1))
            outer[axis] = b.let(choose(in_row, 1, shape[axis]))
            if not self._merges_axes:
                b.require(in_row)
                break
        return outer, width
