"""The one loop nest around the micro-kernels.

    for each panel of the weights
      for each plane
        for each piece of the depth      the piece stays in the cache
          for each tile of rows          the micro-kernel, which prefetches the next piece

A few rows cannot hide that prefetch. They wait for memory, so they take the panels whole, as one
stream that they fetch a little ahead.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.balanced_rows import balanced_rows
from collage.kernels.codegen.gemm.grouped import GroupedUnit
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.narrow_floats import NarrowUnit
from collage.kernels.codegen.gemm.operands import Panels, Place, Rows, Sums
from collage.kernels.codegen.gemm.pairing import PairedUnit
from collage.kernels.codegen.gemm.rounding import rounded_rows, row_reader
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.units import Scales, Tile, TileProduct
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, equal, index, least
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import transpose
from collage.kernels.sizes import LINE, ceil_div, padded_stride, round_up

# A core with narrow vectors has fewer misses in flight, and is slowed by asking for more. Weights
# in groups need the longer lead on any core.
_LINES_AHEAD, _FEWER_LINES_AHEAD = 64, 24
_ROWS_AHEAD = 4  # that are prefetched while a matrix is packed
_MOST_UNROLLED_LINES = 31  # of prefetches. More are a loop, which fetches just the tile's share.
_MOST_STEPS = 4  # in an iteration, where the rows' layout leaves the choice


@dataclass(frozen=True)
class _Piece:
    """Of one plane of a panel."""

    plane: Expr
    first: Expr  # iteration
    iterations: Expr
    weights: Pointer
    following: Pointer  # what is multiplied next, as it is stored


class MacroKernel:
    """Make it inside a task, after `Builder.launch`."""

    def __init__(self, b: Builder, micro_kernel: MicroKernel, tile: Tile) -> None:
        self.b, self.micro_kernel, self.unit, self.tile = b, micro_kernel, micro_kernel.unit, tile
        self.unit.start(b)
        b.is_coarse, b.sums_products = bool(micro_kernel.rung), True

    def multiply(self, rows: Rows, panels: Panels, sums: Sums) -> None:
        """Sets the sums to the product. The rows are those that `rounded` has given."""
        b, tile = self.b, replace(self.tile, vectors=panels.vectors)
        with ExitStack() as branches:
            for height in sorted({1, 2, tile.rows}) if rows.may_be_few else ():
                with b.when(rows.count <= height):
                    few = replace(rows, count=height, edge="padded", tile_stride=0)
                    whole = replace(panels, schedule=replace(panels.schedule, piece=0))
                    quiet = replace(sums, prefetch=None)
                    self._nest(replace(tile, rows=height), few, whole, quiet, is_few=True)
                branches.enter_context(b.otherwise())
            if rows.edge == "overlapping":
                with b.when(rows.count < tile.rows):
                    self._nest(replace(tile, rows=1), rows, panels, sums)
                branches.enter_context(b.otherwise())
            self._nest(tile, rows, panels, sums)

    def rounded(self, rows: Rows, is_new: Expr = None) -> Rows:
        if isinstance(self.unit, PairedUnit):
            return balanced_rows(self.b, self.unit, self.tile, rows, is_new)
        if isinstance(self.unit, NarrowUnit):
            return self.unit.in_words(rows)
        if isinstance(self.unit, GroupedUnit):
            return self.unit.rounded(
                self.b, rows, partial(row_reader, self.b, self.tile, rows, 0), is_new
            )
        return rounded_rows(self.b, self.micro_kernel, self.tile, rows, is_new)

    def pack_panels(
        self,
        into: Pointer,
        rows: Expr,
        columns: Expr,
        matrix: Pointer,
        stride: Expr,
        depth: Expr = None,
    ) -> None:
        """Pack a right matrix of floats that is not constant, from rows that are `stride` apart.

        Rows of zeros fill it up to `depth`.
        """
        b, width = self.b, self.tile.vectors * self.b.lanes
        depth = rows if depth is None else depth
        with b.loop(depth) as row, b.loop(divide_up(columns, width)) as panel:
            end = b.let(choose(index(row) < rows, columns, 0))
            for start in range(0, width, b.lanes):
                source = matrix + row * stride + (column := panel * width + start)
                (source + _ROWS_AHEAD * stride).prefetch()
                target = into + (panel * depth + row) * width + start
                target.store(source.load(b.mask(0, end - column)))

    def pack_columns(
        self,
        into: Pointer,
        rows: Expr,
        columns: Expr,
        matrix: Pointer,
        stride: Expr,
        depth: Expr,
    ) -> None:
        """Likewise from columns that are `stride` apart. `depth` is `rows`, in whole vectors."""
        b, lanes, vectors = self.b, self.b.lanes, self.tile.vectors
        with b.loop(divide_up(columns, vectors * lanes) * vectors) as group:
            panel, vector = b.split(group, [0, vectors])
            target = into.at((panel * depth * vectors + vector) * lanes)
            own = [matrix.at(least(group * lanes + i, columns - 1) * stride) for i in range(lanes)]
            for row, mask in b.vectors(rows):
                for i, x in enumerate(transpose(b, [(column + row).load(mask) for column in own])):
                    (target + (row + i) * vectors * lanes).store(x)

    def _nest(
        self, tile: Tile, rows: Rows, panels: Panels, sums: Sums, *, is_few: bool = False
    ) -> None:
        b, width = self.b, tile.vectors * self.b.lanes
        pieces = self._pieces(rows, panels)
        steps = rows.run or self._steps(rows.depth, pieces)
        strides = rows.stride, rows.run_stride if rows.run else steps, rows.step
        stored_planes = rows.planes // (panels.transform.size if panels.transform else 1)

        def multiply_tiles(piece: _Piece, panel: Expr, is_first: Expr, is_last: Expr) -> None:
            starts = rows.run_starts and rows.run_starts.at(piece.first)
            left = rows.plane(piece.plane).at(0 if starts else piece.first * strides[1])
            results, unpacked = sums.plane(piece.plane).hoisted(), None
            if isinstance(self.unit, GroupedUnit) and not is_few:
                unpacked = self.unit.unpacked(b, piece.weights, width, panels.depth)
            prefetch: Callable[[Expr], None]
            for group, groups, row, height in self._tiles(rows, tile.rows):
                place = Place(piece.plane, panel, row, replace(tile, rows=height))
                if sums.prefetch:
                    with nullcontext() if is_first is None else b.when(is_first):
                        sums.prefetch(place)
                is_padded = rows.edge == "padded"
                own = left.at(group * rows.tile_stride if is_padded else row * rows.stride)
                if is_streamed := is_few and panels.schedule.fetching_tiles > 0:
                    prefetch = _fetch_nothing
                elif rows.fetch:
                    prefetch = partial(rows.fetch, row)
                elif rows.is_far:
                    prefetch = partial(_fetch_rows, rows, own, height)
                else:
                    prefetch = self._fetch_weights(panels, piece, steps, group, groups)
                target = results if sums.finish else results + row * sums.stride + panel * width
                work = TileProduct(
                    *(place.tile, own, strides, piece.weights, piece.iterations, steps),
                    *(target, sums.stride, is_first, prefetch, is_few),
                    *(self._scales(rows, panels, place), starts, rows.part_stride, unpacked),
                    *(is_last, self._lines_ahead if is_streamed else 0),
                )
                self.unit.multiply(b, work)
                if sums.finish:
                    sums.finish(place)

        # Outlined, the loop over the tiles has the registers to itself.
        is_one_tile = isinstance(rows.count, int) and rows.count <= tile.rows
        with (
            b.outlined() if is_one_tile else nullcontext(),
            b.loop(panels.count) as panel,
            b.loop(stored_planes) as plane,
            b.loop(pieces) as number,
        ):
            first, iterations = _part(b, rows.depth, steps, pieces, number)
            line = (panel * panels.planes + rows.first_weights + plane) * panels.depth
            is_first = None if isinstance(pieces, int) and pieces == 1 else equal(number, 0)
            # A pair's sums are floats, so the pieces can be added before they are scaled.
            defers = is_first is not None and self.micro_kernel.is_paired
            is_last = equal(number, pieces - 1) if defers else None
            for piece in self._read(panels, plane, line, first, iterations, steps):
                with nullcontext() if is_one_tile else b.outlined():
                    multiply_tiles(piece, panel, is_first, is_last)

    @property
    def _lines_ahead(self) -> int:
        is_far = self.b.lanes >= 16 or self.micro_kernel.is_grouped
        return _LINES_AHEAD if is_far else _FEWER_LINES_AHEAD

    def _pieces(self, rows: Rows, panels: Panels) -> Expr:
        if not (most := panels.schedule.piece):
            return 1
        most = max(most // self.unit.parts, rows.run)
        if isinstance(rows.depth, int):
            return ceil_div(rows.depth, most)
        return self.b.let(divide_up(rows.depth, most))

    def _steps(self, depth: Expr, pieces: Expr) -> int:
        # Unrolled, integer sums are regrouped by LLVM until they no longer fit the registers.
        if self.micro_kernel.is_integer or not isinstance(depth, int):
            return 1
        whole = depth if depth % pieces else depth // pieces
        return max(steps for steps in range(1, _MOST_STEPS + 1) if whole % steps == 0)

    def _read(
        self, panels: Panels, stored: Expr, line: Expr, first: Expr, iterations: Expr, steps: int
    ) -> Iterator[_Piece]:
        """Yields a stored piece, or in a loop the planes that a transform makes of it."""
        b, transform, width = self.b, panels.transform, panels.vectors * self.b.lanes
        if panels.to_widen:
            following = panels.to_widen.widen(panels.start, first * steps, iterations * steps)
            yield _Piece(stored, first, iterations, panels.start, following)
            return
        line_words = width * (transform.taps if transform else self.unit.parts)
        weights, lines = panels.start.at((line + first * steps) * line_words), iterations * steps
        following = weights + lines * line_words
        if transform is None:
            yield _Piece(stored, first, iterations, weights, following)
            return
        stride = padded_stride(lines * width)
        planes = b.allocate("float32", transform.size * stride)
        with b.loop(lines) as depth, b.loop(panels.vectors) as vector:
            taps = weights + depth * line_words + vector * b.lanes
            values = [(taps + tap * width).load() for tap in range(transform.taps)]
            for plane, value in enumerate(transform.filters(b, values)):
                (planes + plane * stride + depth * width + vector * b.lanes).store(value)
        with b.loop(transform.size) as i:
            share = lines * line_words // transform.size
            plane, own = stored * transform.size + i, planes.at(i * stride)
            yield _Piece(plane, first, iterations, own, following + i * share)

    def _tiles(self, rows: Rows, most: int) -> Iterator[tuple[Expr, Expr, Expr, int]]:
        """A loop that yields a tile's number, their count, its first row, and its height."""
        b, step = self.b, self.unit.row_step
        is_fixed = isinstance(rows.count, int)
        groups = ceil_div(rows.count, most) if is_fixed else b.let(divide_up(rows.count, most))
        if rows.edge != "balanced":
            with b.loop(groups) as group:
                is_padded = rows.edge == "padded"
                row = group * most if is_padded else least(group * most, rows.count - most)
                yield group, groups, b.let(row), most
            return
        units = b.let(divide_up(rows.count, step))
        size = b.let(divide_up(units, groups))
        larger_groups = b.let(units - (size - 1) * groups)
        with b.loop(groups) as group:
            row = b.let((group * (size - 1) + least(group, larger_groups)) * step)
            own = b.let(choose(index(group) < larger_groups, size, size - 1))
            for height in range(min(most, round_up(rows.most, step)), 0, -step):
                with b.when(equal(own * step, height)):
                    yield group, groups, row, height

    def _fetch_weights(
        self, panels: Panels, piece: _Piece, steps: int, group: Expr, groups: Expr
    ) -> Callable[[Expr], None]:
        """The tiles fetch the next piece in equal shares, a few lines in each iteration."""
        b, schedule, transform = self.b, panels.schedule, panels.transform
        if not schedule.fetching_tiles:
            return _fetch_nothing
        stored = transform.taps / transform.size if transform else self.unit.parts
        stored = panels.to_widen.words_a_float if panels.to_widen else stored
        words, line = ceil(steps * panels.vectors * b.lanes * stored), piece.following.line
        lines = ceil_div(words, line * schedule.fetching_tiles)
        share = b.let(least(lines * line, divide_up(words, groups)))
        done = b.variable(group * piece.iterations * share)  # LLVM would multiply it out each time.

        def prefetch(iteration: Expr) -> None:
            ahead = piece.following + done.get()
            if lines > _MOST_UNROLLED_LINES:
                with b.loop(divide_up(share, line)) as number:
                    (ahead + number * line).prefetch(cache_level=schedule.cache_level)
            else:
                for offset in range(0, lines * line, line):
                    (ahead + offset).prefetch(cache_level=schedule.cache_level)
            done.set(done.get() + share)

        return prefetch

    def _scales(self, rows: Rows, panels: Panels, place: Place) -> Scales | None:
        if not panels.scales:
            return None
        plane = place.panel * panels.planes + rows.first_weights + place.plane
        offsets = [own.at(place.row) for own in rows.offsets(place.plane)]
        return Scales(
            rows.steps(place.plane).at(place.row) if rows.steps else None,
            panels.scales.at(plane * COLUMN_FACTS * panels.vectors * self.b.lanes),
            has_offset=bool(self.micro_kernel.offset or offsets) and not self.unit.header,
            row_offsets=offsets,
        )


def _part(b: Builder, depth: Expr, steps: int, parts: Expr, number: Expr) -> tuple[Expr, Expr]:
    """The first iteration and the length of one of the depth's about equal parts."""
    count = depth // steps if isinstance(depth, int) else divide(depth, steps)
    if isinstance(count, int) and count % parts == 0:
        return number * (count // parts), count // parts
    first = b.let(divide(count * number, parts))
    return first, b.let(divide(count * (number + 1), parts) - first)


def _fetch_nothing(iteration: Expr) -> None:
    pass


def _fetch_rows(rows: Rows, left: Pointer, height: int, iteration: Expr) -> None:
    """Those of the next tile."""
    for line in range(0, height * rows.stride, LINE):
        (left + iteration * rows.run_stride + height * rows.stride + line).prefetch()
