"""The source of a convolution that rounds its input once, and reads each tap where it lies.

A block is a rectangle of outputs. Its inputs are rounded with their padding, all with one step, and
lie as [phase][line][column][channel]. The lines of one phase are a stride apart in the input. A tap
is then the same offset for all the rows of the product. These run on from the end of one line to
the start of the next, and the sink skips the few between.

Where a pixel's channels do not fill the micro-kernel's runs, or in 3-D, the taps of the outer axes
are more channels, and the lines share nothing. A run may then span neighbouring columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf, prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.inputs import BoundInput, Input
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.runs import Run
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Rows
from collage.kernels.codegen.gemm.rounding import Read, gauge_row, reader, round_row, row_gauge
from collage.kernels.codegen.gemm.tasks import Share, Tasks
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, least, pick
from collage.kernels.codegen.vector import splat
from collage.kernels.sizes import LINE, ceil_div, padded_stride, round_up

FEWEST_LINES = 3  # of a block, or it would round more of its border than of itself


def can_round_lines(layout: Layout, micro: MicroKernel) -> bool:
    """Whether one tap's codes can stand for any tap's. A limit on a norm ties them together."""
    offsets, limits = layout.last.offsets, micro.scaling and micro.scaling.rows
    are_neighbours = offsets[-1] - offsets[0] == len(offsets) - 1
    return (
        micro.rounds_rows
        and not micro.is_paired  # Its rows have a sum over all their taps.
        and layout.positions == 1
        and len(offsets) > layout.last.step
        and layout.source_pitch % layout.lanes == 0
        and (are_neighbours or layout.source_pitch % _run(layout, micro) == 0)
        and (not limits or limits.norm == limits.half_run_norm == inf)
    )


def shares_lines(layout: Layout, micro: MicroKernel) -> bool:
    return len(layout.outer) == 1 and layout.channels % _run(layout, micro) == 0


def pixel_depth(layout: Layout, micro: MicroKernel) -> int:
    return layout.channels if shares_lines(layout, micro) else layout.source_pitch


def spare_rows(layout: Layout, micro: MicroKernel) -> int:
    """Between two lines. Their columns hold the last row's other taps, and its padding."""
    padding = micro.words(layout.depth) * micro.per_word - layout.depth
    return (max(layout.last.offsets) + ceil_div(padding, layout.source_pitch)) // layout.last.step


def _run(layout: Layout, micro: MicroKernel) -> int:
    """The depths in a vector of codes."""
    return micro.per_word * layout.lanes


@dataclass(frozen=True)
class Lines(Input):
    def bind(self, b: Builder, gemm: Gemm) -> "_BoundLines":
        return _BoundLines(self, b, gemm)


class _BoundLines(BoundInput):
    has_gaps = True

    def __init__(self, source: Lines, b: Builder, gemm: Gemm) -> None:
        super().__init__(source, b, gemm)
        layout, micro, last = source.layout, gemm.micro_kernel, source.layout.last
        self.depth, self.most_rows = pixel_depth(layout, micro), layout.units
        self.step, self.taps = 1, [0]  # down the lines, as far as these are shared
        if shares_lines(layout, micro):
            (axis,) = layout.outer
            self.step, self.taps = axis.step, [tap - axis.offsets[0] for tap in axis.offsets]
        self.is_in_place = (
            source.order == "blocked" and not source.view and shares_lines(layout, micro)
        )
        self.phases = sorted({tap % self.step for tap in self.taps})

        grid = self.grid if layout.outer else [self.grid[0], 1, self.grid[1]]
        self.planes, self.height, self.width = grid[:-2], grid[-2], grid[-1]
        spare = spare_rows(layout, micro)
        widest = max(layout.units // (FEWEST_LINES if layout.outer else 1), 1)
        self.across = b.let(divide_up(self.width, widest))  # blocks
        self.pitch = b.let(divide_up(self.width, self.across) + spare)  # rows, from line to line
        down = b.let(divide_up(self.height, divide(layout.units + spare, self.pitch)))
        even = least(self.height, divide_up(down, b.threads) * b.threads)
        self.down = b.let(choose(down > 1, even, 1))
        self.lines = b.let(divide_up(self.height, self.down) + max(self.taps) // self.step)

        self.columns = b.let(self.pitch * last.step)
        pixels = b.let(len(self.phases) * self.lines * self.columns)
        self.has_whole_runs = self.depth % _run(layout, micro) == 0
        self.floats, self.words = (  # from one pixel to the next
            padded_stride(own) if self.has_whole_runs else own
            for own in (self.depth, self.depth // micro.per_word)
        )
        self.staged = b.allocate("float32", (pixels + b.lanes) * self.floats)
        # The last tile's spare rows read on past the end.
        self.part_stride = b.let((pixels + micro.unit.row_step * last.step) * self.words + LINE)
        self.codes = b.allocate(micro.rows, micro.unit.parts * self.part_stride)
        self.steps = b.allocate("float32", round_up(layout.units, micro.unit.row_step * b.lanes))
        self.run_starts = b.allocate("int64", micro.words(layout.depth) // micro.unit.depth_step)

    def tasks(self, chunks: int) -> Tasks:
        """Here a share's `first` is the number of its block."""
        blocks = self.b.let(prod(self.planes) * self.down * self.across)
        splits = self.b.let(choose(blocks * self.layout.groups >= 8 * self.b.threads, 1, chunks))
        return Tasks(blocks, blocks, chunks, splits, batches=self.layout.groups)

    @contextmanager
    def runs(self, share: Share) -> Iterator[Run]:
        first, lines = self._corner(share)
        with self.b.loop(lines) as line:
            yield replace(self._below(first, line), tile=self.b.let(line * self.pitch))

    @contextmanager
    def places(self, share: Share) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        with self.runs(share) as run:
            yield [run.image, *run.starts], run.tile, run.units

    def pack(self, share: Share) -> None:
        b, micro, (first, lines) = self.b, self.micro_kernel, self._corner(share)
        lines, factor = b.let(lines + max(self.taps) // self.step), None
        if not self.is_in_place:
            for run, pixel in self._input_lines(first, lines):
                floats = self.staged.at(pixel * self.floats)
                with b.loop(self.depth // b.lanes) as vector:
                    source = b.let(vector * b.lanes)
                    self.fill(run, source, 0, floats + source, self.columns, self.floats)
        if micro.scaling:
            gauge = row_gauge(b, micro)
            for pixel, read in self._pixels(first, lines, are_staged=not self.is_in_place):
                gauge_row(b, gauge, read, self.depth, self.staged + pixel * self.floats)
            factor = b.let(splat(b, 1.0) / (step := gauge.step_of_all()))
            with b.loop(ceil_div(self.most_rows, b.lanes)) as vector:
                (self.steps + vector * b.lanes).store(step)
        if self.has_whole_runs:
            are_staged = b.has("conditioning") or not self.is_in_place
            for pixel, read in self._pixels(first, lines, are_staged=are_staged):
                target = self.codes.at(pixel * self.words)
                round_row(b, micro, read, self.depth, factor, target, self.part_stride)
        else:  # Without a gap between them, the pixels are one long row.
            depth = b.let(lines * self.columns * self.depth)
            round_row(b, micro, reader(self.staged), depth, factor, self.codes, self.part_stride)
        self._find_runs()

    def rows(self, share: Share) -> Iterator[Rows]:
        micro, (first, lines) = self.micro_kernel, self._corner(share)
        yield Rows(
            *(lambda _: self.codes, self.b.let((lines - 1) * self.pitch + first.units)),
            *(self.most_rows, micro.words(self.layout.depth), self.words * self.layout.last.step),
            run=micro.unit.depth_step,
            run_starts=self.run_starts,
            part_stride=self.part_stride,
            steps=(lambda _: self.steps) if micro.scaling else None,
            is_rounded=True,
        )

    def _corner(self, share: Share) -> tuple[Run, Expr]:
        """A block's first run, and the number of them."""
        b = self.b
        image, *starts, down, across = b.split(share.first, [*self.planes, self.down, self.across])
        top, bottom = (b.let(divide(self.height * (down + i), self.down)) for i in (0, 1))
        left, right = (b.let(divide(self.width * (across + i), self.across)) for i in (0, 1))
        starts += [top, left] if self.layout.outer else [left]
        return Run(image, share.batch, starts, b.let(right - left), 0), b.let(bottom - top)

    def _below(self, run: Run, lines: Expr) -> Run:
        if not self.layout.outer:
            return run
        *planes, top, left = run.starts
        return replace(run, starts=[*planes, self.b.let(top + lines), left])

    def _input_lines(self, first: Run, lines: Expr) -> Iterator[tuple[Run, Expr]]:
        """A loop over so many of each phase, with the number of each one's first pixel."""
        with self.b.loop(len(self.phases)) as phase, self.b.loop(lines) as line:
            run = replace(self._below(first, line), skipped=self.b.let(pick(self.phases, phase)))
            yield run, self.b.let((phase * self.lines + line) * self.columns)

    def _pixels(self, first: Run, lines: Expr, *, are_staged: bool) -> Iterator[tuple[Expr, Read]]:
        for run, start in self._input_lines(first, lines):
            channels = None if are_staged else self.channel_reader(run)
            with self.b.loop(self.columns) as column:
                pixel = self.b.let(start + column)
                yield (
                    pixel,
                    channels(column) if channels else reader(self.staged.at(pixel * self.floats)),
                )

    def _find_runs(self) -> None:
        b, micro, offsets = self.b, self.micro_kernel, self.layout.last.offsets
        phases = [self.phases.index(tap % self.step) for tap in self.taps]
        lines = [tap // self.step for tap in self.taps]
        sizes = [0, len(self.taps), self.depth // micro.per_word]
        with b.loop(micro.words(self.layout.depth) // micro.unit.depth_step) as run:
            across, down, word = b.split(run * micro.unit.depth_step, sizes)
            line = pick(phases, down) * self.lines + pick(lines, down)
            pixel = line * self.columns + pick(offsets, across)
            self.run_starts[run] = pixel * self.words + word
