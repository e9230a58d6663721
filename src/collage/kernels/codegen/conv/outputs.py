"""The sink of a convolution: the sums, as [position][tile][column], are transformed back.

Floats pass the epilogue, and are stored in the host's blocks or transposed to the plain layout.
Integers get the tensors `bias` and `scales`, and are stored as codes with their channels last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.inputs import BoundInput
from collage.kernels.codegen.conv.outliers import MOST_CANCELLED, filter_groups, is_spoiled
from collage.kernels.codegen.conv.runs import Run, along_outer_axes, first_output
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Rows, Sums
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.gemm.words import to_codes
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    blocked_strides,
    divide_up,
    dot,
    is_within,
    least,
    most,
    negated,
    strides_of,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import (
    converted,
    first_lane,
    integers,
    larger,
    splat,
    sum_of_squares,
    total,
    transpose,
    unary,
)
from collage.kernels.sizes import padded_stride, round_up


@dataclass(frozen=True)
class Outputs:
    epilogue: Epilogue = field(default_factory=Epilogue)
    merged: int = 1  # of the model's groups, in each of the layout's
    filters: int = 0  # of one of the model's groups, without spare ones
    zero: int = 0  # of the codes

    def bind(self, b: Builder, gemm: Gemm, source: BoundInput) -> "_BoundOutputs":
        return _BoundOutputs(self, b, gemm, source)


class _BoundOutputs:
    def __init__(self, sink: Outputs, b: Builder, gemm: Gemm, source: BoundInput) -> None:
        self.sink, self.b, self.runs, self.output_sizes = sink, b, source.runs, source.output_sizes
        layout, micro = source.layout, gemm.micro_kernel
        self.layout = layout
        self.is_exact = micro.is_integer
        self.bound = MOST_CANCELLED / (1 if micro.rung else micro.error)
        self.shape = [source.batch, *self.output_sizes]
        self.shape.insert(len(self.shape) if self.is_exact else 1, layout.groups * layout.filters)
        self.epilogue = sink.epilogue.bind(b, self.shape)
        rows = round_up(layout.tiles, micro.unit.row_step)
        self.plane_stride = padded_stride(rows * layout.chunk_columns)
        self.results = b.allocate(micro.sums, layout.positions * self.plane_stride)
        self.stage = source.stage
        if self.is_exact:
            self.stage = b.allocate(micro.sums, layout.outer_positions * layout.stage_row)
        self.squares = b.variable(splat(b, 0.0))

    def sums(self, share: Share, rows: Rows, chunk: Expr) -> Sums:
        return Sums(
            lambda plane: self.results + plane * self.plane_stride, self.layout.chunk_columns
        )

    def finish(self, share: Share, rows: Rows, chunk: Expr) -> None:
        b, layout = self.b, self.layout
        slots = layout.chunk_vectors // layout.last.phases
        with (
            self.runs(share) as run,
            b.loop(chunk * slots, least((chunk + 1) * slots, layout.slots)) as slot,
        ):
            energy = self._transform_sums(run, slot - chunk * slots)
            if not self.is_exact and layout.positions > 1:
                with b.when(b.any_lane(energy > splat(b, self.bound**2))):
                    self._decline_if_spoiled(run, slot, slot - chunk * slots)
            self._store(run, slot)

    def check(self) -> None:
        """The transforms turn an infinity into NaN, and overflow sooner than a direct sum."""
        self.b.require(first_lane(self.b, total(self.b, self.squares.get())) < 3e38)

    def _transform_sums(self, run: Run, slot: Expr) -> Expr:
        """Fills the stage. Gives a bound on the squares of the sums, for each lane."""
        b, layout, last, lanes = self.b, self.layout, self.layout.last, self.b.lanes
        largest = b.variable(splat(b, 0.0))
        with b.loop(layout.outer_positions) as position, b.loop(last.phases) as phase:
            plane = self.results + position * (last.transform.size * self.plane_stride)
            plane = (
                plane + run.tile * layout.chunk_columns + (slot * last.phases + phase) * lanes
            ).hoisted()
            row = (self.stage + position * layout.stage_row + phase * lanes).hoisted()
            with b.loop(run.units * last.interleaved) as tile:
                source = plane + tile * layout.chunk_columns
                sums = [(source + i * self.plane_stride).load() for i in range(last.transform.size)]
                values = last.transform.results(b, sums)
                if not self.is_exact:
                    energy = sum_of_squares(b, sums)
                    self.squares.set(self.squares.get() + energy)
                    largest.set(larger(b, largest.get(), energy))
                target = row + first_output(b, last, tile) * (last.phases * lanes)
                for i, value in enumerate(values):
                    (target + i * last.interleaved * last.phases * lanes).store(value)
        columns = b.let(run.units * (last.unit * last.phases))
        along_outer_axes(b, layout, self.stage, columns, forward=False)
        return largest.get()

    def _decline_if_spoiled(self, run: Run, slot: Expr, slot_in_chunk: Expr) -> None:
        """Compares each staged output with the sums of its tile. Ordinary data never gets here."""
        b, sink, layout, last = self.b, self.sink, self.layout, self.layout.last
        vector, *phases = self._vector_and_phases(slot)
        with b.loop(run.units * last.interleaved) as tile, b.loop(last.phases) as phase:
            sums = self.results + (run.tile + tile) * layout.chunk_columns
            sums += (slot_in_chunk * last.phases + phase) * b.lanes
            largest = b.variable(splat(b, 0.0))
            with b.loop(layout.positions) as position:
                magnitude = unary(b, "fabs", (sums + position * self.plane_stride).load())
                largest.set(larger(b, largest.get(), magnitude))
            for lanes in filter_groups(b, vector * b.lanes, sink.filters, sink.merged):
                for line, _ in self._lines(run, phases):
                    with b.loop(last.transform.outputs) as i:
                        step = first_output(b, last, tile) + i * last.interleaved
                        column = b.let(step * last.phases + phase)
                        with b.when(is_within(self._start(run) + column, self.output_sizes[-1])):
                            output = (line + column * b.lanes).load()
                            b.require(
                                negated(is_spoiled(b, output, largest.get(), lanes, self.bound))
                            )

    def _vector_and_phases(self, slot: Expr) -> list[Expr]:
        return self.b.split(slot, [0, *(axis.phases for axis in self.layout.outer)])

    def _start(self, run: Run) -> Expr:
        """The output's column that the stage starts at. It may be negative."""
        return self.b.let(run.starts[-1] * self.layout.last.phases - self.layout.last.cropped)

    def _lines(self, run: Run, phases: Sequence[Expr]) -> Iterator[tuple[Pointer, list[Expr]]]:
        """Yields the stage's lines that lie within the output, with their place on its axes."""
        b, layout = self.b, self.layout
        outputs = [axis.transform.outputs for axis in layout.outer]
        sizes = [axis.transform.size for axis in layout.outer]
        with b.loop(prod(outputs)) as line:
            within = b.split(line, outputs)
            rows = [
                b.let((begin + i * axis.interleaved) * axis.phases + phase - axis.cropped)
                for axis, begin, i, phase in zip(
                    layout.outer, run.starts, within, phases, strict=False
                )
            ]
            inside = (
                all_of(r >= 0, r < size) for r, size in zip(rows, self.output_sizes, strict=False)
            )
            with b.when(all_of(*inside)):
                yield self.stage + dot(within, strides_of(b, sizes)) * layout.stage_row, rows

    def _store(self, run: Run, slot: Expr) -> None:
        b, layout, last, lanes = self.b, self.layout, self.layout.last, self.b.lanes
        (vector, *phases), start = self._vector_and_phases(slot), self._start(run)
        first = b.let(most(start, 0))
        count = b.let(
            least(start + run.units * (last.unit * last.phases), self.output_sizes[-1]) - first
        )
        for line, rows in self._lines(run, phases):
            staged = line.at((first - start) * lanes)
            place = [run.image, run.group * layout.filters + vector * lanes, *rows, first]
            if self.is_exact:
                self._store_codes(staged, place, count)
            elif self.sink.epilogue.blocked:
                self._store_blocked(staged, place, count)
            else:
                self._store_plain(staged, place, count, layout.filters - vector * lanes)

    def _store_codes(self, staged: Pointer, place: list[Expr], count: Expr) -> None:
        b, (image, channel, *pixel) = self.b, place
        output = b.tensor("output").at(dot([image, *pixel, channel], strides_of(b, self.shape)))
        bias, scales = ((b.tensor(name) + channel).load() for name in ("bias", "scales"))
        halvings = integers(b, self.layout.transformed_axes)
        with b.loop(count) as column:
            sums = (staged + column * b.lanes).load() >> halvings
            steps = unary(b, "rint", converted(sums + bias, "float32") * scales)
            codes = to_codes(b, [steps + splat(b, self.sink.zero)], output.dtype)
            (output + column * self.layout.filters).store(codes)

    def _store_blocked(self, staged: Pointer, place: list[Expr], count: Expr) -> None:
        b, lanes = self.b, self.b.lanes
        strides = blocked_strides(b, strides_of(b, self.shape))
        output, operands = (
            (b.tensor("output") + dot(place, strides)).hoisted(),
            self.epilogue.rows(place),
        )
        ahead = b.let(dot(place, strides) + lanes * strides[1])  # the next block of channels
        for column in b.unrolled(count, self.epilogue.ways):
            for tensor in (b.tensor("output"), *self.epilogue.full_size()):
                (tensor + ahead + column * lanes).prefetch()
            moved = self.epilogue.moved(operands, -1, column)
            value = self.epilogue.apply((staged + column * lanes).load(), moved, 0)
            (output + column * lanes).store(value)

    def _store_plain(self, staged: Pointer, place: list[Expr], count: Expr, filters: Expr) -> None:
        b, lanes = self.b, self.b.lanes
        with b.loop(divide_up(count, lanes)) as step:
            places = [staged + (step * lanes + i) * lanes for i in range(lanes)]
            for target, value in zip(places, transpose(b, [p.load() for p in places]), strict=True):
                target.store(value)
        strides = strides_of(b, self.shape)
        with b.loop(least(lanes, filters)) as lane:
            here = [place[0], place[1] + lane, *place[2:]]
            output, operands = (
                (b.tensor("output") + dot(here, strides)).hoisted(),
                self.epilogue.rows(here),
            )
            # The same channel's next run of a long row, or else the next chunk's channel.
            chunk = self.layout.chunk_vectors // self.layout.last.phases * lanes * strides[1]
            ahead = b.let(dot(here, strides) + (chunk if self.layout.outer else count))
            fetched = [b.tensor("output"), *self.epilogue.full_size()]
            for column, mask in b.vectors(count, self.epilogue.ways):
                for tensor in fetched:
                    (tensor + ahead + column).prefetch()
                value = (staged + (column + lane) * lanes).load()
                (output + column).store(self.epilogue.apply(value, operands, column, mask), mask)
