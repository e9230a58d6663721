"""The loop nest for a matrix unit whose sums go straight to their place.

    for each panel
      for each tile of rows
        for each run of the depth      multiplies, and finishes a few rows of the tile before

The vector units would otherwise wait for the matrix unit, and then it for them. One more turn
finishes the last tile.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from collage.kernels.codegen.builder import Builder, Variable
from collage.kernels.codegen.gemm.matrix_unit import SIDE, MatrixUnit
from collage.kernels.codegen.gemm.operands import Panels, Rows, Write
from collage.kernels.codegen.gemm.scaling import COLUMN_FACTS
from collage.kernels.codegen.gemm.units import Tile, TileProduct
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, least, most, remainder
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import fma, splat
from collage.kernels.sizes import LINE

_HEIGHT = 2 * SIDE
_FETCHED = 4 * LINE  # words that are prefetched at once


def pipelined(
    b: Builder, unit: MatrixUnit, rows: Rows, panels: Panels, writer: Callable[[Expr], Write]
) -> None:
    """`writer` gives what takes the rows of a panel."""
    width, iterations = panels.vectors * SIDE, b.let(divide(rows.depth, SIDE))
    panel_words, tile_words = b.let(panels.depth * unit.parts * width), _HEIGHT * width
    buffers = b.allocate("int32" if panels.scales else "float32", 2 * len(unit.passes) * tile_words)
    groups = b.let(divide_up(rows.count, _HEIGHT))
    steps = iterations * sum(len(own.terms) for own in unit.passes)
    rows_a_step = b.let(divide_up(_HEIGHT, steps))
    fetches = b.let(divide_up(panel_words, _FETCHED)) if panels.schedule.fetching_tiles else 0
    fetches_a_step = b.let(divide_up(fetches, groups * steps))

    def sums_of(turn: Expr) -> list[Pointer]:
        first = buffers.at(remainder(turn, 2) * len(unit.passes) * tile_words)
        return [first + number * tile_words for number in range(len(unit.passes))]

    def tile_of(turn: Expr, exists: Expr) -> tuple[Expr, Expr, Expr]:
        """Its panel, its first row and its height."""
        panel, group = b.split(turn, [0, groups])
        first = b.let(group * _HEIGHT)
        return panel, first, b.let(choose(exists, least(_HEIGHT, rows.count - first), 0))

    with b.outlined():
        fetched = b.variable(0)
        with b.loop(groups * panels.count + 1) as turn:
            panel, first, height = tile_of(turn, turn < groups * panels.count)
            last_panel, last_first, pending = tile_of(b.let(most(turn - 1, 0)), turn > 0)
            finish = _finisher(b, unit, rows, panels, last_panel, sums_of(turn + 1))
            write, done = writer(last_panel), b.variable(0)
            start = panels.start.at(panel * panel_words)
            fetched.set(choose(first > 0, fetched.get(), choose(height > 0, 0, fetches)))
            work = TileProduct(
                tile=Tile(_HEIGHT, panels.vectors),
                left=rows.plane(0).at(first * rows.stride),
                strides=(rows.stride, rows.run_stride, 1),
                panel=start,
                iterations=iterations,
                steps=SIDE,
                sums=buffers,
                sums_stride=width,
                run_starts=rows.run_starts,
                part_stride=rows.part_stride,
            )
            for own, sums in zip(unit.passes, sums_of(turn), strict=True):
                unit.clear(b, work.tile)
                with b.loop(iterations) as i:
                    for sized in _by_height(b, work, height):
                        unit.step(b, sized, own, i)
                    for line in _next(b, fetched, len(own.terms) * fetches_a_step, fetches):
                        for word in range(0, _FETCHED, LINE):
                            (start + panel_words + line * _FETCHED + word).prefetch(cache_level=2)
                    for row in _next(b, done, len(own.terms) * rows_a_step, pending):
                        write(last_first + row, finish(last_first, row))
                for sized in _by_height(b, replace(work, sums=sums), height):
                    unit.store(b, sized)


def _by_height(b: Builder, work: TileProduct, height: Expr) -> Iterator[TileProduct]:
    with b.when(height > SIDE):
        yield work
    with b.otherwise(), b.when(height > 0):
        yield replace(work, tile=replace(work.tile, rows=SIDE))


def _next(b: Builder, done: Variable, count: Expr, end: Expr) -> Iterator[Expr]:
    """A loop over up to `count` more numbers."""
    first = done.get()
    done.set(least(first + count, end))
    with b.loop(first, done.get()) as number:
        yield number


def _finisher(
    b: Builder, unit: MatrixUnit, rows: Rows, panels: Panels, panel: Expr, sums: list[Pointer]
) -> Callable[[Expr, Expr], list[Expr]]:
    """Gives a row's products, from a tile's first row and the row within it."""
    width = panels.vectors * SIDE
    columns = range(0, width, SIDE)
    facts = panels.scales and panels.scales.at(panel * COLUMN_FACTS * width)
    scales = [((facts + c).load(), (facts + 2 * width + c).load()) for c in columns if facts]

    def finish(first: Expr, row: Expr) -> list[Expr]:
        totals = [unit.total(b, [own + row * width + c for own in sums]) for c in columns]
        if rows.steps:
            step = b.let(splat(b, rows.steps(0)[first + row]))
            totals = [x * step for x in totals]
        return [fma(b, x, *own) for x, own in zip(totals, scales, strict=True)] if facts else totals

    return finish
