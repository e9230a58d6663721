"""A product with constant weights, put together from four parts.

    Gemm(source, weights, micro_kernel, tile, sink)

The source reads the input as rows: those of a matrix, a convolution's patches, Winograd's tiles or
Strassen's sums. The weights were packed in panels when the bundle was loaded. The micro-kernel
multiplies a tile. The sink transforms the sums back, applies the epilogue, and stores the output.

A task packs a block of rows, unless its thread still has it. It then multiplies them by one chunk
of panels after another, and hands each chunk's sums to the sink while they are in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.matrix_unit import MatrixUnit
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums, Transform, Write
from collage.kernels.codegen.gemm.pipeline import pipelined
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.tasks import Share, Tasks
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.gemm.widening import FEWEST_ROWS, widened
from collage.kernels.codegen.indices import Expr, index, least, most
from collage.kernels.codegen.pointer import word_parts
from collage.kernels.sizes import ceil_div

# Its sums are dear to move and to scale, so its pieces are deep and stay in the second-level cache.
_FOR_MATRIX_UNIT = Schedule(piece=768, fetching_tiles=1, cache_level=2)


class BoundSource(Protocol):
    """A source within one kernel's code."""

    def tasks(self, chunks: int) -> Tasks: ...

    def pack(self, share: Share) -> None:
        """Bring the block's rows into scratch memory."""

    def rows(self, share: Share) -> Iterator[Rows]:
        """Yields where they lie: once, in a loop, or in each of several branches."""


class BoundSink(Protocol):
    """`rows` is what the source has yielded."""

    @property
    def shape(self) -> Sequence[Expr]: ...

    def sums(self, share: Share, rows: Any, chunk: Expr) -> Sums: ...

    def finish(self, share: Share, rows: Any, chunk: Expr) -> None: ...

    def check(self) -> None:
        """At the task's end, decline the call if its results cannot be trusted."""


@runtime_checkable
class BoundRowSink(Protocol):
    """It takes one row at a time, so that a matrix unit's sums go straight to their place."""

    shape: Sequence[Expr]

    def locate(self, share: Share) -> None:
        """Work out where the rows of a new block go."""

    def writer(self, panel: Expr) -> Write: ...

    def check(self) -> None: ...


class Source(Protocol):
    def bind(self, b: Builder, gemm: Gemm) -> BoundSource:
        """Reads and checks the shape of the tensor `input`."""


class Sink(Protocol):
    def bind(self, b: Builder, gemm: Gemm, source: Any) -> BoundSink | BoundRowSink:
        """For the tensor `output`."""


@dataclass(frozen=True)
class Weights:
    """The layout of the tensor `weights`: [batch][panel][plane][depth][a tile's width]."""

    depth: int  # in the source's words
    panels: int  # of one batch
    schedule: Schedule = field(default_factory=Schedule)
    planes: int = 1
    chunk: int = 1  # panels that are multiplied before the sink takes their sums
    narrow: int = 0  # So many of the last panels have one vector fewer. A chunk is then one panel.
    transform: Transform | None = None

    def widths(self, tile: Tile, lanes: int) -> list[int]:
        """Of the panels, in columns."""
        return [(tile.vectors - (i < self.narrow)) * lanes for i in reversed(range(self.panels))]


@dataclass(frozen=True)
class Gemm:
    source: Source
    weights: Weights
    micro_kernel: MicroKernel
    tile: Tile
    sink: Sink
    widths: tuple[int, ...] = ()  # of the outputs, if the sink has several
    wide: MicroKernel | None = None  # multiplies many rows, once narrow weights are widened

    def emit(self, b: Builder) -> None:
        source = self.source.bind(b, self)
        sink = self.sink.bind(b, self, source)
        tasks = source.tasks(ceil_div(self.weights.panels, self.weights.chunk))
        shapes = [[*sink.shape[:-1], width] for width in self.widths] or [[*sink.shape]]
        b.launch(tasks.count, **dict(zip(b.outputs, shapes, strict=True)))

        share, macro_kernel = tasks.own(b), MacroKernel(b, self.micro_kernel, self.tile)
        with b.when(is_new := b.claim_scratch(share.block)):
            source.pack(share)
        for rows in source.rows(share):
            if isinstance(sink, BoundRowSink):
                self._pipeline(b, share, macro_kernel.rounded(rows, is_new), sink, is_new)
                continue
            for own, rounded, widens in self._ways(b, macro_kernel, rows, is_new):
                with b.loop(*share.chunks) as chunk:
                    sums = sink.sums(share, rows, chunk)
                    for panels in self._panels(b, share.batch, chunk):
                        right = self._widened(b, panels, chunk) if widens else panels
                        own.multiply(rounded, right, sums)
                    sink.finish(share, rows, chunk)
        sink.check()

    def _ways(
        self, b: Builder, usual: MacroKernel, rows: Rows, is_new: Expr
    ) -> Iterator[tuple[MacroKernel, Rows, bool]]:
        """Yields each inside its branch, with the rows as it takes them and whether it widens."""
        with b.when(rows.count < FEWEST_ROWS) if self.wide else nullcontext():
            yield usual, usual.rounded(rows, is_new), False
        if self.wide:
            with b.otherwise():
                wide = MacroKernel(b, self.wide, self.tile)
                yield wide, wide.rounded(replace(rows, may_be_few=False), is_new), True

    def _widened(self, b: Builder, panels: Panels, chunk: Expr) -> Panels:
        first_column = self.first_vector(chunk) * b.lanes
        return widened(b, self.micro_kernel, panels, self.weights.depth, first_column)

    def _pipeline(
        self, b: Builder, share: Share, rows: Rows, sink: BoundRowSink, is_new: Expr
    ) -> None:
        """All the task's panels at once. A chunk is one panel here."""
        unit, (first, end) = self.micro_kernel.unit, share.chunks
        assert isinstance(unit, MatrixUnit)
        with b.when(is_new):
            sink.locate(share)
        (panels,) = self._panels(b, share.batch, first)
        panels = replace(panels, count=b.let(end - first))
        pipelined(b, unit, rows, panels, lambda panel: sink.writer(first + panel))

    def first_vector(self, chunk: Expr) -> Expr:
        """Of a chunk's columns."""
        weights = self.weights
        first = chunk * weights.chunk * self.tile.vectors
        return (
            first - most(0, chunk - (weights.panels - weights.narrow)) if weights.narrow else first
        )

    def _panels(self, b: Builder, batch: Expr, chunk: Expr) -> Iterator[Panels]:
        weights, micro, vectors = self.weights, self.micro_kernel, self.tile.vectors
        depth = micro.words(weights.depth)
        lines = weights.transform.taps if weights.transform else micro.unit.parts
        vector = batch * (weights.panels * vectors) + self.first_vector(chunk)
        tensor = b.tensor("weights", word_parts(micro.weights)[1])
        start = tensor.at(vector * (weights.planes * depth * lines * b.lanes))
        count: Expr = weights.chunk
        if weights.panels % weights.chunk:
            count = b.let(least(count, weights.panels - chunk * count))
        schedule = _FOR_MATRIX_UNIT if micro.is_matrix else weights.schedule
        facts = vector * (weights.planes * COLUMN_FACTS * b.lanes)
        scales = b.tensor("scales").at(facts) if micro.scaling or micro.is_paired else None
        layout = depth, schedule, weights.planes, weights.transform, scales
        if not weights.narrow:
            yield Panels(start, count, vectors, *layout)
            return
        with b.when(index(chunk) < weights.panels - weights.narrow):
            yield Panels(start, count, vectors, *layout)
        with b.otherwise():
            yield Panels(start, count, vectors - 1, *layout)
