"""How a convolution becomes a product: its planes, its depth and its columns."""

from dataclasses import dataclass
from functools import cached_property
from math import lcm, prod

from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.gemm.core import Weights
from collage.kernels.codegen.gemm.operands import Schedule
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.sizes import ceil_div, padded_stride, round_up


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    groups: int
    channels: int  # of a group's input, in words
    filters: int  # channels of a group's output
    lanes: int
    tile: Tile
    units: int  # the most that one block holds
    # The last axis's filter transform runs with each block, so that the weights stay small.
    defers_filters: bool = False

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
    def transformed_axes(self) -> int:
        return sum(axis.transform.size > 1 for axis in self.axes)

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
        floats = 6144 // self.last.transform.size if self.defers_filters else 5120
        limit = max(self.lanes, floats // (self.tile.vectors * self.lanes))
        return next(size for size in range(min(limit, self.depth), 0, -1) if self.depth % size == 0)

    @cached_property
    def stored_taps(self) -> int:
        return self.last.transform.taps if self.defers_filters else self.last.transform.size

    @cached_property
    def filter_vectors(self) -> int:
        return ceil_div(self.filters, self.lanes)

    @cached_property
    def slots(self) -> int:
        """The rows that one row of tiles writes: each vector of filters at each outer phase."""
        return self.filter_vectors * prod(axis.phases for axis in self.outer)

    @cached_property
    def chunk_vectors(self) -> int:
        """The vectors that are multiplied before any is written: whole panels and whole slots."""
        return lcm(self.tile.vectors, self.last.phases)

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.slots * self.last.phases, self.chunk_vectors)

    @cached_property
    def chunk_columns(self) -> int:
        return self.chunk_vectors * self.lanes

    @cached_property
    def weight_words(self) -> int:
        planes = self.outer_positions * self.stored_taps
        return self.groups * self.chunks * planes * self.depth * self.chunk_columns

    @cached_property
    def weights(self) -> Weights:
        chunk, deferred = self.chunk_vectors // self.tile.vectors, self.defers_filters
        return Weights(
            self.depth,
            self.chunks * chunk,
            Schedule(self.depth_block, ceil_div(self.tiles, self.tile.rows)),
            self.outer_positions if deferred else self.positions,
            chunk,
            transform=self.last.transform if deferred else None,
        )

    @cached_property
    def stage_row(self) -> int:
        """A run of tiles passes through a stage: [outer position][column][lane]."""
        columns = max(self.last.span(self.units), self.units * self.last.unit * self.last.phases)
        return padded_stride((columns + self.lanes) * self.lanes)
