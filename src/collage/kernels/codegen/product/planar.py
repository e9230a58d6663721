"""A pointwise convolution of any rank on plain tensors: the weights times each image.

Here the filters are the rows of the product and vectors follow the pixels, so nothing is
transposed. A task packs `block` panels of pixels, and passes one tile of filters after another
over them. The tensor `weights` is [filter][channel], with spare filters and a padded stride.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.balanced_rows import balanced_panels
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Place, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.rounding import rounded_panels
from collage.kernels.codegen.gemm.tasks import Tasks
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr, choose, divide_up, equal, least
from collage.kernels.sizes import LINE, ceil_div, padded_stride


@dataclass(frozen=True)
class PlanarProduct:
    rank: int
    channels: int
    filters: int
    micro_kernel: MicroKernel
    tile: Tile
    block: int
    epilogue: Epilogue

    def emit(self, b: Builder) -> None:
        micro, height, width = self.micro_kernel, self.tile.rows, self.tile.vectors * b.lanes
        batch, channels, *sizes = b.shape("input", self.rank)
        b.require(equal(channels, self.channels))
        shape, pixels = [batch, self.filters, *sizes], b.let(prod(sizes))
        epilogue = self.epilogue.bind(b, shape)
        for access in self.epilogue.operands:
            own_pixels = prod(access.sizes(b, self.rank)[2:])
            b.require(equal(own_pixels, pixels if access.varies else 1))
        blocks, tiles = b.let(divide_up(pixels, self.block * width)), ceil_div(self.filters, height)
        splits = b.let(choose(batch * blocks >= 8 * b.threads, 1, min(tiles, 8 * b.threads)))
        tasks = Tasks(pixels, blocks, tiles, splits, width, batch)
        b.launch(tasks.count, output=shape)

        share, macro_kernel = tasks.own(b), MacroKernel(b, micro, self.tile)
        depth = micro.words(self.channels) if micro.is_paired else self.channels
        stride = padded_stride(self.channels)
        row_words, output = self.block * width, b.tensor("output")
        packed = b.allocate("float32", depth * row_words)
        results = b.allocate("float32", height * row_words)
        with b.when(is_new := b.claim_scratch(share.block)):
            image = b.tensor("input").at(share.batch * self.channels * pixels + share.first)
            macro_kernel.pack_panels(packed, self.channels, share.count, image, pixels, depth)
        count = b.let(divide_up(share.count, width))
        panels = Panels(packed, count, self.tile.vectors, depth, Schedule())
        if isinstance(micro.unit, PairedUnit):
            panels = balanced_panels(b, micro.unit, panels, self.block, is_new)
        else:
            panels = rounded_panels(b, micro, panels, self.block, is_new)

        def prefetch(start: Expr, place: Place) -> None:
            """The lines that the epilogue needs come meanwhile."""
            for tensor in (output, *epilogue.full_size()):
                for row in range(height):
                    for line in range(0, width, LINE):
                        (tensor + start + row * pixels + place.panel * width + line).prefetch()

        with b.loop(*share.chunks) as tile:
            first = b.let(tile * height)
            weights = b.tensor("weights").at(first * stride)
            with b.loop(height * stride // LINE) as line:  # the next tile's
                (weights + height * stride + line * LINE).prefetch(cache_level=2)
            rows = Rows(
                lambda _: weights, height, height, depth, stride, edge="padded", tile_stride=0
            )
            rows = self._balanced(b, rows, first) if micro.is_paired else macro_kernel.rounded(rows)
            start = b.let((share.batch * self.filters + first) * pixels + share.first)
            sums = Sums(lambda _: results, row_words, partial(prefetch, start))
            macro_kernel.multiply(rows, panels, sums)
            with b.loop(least(height, self.filters - first)) as row:
                operands = epilogue.rows([share.batch, first + row, *[0] * len(sizes)])
                for column, mask in b.vectors(share.count, epilogue.ways):
                    value = (results + row * row_words + column).load()
                    value = epilogue.apply(value, operands, share.first + column, mask)
                    (output + start + row * pixels + column).store(value, mask)

    def _balanced(self, b: Builder, rows: Rows, first: Expr) -> Rows:
        """They were, at load. The tensors `row_steps` and `row_offsets` say how."""
        unit, filters = self.micro_kernel.unit, b.shape("row_offsets", 2)[1]
        assert isinstance(unit, PairedUnit)
        offsets = [b.tensor("row_offsets") + turn * filters for turn in range(len(unit.pairs))]
        return replace(
            rows,
            run=unit.depth_step,
            run_stride=unit.depth_step,
            steps=lambda _: b.tensor("row_steps") + first,
            offsets=lambda _: [own + first for own in offsets],
        )
