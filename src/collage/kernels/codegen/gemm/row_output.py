"""The sink that takes one row at a time, for `pipeline.py`. The rows' places are found once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import compress
from operator import add
from typing import Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.destination import Destination
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.operands import Write
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr, blocked_strides, dot


class RowSource(Protocol):
    grid: list[Expr]  # the result's shape without its columns
    most_rows: int  # of a block
    has_gaps: bool  # Some rows lie between the runs, and have no place.

    def places(self, share: Share) -> AbstractContextManager[tuple[list[Expr], Expr, Expr]]:
        """A loop over the runs along the grid's last axis: their place, first row and count."""


class RowOutput:
    def __init__(
        self,
        b: Builder,
        tile: Tile,
        source: RowSource,
        columns: int,
        epilogue: Epilogue,
        destination: Destination,
    ) -> None:
        self.b, self.tile, self.source, self.columns = b, tile, source, columns
        self.blocked = epilogue.blocked
        self.are_far = [not destination.order, *(own.is_large for own in epilogue.operands)]
        shape = self._place(source.grid, columns)
        self.epilogue, self.destination = epilogue.bind(b, shape), destination.bind(b, shape)
        self.shape: Sequence[Expr] = self.destination.shape
        if self.blocked:
            strides = blocked_strides(b, self.destination.strides)
            self.destination = replace(self.destination, strides=strides)
        # As [row][tensor]: the output, and then each operand.
        self.strides = [self.destination.strides, *self.epilogue.strides]
        self.offsets = b.allocate("int64", source.most_rows * len(self.strides))

    def locate(self, share: Share) -> None:
        b, tensors = self.b, len(self.strides)
        if self.source.has_gaps:
            with b.loop(self.source.most_rows) as row:
                self.offsets[row * tensors] = -1
        along = len(self.source.grid) - (not self.blocked)
        with self.source.places(share) as (place, first, count):
            here = self._place(place, 0)
            starts = [b.let(dot(here, own[: len(here)])) for own in self.strides]
            with b.loop(count) as i:
                for tensor, (start, own) in enumerate(zip(starts, self.strides, strict=True)):
                    self.offsets[(first + i) * tensors + tensor] = start + i * own[along]

    def writer(self, panel: Expr) -> Write:
        b, width, origin = self.b, self.tile.vectors * self.b.lanes, [0] * len(self.source.grid)
        targets = []
        for vector in range(self.tile.vectors):
            column = b.let(panel * width + vector * b.lanes)
            mask = b.mask(0, self.columns - column) if self.columns % width else None
            here = self._place(origin, column)
            starts = [self.destination.at(here), *self.epilogue.rows(here)]
            targets.append((starts, mask, self.destination.part_of(column)[2]))
        axis = 1 if self.blocked else -1
        to_next_panel = [b.let(width * own[axis]) for own in self.strides]

        def write(row: Expr, values: Sequence[Expr]) -> None:
            offsets = [self.offsets[row * len(self.strides) + i] for i in range(len(self.strides))]
            with b.when(offsets[0] >= 0) if self.source.has_gaps else nullcontext():
                stores = []
                for value, (starts, mask, unit) in zip(values, targets, strict=True):
                    own = [offsets[0] * unit, *offsets[1:]]
                    output, *operands = places = list(map(add, starts, own))
                    for place in compress(map(add, places, to_next_panel), self.are_far):
                        place.prefetch(cache_level=2)
                    stores.append((output, self.epilogue.apply(value, operands, 0, mask), mask))
                for store in stores:
                    self.destination.store(*store)

        return write

    def check(self) -> None:
        pass

    def _place(self, row: Sequence[Expr], column: Expr) -> list[Expr]:
        return [row[0], column, *row[1:]] if self.blocked else [*row, column]
