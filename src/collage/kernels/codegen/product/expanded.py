"""The source of a bottleneck's last layer, which computes the wide layers in front of it.

A pointwise convolution expands the channels, a depthwise one may follow, and the direct product
narrows them again. A task goes down a band of the image a row at a time, so the wide image is
never stored: a ring holds just the rows that the depthwise window spans.

The first layer's weights are the tensor `expansion`, in panels of one width.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder, Variable
from collage.kernels.codegen.depthwise import BoundDepthwise, Depthwise
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.operands import Panels, Place, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.tasks import Share, Tasks
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import (
    Expr,
    divide_up,
    equal,
    least,
    most,
    odd_lines,
    remainder,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.direct import Pixels
from collage.kernels.sizes import padded_stride


@dataclass(frozen=True)
class ExpandedRows:
    channels: int  # of the input
    tile: Tile
    epilogue: Epilogue
    depthwise: Depthwise | None
    band: int  # the most rows of the output that a task takes

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundExpandedRows":
        return _BoundExpandedRows(self, b, gemm)


class _BoundExpandedRows:
    def __init__(self, source: ExpandedRows, b: Builder, gemm: Gemm) -> None:
        self.source, self.b, self.micro_kernel = source, b, gemm.micro_kernel
        batch, channels, self.height, self.width = b.shape("input", 4)
        b.require(equal(channels, source.channels))
        self.depth, self.blocks = gemm.weights.depth, gemm.weights.depth // b.lanes
        wide = [batch, self.depth, self.height, self.width]
        self.epilogue = source.epilogue.bind(b, wide)
        self.depthwise = source.depthwise.bind(b, wide) if source.depthwise else None
        self.grid = [batch, *(self.depthwise.pixels if self.depthwise else wide[2:])]
        # A row lies as [block of channels][pixel][lane], in the ring and on the stage.
        self.ring_pitch, self.pitch = (
            odd_lines(b, n * b.lanes) for n in (self.width, self.grid[2])
        )
        self.slots = source.depthwise.windows[0].extent if source.depthwise else 0
        self.ring = b.allocate("float32", self.slots * self.blocks * self.ring_pitch)
        self.stage = b.allocate("float32", self.blocks * self.pitch)
        self.sums_stride = padded_stride(source.tile.vectors * b.lanes)
        self.sums = b.allocate("float32", source.tile.rows * self.sums_stride)

    def tasks(self, chunks: int) -> Tasks:
        b, rows = self.b, self.b.let(self.grid[0] * self.grid[1])
        bands = divide_up(rows, self.source.band * b.threads) * b.threads
        return Tasks(rows, b.let(least(rows, bands)), chunks, 1)

    def pack(self, share: Share) -> None:
        """Each row is computed just before it is multiplied."""

    def rows(self, share: Share) -> Iterator[Pixels]:
        b, width = self.b, self.grid[2]
        with b.runs(share.first, share.end, self.grid[:2]) as ((image, top), _, count):
            expanded = b.variable(0)  # The input's rows above this one are done with.
            with b.loop(top, top + count) as y:
                if self.depthwise:
                    self._filter(self.depthwise, image, y, expanded)
                else:
                    self._expand(image, y, self.stage, self.pitch)
                yield Pixels(
                    *(lambda _: self.stage, width, 0, self.depth, b.lanes),
                    run=b.lanes,
                    run_stride=self.pitch,
                    edge="overlapping",
                    image=image,
                    first=b.let(y * width),
                )

    def _slot(self, y: Expr) -> Pointer:
        return self.ring.at(remainder(y, self.slots) * self.blocks * self.ring_pitch)

    def _filter(self, depthwise: BoundDepthwise, image: Expr, y: Expr, expanded: Variable) -> None:
        b, tall = self.b, depthwise.windows[0]
        top = b.let(y * tall.stride - tall.before(self.height))
        with b.loop(most(expanded.get(), top), least(self.height, top + self.slots)) as row:
            self._expand(image, row, self._slot(row), self.ring_pitch)
            expanded.set(row + 1)
        with b.loop(self.blocks) as block:
            target = self.stage.at(block * self.pitch)
            depthwise.run(
                *(block, [image, y, 0], self.grid[2]),
                lambda i, x: (target + i * b.lanes).store(x),
                line_at=lambda row: self._slot(row).at(block * self.ring_pitch),
            )

    def _expand(self, image: Expr, y: Expr, into: Pointer, pitch: Expr) -> None:
        b, lanes, tile, channels = self.b, self.b.lanes, self.source.tile, self.source.channels
        plane = b.let(self.height * self.width)
        start = b.tensor("input").at(image * channels * plane + y * self.width * lanes)

        def finish(place: Place) -> None:
            with b.loop(tile.vectors) as vector:
                block = b.let(place.panel * tile.vectors + vector)
                operands = self.epilogue.rows([image, block * lanes, y, place.row])
                target = into.at(block * pitch + place.row * lanes)
                for i in b.in_groups(range(place.tile.rows), self.epilogue.ways):
                    value = (self.sums + i * self.sums_stride + vector * lanes).load()
                    value = self.epilogue.apply(value, self.epilogue.moved(operands, -1, i), 0)
                    (target + i * lanes).store(value)

        rows = Rows(
            *(lambda _: start, self.width, 0, channels, lanes),
            run=lanes,
            run_stride=b.let(plane * lanes),
            edge="overlapping",
            is_far=True,
        )
        count = self.blocks // tile.vectors
        panels = Panels(b.tensor("expansion"), count, tile.vectors, channels, Schedule())
        sums = Sums(lambda _: self.sums, self.sums_stride, finish=finish)
        MacroKernel(b, self.micro_kernel, tile).multiply(rows, panels, sums)
