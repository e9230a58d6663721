"""A few rows by a panel, as in a step of a decoder: this waits for the weights, not the arithmetic.

The processor fetches only a little way ahead in one stream of memory. So the panel is cut along the
depth, and its parts are read side by side.
"""

from collections.abc import Callable

from collage.kernels.builder import Builder, Expr, Pointer
from collage.kernels.tile import Tile
from collage.kernels.vector import fma, splat

_STREAMS = 4
_CHAINS = 8  # of sums that do not wait for each other, to keep the multipliers busy


def multiply_in_streams(
    b: Builder,
    tile: Tile,
    left: Callable[[int, Expr, Expr], Pointer],
    panel: Pointer,
    turns: int,
    sums: Callable[[int], Pointer],
) -> None:
    """Sets `sums(row)` to the product, as `Tile.multiply` does."""
    cells = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]
    copies = range(min(_STREAMS, -(-_CHAINS // len(cells))))
    totals = [{cell: b.variable(splat(b, 0.0)) for cell in cells} for _ in copies]

    def add(starts: list[int], length: int) -> None:
        with b.loop(length) as i, b.loop(tile.steps) as step:
            for stream, start in enumerate(starts):
                own = totals[stream % len(totals)]
                line = panel + ((start + i) * tile.steps + step) * (tile.vectors * b.lanes)
                weights = [(line + vector * b.lanes).load() for vector in range(tile.vectors)]
                for row in range(tile.rows):
                    number = b.let(splat(b, left(row, start + i, step)[0]))
                    for vector, weight in enumerate(weights):
                        own[row, vector].set(fma(b, number, weight, own[row, vector].get()))

    length, rest = divmod(turns, _STREAMS)
    add([stream * length for stream in range(_STREAMS)], length)
    add([turns - rest], rest)
    for row, vector in cells:
        first, *others = (own[row, vector].get() for own in totals)
        (sums(row) + vector * b.lanes).store(sum(others, first))
