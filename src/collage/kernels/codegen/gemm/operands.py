"""Where a product's three matrices lie while it is multiplied. Depths and strides count words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.pointer import Pointer

# Finishes and stores a row's vectors of one panel.
Write = Callable[[Expr, Sequence[Expr]], None]


@dataclass(frozen=True)
class Rows:
    """The left matrix. Winograd and Strassen have several, the planes, each with its weights."""

    plane: Callable[[Expr], Pointer]
    count: Expr
    most: int  # that `count` can be
    depth: Expr
    stride: Expr  # from one row to the next
    planes: int = 1
    first_weights: int = 0  # the plane of the weights that the first plane meets
    # A row's words lie side by side, unless they come in runs of `run` words that are `step` apart.
    run: int = 0
    run_stride: Expr = 0
    step: int = 1
    run_starts: Pointer | None = None  # stand in for `run_stride` where the runs lie unevenly
    part_stride: Expr = 0  # from one part of rounded numbers to the next
    # What happens where the tiles do not divide the rows. Balanced: some tiles are shorter.
    # Padded: the last is filled with spare rows. Overlapping: it goes back over the one before.
    edge: Literal["balanced", "padded", "overlapping"] = "balanced"
    tile_stride: Expr = None  # of padded rows, from one tile's first to the next one's
    may_be_few: bool = False  # Have code for as few rows as a decoder's step has.
    is_packed: bool = False  # They are the task's own copy.
    is_far: bool = False  # They may not be in the cache yet.
    # Is called with a tile's first row in each iteration, to fetch what the source reads next.
    fetch: Callable[[Expr, Expr], None] | None = None
    # For rounding alone: where a row starts, if no one stride leads to them all.
    start: Callable[[Expr], Pointer] | None = None
    is_rounded: bool = False  # They are in the micro-kernel's words already.
    steps: Callable[[Expr], Pointer] | None = None  # of a plane's rows, if they are scaled
    # If they are to be paired: their first sums, for each of the unit's sets of pairs.
    offsets: Callable[[Expr], Sequence[Pointer]] = lambda plane: ()


class Transform(Protocol):
    """Makes `size` planes of weights from `taps` stored ones."""

    @property
    def taps(self) -> int: ...

    @property
    def size(self) -> int: ...

    def filters(self, b: Builder, values: Sequence[Expr]) -> list[Expr]: ...


class Narrow(Protocol):
    """A panel that is stored in other words than it is multiplied in."""

    @property
    def words_a_float(self) -> float: ...

    def widen(self, into: Pointer, first: Expr, depths: Expr) -> Pointer:
        """Gives what is stored behind those depths."""


@dataclass(frozen=True)
class Schedule:
    """How a panel is read. It comes in pieces that stay in the cache while all the rows pass."""

    piece: int = 0  # the most depth. 0 takes the panel whole.
    fetching_tiles: int = 0  # that are expected to share the prefetching of the next piece
    cache_level: int = 1


@dataclass(frozen=True)
class Panels:
    """The right matrix, as [panel][plane][depth][part][a tile's width]."""

    start: Pointer
    count: Expr
    vectors: int
    depth: Expr  # as it is stored
    schedule: Schedule
    planes: int = 1
    # If the planes are made at run time, its taps take the place of the parts.
    transform: Transform | None = None
    scales: Pointer | None = None  # of scaled codes, as [panel][plane][fact][a tile's width]
    to_widen: Narrow | None = None  # With one, `start` is only room for a piece of it.


@dataclass(frozen=True)
class Place:
    """Of a tile."""

    plane: Expr
    panel: Expr
    row: Expr
    tile: Tile


@dataclass(frozen=True)
class Sums:
    """The result, with room for the rows that a unit's `row_step` rounds up to."""

    plane: Callable[[Expr], Pointer]
    stride: Expr
    prefetch: Callable[[Place], None] | None = None  # is called before a tile's first piece
    # If there is one, it is called after each tile, whose sums lie at the plane's start.
    finish: Callable[[Place], None] | None = None
