"""The sink of a direct ConvTranspose in blocks whose taps are its strides, as in an upsampling.

Each pixel becomes a square that overlaps no other. Its sums are [line][block][column][lane].
"""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.few_filters import PhaseSource
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Place, Sums
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.indices import Expr, blocked_strides, dot, strides_of
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.direct import Pixels


@dataclass(frozen=True)
class Squares:
    filters: int  # with the spare ones
    epilogue: Epilogue

    def bind(self, b: Builder, gemm: Gemm, source: PhaseSource) -> "_BoundSquares":
        return _BoundSquares(self, b, gemm, source)


class _BoundSquares:
    def __init__(self, sink: Squares, b: Builder, gemm: Gemm, source: PhaseSource) -> None:
        self.b, self.gemm, self.grid, self.blocks = b, gemm, source.grid, sink.filters // b.lanes
        self.tall, self.wide = (axis.phases for axis in source.axes)
        self.shape = [source.grid[0], sink.filters, *source.output_sizes]
        self.epilogue, self.width = sink.epilogue.bind(b, self.shape), gemm.tile.vectors * b.lanes
        self.strides = blocked_strides(b, strides_of(b, self.shape))
        self.results = b.allocate("float32", gemm.tile.rows * self.width)

    def sums(self, share: Share, rows: Pixels, chunk: Expr) -> Sums:
        b, step = self.b, self.wide * self.b.lanes
        y, x = b.split(rows.first, self.grid[1:])

        def targets(place: Place) -> Iterator[tuple[Expr, list[Expr], Pointer]]:
            """A loop over a tile's vectors, with where each one's first pixel goes."""
            with b.loop(place.tile.vectors) as vector:
                number = self.gemm.first_vector(chunk) + vector
                line, block, column = b.split(number, [0, self.blocks, self.wide])
                pixel = y * self.tall + line, (x + place.row) * self.wide + column
                here = [rows.image, block * b.lanes, *map(b.let, pixel)]
                yield vector, here, b.tensor("output").at(dot(here, self.strides))

        def prefetch(place: Place) -> None:
            for _, _, target in targets(place):
                for row in range(place.tile.rows):
                    (target + row * step).prefetch(to_write=True)

        def finish(place: Place) -> None:
            for vector, here, target in targets(place):
                starts = self.epilogue.rows(here)
                for row in b.in_groups(range(place.tile.rows), self.epilogue.ways):
                    value = (self.results + row * self.width + vector * b.lanes).load()
                    operands = self.epilogue.moved(starts, -1, row * self.wide)
                    (target + row * step).store(self.epilogue.apply(value, operands, 0))

        return Sums(lambda plane: self.results, self.width, prefetch, finish)

    def finish(self, share: Share, rows: Pixels, chunk: Expr) -> None:
        """Each tile has been stored already."""

    def check(self) -> None:
        pass
