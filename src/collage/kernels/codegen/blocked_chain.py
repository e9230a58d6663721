"""A chain between convolutions, in the host's blocked layout, which saves the reorders around it.

A vector is one pixel of a block of channels. Views may cut and join channels, and repeat pixels.
They are read where they lie. Only one that cuts blocks is gathered, a row at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.chain import TASK_ELEMENTS
from collage.kernels.codegen.epilogue import Access
from collage.kernels.codegen.indices import (
    Expr,
    blocked_strides,
    broadcast_shape,
    choose,
    divide,
    divide_up,
    dot,
    equal,
    least,
    most,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.program import evaluate
from collage.kernels.codegen.view import BoundView, View
from collage.kernels.program import Program

_NO_COLUMN = 62  # a shift that leaves nothing of a column's number


@dataclass(frozen=True)
class BlockedChain:
    program: Program
    operands: tuple[Access, ...]  # Vectors follow the channels.
    views: tuple[View | None, ...]  # of each operand

    def emit(self, b: Builder) -> None:
        views = {i: BoundView(b, view) for i, view in enumerate(self.views) if view}
        sizes = [
            views[i].sizes if i in views else access.sizes(b, 4)
            for i, access in enumerate(self.operands)
        ]
        for i in views:
            sizes[i] = [
                sizes[i][0],
                b.let(divide_up(sizes[i][1], b.lanes) * b.lanes),
                *sizes[i][2:],
            ]
        cutting = (i for i, view in enumerate(self.views) if view and view.cuts_blocks)
        gathered = {i: b.allocate("float32", sizes[i][3] * b.lanes) for i in cutting}
        batch, channels, height, width = shape = broadcast_shape(b, sizes)
        for access, own in zip(self.operands, sizes, strict=True):
            b.require(equal(own[1], channels if access.varies else 1))
            if access.is_one_pixel:
                b.require(equal(own[2] * own[3], 1))
        grid = [batch, b.let(divide(channels, b.lanes)), height]
        b.require(equal(grid[1] * b.lanes, channels))
        rows = b.let(prod(grid))
        rows_a_task = b.let(most(1, divide(TASK_ELEMENTS // b.lanes, most(width, 1))))
        b.launch(divide_up(rows, rows_a_task), output=shape)

        with b.loop(b.task * rows_a_task, least(rows, (b.task + 1) * rows_a_task)) as row:
            image, block, y = b.split(row, grid)
            starts, shifts = [], []
            for i, (access, own) in enumerate(zip(self.operands, sizes, strict=True)):
                pairs = zip((image, block * b.lanes, y), own, strict=False)
                place = [b.let(choose(equal(size, 1), 0, at)) for at, size in pairs]
                if i in gathered:
                    views[i].gather_blocked_row(place, gathered[i])
                    start, shift = gathered[i], 0
                elif i in views:
                    start, shift = views[i].blocked_row(place)
                else:
                    start, shift = _row(b, access, own, place), 0
                starts.append(start)
                shifts.append(b.let(choose(equal(own[3], 1), _NO_COLUMN, shift)))
            output = b.tensor("output").at(row * width * b.lanes)
            for x in b.unrolled(width, self.program.ways):

                def read(i: int, x: Expr = x) -> Expr:
                    step = b.lanes if self.operands[i].varies else 1
                    return self.operands[i].read(b, starts[i] + (x >> shifts[i]) * step, 0, None)

                (output + x * b.lanes).store(evaluate(self.program, b, read))


def _row(b: Builder, access: Access, sizes: Sequence[Expr], place: Sequence[Expr]) -> Pointer:
    strides = strides_of(b, sizes)
    strides = blocked_strides(b, strides) if access.varies else strides
    return b.tensor(access.name).at(dot(place, strides[:3]))
