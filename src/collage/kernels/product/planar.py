"""A pointwise convolution of any rank on plain tensors: the weights times each image.

Here the filters are the rows of the product and vectors follow the pixels, so nothing is
transposed. A task packs `block` panels of pixels, and passes all the filters over them.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.broadcast import Epilogue
from collage.kernels.builder import Builder, choose, divide, divide_up, equal, least
from collage.kernels.family import round_up
from collage.kernels.tile import LINE, Tile

_INPUT, _WEIGHTS, _EPILOGUE = range(3)


@dataclass(frozen=True)
class PlanarProduct:
    rank: int
    channels: int
    filters: int
    tile: Tile
    block: int
    epilogue: Epilogue

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """From [channel][filter] to [group of filters][channel][filter]."""
        spare = round_up(self.filters, self.tile.rows) - self.filters
        padded = np.pad(weights, [(0, 0), (0, spare)])
        return padded.reshape(self.channels, -1, self.tile.rows).swapaxes(0, 1).ravel()

    def emit(self, b: Builder) -> None:
        tile, width = self.tile, self.tile.vectors * b.lanes
        batch, channels, *sizes = b.shape(_INPUT, self.rank)
        b.require(equal(channels, self.channels))
        shape, pixels = [batch, self.filters, *sizes], b.let(prod(sizes))
        epilogue = self.epilogue.bind(b, _EPILOGUE, shape)
        for position, access in enumerate(self.epilogue.operands, _EPILOGUE):
            own_pixels = prod(access.sizes(b, position, self.rank)[2:])
            b.require(equal(own_pixels, pixels if access.varies else 1))
        all_panels = b.let(divide_up(pixels, width))
        blocks = b.let(divide_up(all_panels, self.block))
        groups = -(-self.filters // tile.rows)
        splits = b.let(choose(batch * blocks >= 8 * b.threads, 1, min(groups, 8 * b.threads)))
        panel_floats, row_floats = self.channels * width, self.block * width
        sums = b.scratch + self.block * panel_floats
        b.launch(shape, batch * blocks * splits, sums.offset + tile.rows * row_floats)

        image, block, split = b.split(b.task, [batch, blocks, splits])
        first, end = (b.let(divide(all_panels * (block + i), blocks) * width) for i in (0, 1))
        count, panels = b.let(least(end, pixels) - first), b.let(divide(end - first, width))
        with b.unless_scratch_holds(image * blocks + block), b.loop(self.channels) as channel:
            source = b.tensor(_INPUT).at((image * self.channels + channel) * pixels + first)
            with b.loop(panels) as panel:
                target = b.scratch + panel * panel_floats + channel * width
                for start in range(0, width, b.lanes):
                    here = source + panel * width + start
                    (here + 4 * pixels).prefetch()
                    (target + start).store(here.load(b.mask(0, count - panel * width - start)))
        output = b.tensor(_EPILOGUE + len(self.epilogue.operands))
        with b.loop(*(divide(groups * (split + i), splits) for i in (0, 1))) as group:
            weights = b.tensor(_WEIGHTS).at(group * (self.channels * tile.rows))
            place = b.let((image * self.filters + group * tile.rows) * pixels + first)
            written = [output, *epilogue.full_size()]
            with b.apart(), b.loop(panels) as panel:
                for tensor in written:  # The lines that the epilogue needs come meanwhile.
                    for row in range(tile.rows):
                        for line in range(0, width, LINE):
                            (tensor + place + row * pixels + panel * width + line).prefetch()
                tile.multiply(
                    b,
                    lambda row, turn, step: weights + (turn * tile.steps + step) * tile.rows + row,
                    b.scratch + panel * panel_floats,
                    self.channels // tile.steps,
                    lambda row: sums + row * row_floats + panel * width,
                )
            with b.loop(least(tile.rows, self.filters - group * tile.rows)) as row:
                operands = epilogue.rows([image, group * tile.rows + row, *[0] * len(sizes)])
                for column, mask in b.vectors(count):
                    value = (sums + row * row_floats + column).load()
                    value = epilogue.apply(value, operands, first + column, mask)
                    (output + place + row * pixels + column).store(value, mask)
