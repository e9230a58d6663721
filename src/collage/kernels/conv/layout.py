"""What decides a convolution kernel's code, and where its weights and scratch arrays lie."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.blocks import padded
from collage.kernels.conv.axis import Axis
from collage.kernels.family import round_up
from collage.kernels.tile import LINE, spread


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    groups: int
    channels: int  # of a group's input
    filters: int  # channels of a group's output
    lanes: int
    rows: int  # of the register tile
    vectors: int
    units: int  # the most that one block holds
    late: bool  # the last axis's filter transform runs with each block, so weights stay small

    @cached_property
    def outer(self) -> tuple[Axis, ...]:
        return self.axes[:-1]

    @cached_property
    def last(self) -> Axis:
        return self.axes[-1]

    @cached_property
    def outer_positions(self) -> int:
        return prod(axis.transform.size for axis in self.outer)

    @cached_property
    def positions(self) -> int:
        return self.outer_positions * self.last.transform.size

    @cached_property
    def tiles(self) -> int:
        return self.units * self.last.interleaved

    @cached_property
    def sources(self) -> int:
        """The input rows that feed one row of tiles: each channel at each outer offset."""
        return self.channels * prod(len(axis.offsets) for axis in self.outer)

    @cached_property
    def source_pitch(self) -> int:
        """The depth that each offset along the last axis takes up."""
        return self.sources if self.sources < self.lanes else round_up(self.sources, self.lanes)

    @cached_property
    def depth(self) -> int:
        return self.source_pitch * len(self.last.offsets)

    @cached_property
    def depth_block(self) -> int:
        """The depth of a panel that stays in the first-level cache."""
        floats = 6144 // self.last.transform.size if self.late else 5120
        limit = max(self.lanes, floats // (self.vectors * self.lanes))
        return next(size for size in range(min(limit, self.depth), 0, -1) if self.depth % size == 0)

    @cached_property
    def stored_taps(self) -> int:
        return self.last.transform.taps if self.late else self.last.transform.size

    @cached_property
    def slots(self) -> int:
        """The rows that one row of tiles writes: each vector of filters at each outer phase."""
        return -(-self.filters // self.lanes) * prod(axis.phases for axis in self.outer)

    @cached_property
    def chunk_vectors(self) -> int:
        """The vectors that are multiplied before any is written: whole panels and whole slots."""
        return lcm(self.vectors, self.last.phases)

    @cached_property
    def chunks(self) -> int:
        return -(-self.slots * self.last.phases // self.chunk_vectors)

    @cached_property
    def panel_floats(self) -> int:
        return self.depth_block * self.vectors * self.lanes

    @cached_property
    def chunk_floats(self) -> int:
        taps = self.outer_positions * self.stored_taps
        return taps * self.depth * self.chunk_vectors * self.lanes

    @cached_property
    def weight_floats(self) -> int:
        return self.groups * self.chunks * self.chunk_floats

    # Scratch: transformed inputs [position][tile][depth], sums [position][tile][chunk],
    # a stage [outer position][column][lane] for one run of tiles, and late panels.

    @cached_property
    def input_row(self) -> int:
        floats = self.depth + (self.lanes if self.source_pitch % self.lanes else 0)
        return spread(floats) if floats > 2 * LINE else round_up(floats, self.lanes)

    @cached_property
    def input_plane(self) -> int:
        return spread(self.tiles * self.input_row)

    @cached_property
    def sum_row(self) -> int:
        return self.chunk_vectors * self.lanes

    @cached_property
    def sum_plane(self) -> int:
        return spread(self.tiles * self.sum_row)

    @cached_property
    def stage_row(self) -> int:
        columns = max(self.last.span(self.units), self.units * self.last.unit * self.last.phases)
        return spread((columns + self.lanes) * self.lanes)

    @cached_property
    def scratch_parts(self) -> list[int]:
        return [
            self.positions * self.input_plane,
            self.positions * self.sum_plane,
            self.outer_positions * self.stage_row,
            self.last.transform.size * spread(self.panel_floats) * self.late,
        ]

    def pack(self, weights: NDArray[Any]) -> NDArray[np.float32]:
        """From [group][filter][channel][taps...] to the order in which the kernel reads them."""
        rank = len(self.axes)
        packed = np.pad(weights, [(0, 0)] * 3 + [(0, 1)] * rank)
        for number, axis in enumerate(self.axes):
            # The first tap axis left becomes three at the end: phase, offset and position.
            packed = np.moveaxis(packed, 3, -1)[..., np.array(axis.source_taps())]
            if not (self.late and number == rank - 1):
                matrix = axis.transform.filter_matrix.T.astype(np.float32)
                packed = (packed.reshape(-1, len(matrix)) @ matrix).reshape(*packed.shape[:-1], -1)
        phases, offsets, positions = (list(range(3 + i, 3 + 3 * rank, 3)) for i in range(3))
        packed = packed.transpose(0, *positions, offsets[-1], *offsets[:-1], 2, *phases, 1)
        taps = self.outer_positions * self.stored_taps
        packed = packed.reshape(
            self.groups, taps, len(self.last.offsets), self.sources, -1, self.filters
        )
        filters = round_up(self.filters, self.lanes)
        packed = padded(padded(packed, 3, self.source_pitch), 5, filters)
        packed = packed.reshape(
            self.groups, taps, self.depth, -1, filters // self.lanes, self.lanes
        )
        packed = packed.swapaxes(3, 4).reshape(self.groups, taps, self.depth, -1)
        packed = padded(packed, 3, self.chunks * self.sum_row).reshape(
            self.groups,
            self.outer_positions,
            self.stored_taps,
            self.depth // self.depth_block,
            self.depth_block,
            -1,
            self.vectors * self.lanes,
        )
        return np.ascontiguousarray(packed.transpose(0, 5, 1, 3, 2, 4, 6), np.float32).ravel()
