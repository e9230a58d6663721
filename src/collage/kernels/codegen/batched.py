"""A product of two computed tensors, with its epilogue, for attention that is not one kernel.

A task takes `block` rows of one matrix. Its thread packs the right matrix once. Transposes in
front become strides.
"""

import math
from dataclasses import dataclass

from collage.kernels.codegen.attention import Factor
from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import broadcast_shape, divide_up, dot, equal, least, odd_lines
from collage.kernels.codegen.strided import moved

_DEPTH_AT_ONCE = 256  # of a panel, which stays in the first-level cache
_DEPTHS_A_STEP = 4


@dataclass(frozen=True)
class BatchedProduct:
    left: Factor  # The elements of each row lie side by side.
    right: Factor
    is_right_transposed: bool  # Here those of each column do.
    epilogue: Epilogue
    tile: Tile
    block: int

    def emit(self, b: Builder) -> None:
        left, right = (moved(b, own.name, own.rank, own.moves) for own in (self.left, self.right))
        batch = broadcast_shape(b, [left.sizes[:-2], right.sizes[:-2]])
        (rows, depth), columns = left.sizes[-2:], right.sizes[-1]
        b.require(equal(right.sizes[-2], depth), depth > 0)
        shape, width = [*batch, rows, columns], self.tile.vectors * b.lanes
        epilogue, blocks = self.epilogue.bind(b, shape), b.let(divide_up(rows, self.block))
        padded, count = b.let(divide_up(depth, b.lanes) * b.lanes), b.let(divide_up(columns, width))
        pitch, sums_pitch = odd_lines(b, padded), odd_lines(b, count * width)
        packed_rows, sums = (b.allocate("float32", self.block * n) for n in (pitch, sums_pitch))
        panels = b.allocate("float32", count * width * padded)
        b.launch(math.prod(batch, start=blocks), output=shape)

        macro_kernel = MacroKernel(b, FLOAT32, self.tile)
        matrix, block = b.split(b.task, [0, blocks])
        place, first = b.split(matrix, batch), b.let(block * self.block)
        with b.when(b.claim_scratch(matrix)):
            start = right.start.at(dot(place, right.strides[:-2]))
            if self.is_right_transposed:
                macro_kernel.pack_columns(panels, depth, columns, start, right.strides[-1], padded)
            else:
                macro_kernel.pack_panels(panels, depth, columns, start, right.strides[-2], padded)
        own = b.let(least(self.block, rows - first))
        with b.loop(own) as row:
            source = left.start.at(dot([*place, first + row], left.strides[:-1]))
            for column, mask in b.vectors(depth):
                (packed_rows + row * pitch + column).store((source + column).load(mask))
        sizes = own, self.block, padded, pitch
        macro_kernel.multiply(
            Rows(lambda _: packed_rows, *sizes, run=_DEPTHS_A_STEP, run_stride=_DEPTHS_A_STEP),
            Panels(panels, count, self.tile.vectors, padded, Schedule(_DEPTH_AT_ONCE)),
            Sums(lambda _: sums, sums_pitch),
        )
        with b.loop(own) as row:
            output = b.tensor("output").at((matrix * rows + first + row) * columns)
            operands = epilogue.rows([*place, first + row, 0])
            for column, mask in b.vectors(columns, epilogue.ways):
                value = (sums + row * sums_pitch + column).load()
                (output + column).store(epilogue.apply(value, operands, column, mask), mask)
