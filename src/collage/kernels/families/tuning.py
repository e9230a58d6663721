"""What the families that multiply share: their knobs for the core, and the direct algorithm."""

from collections.abc import Callable, Iterable, Sequence

from collage.kernels.codegen.gemm.core import Gemm, Sink, Source, Weights
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.scaling import RUN
from collage.kernels.codegen.gemm.table import FLOAT32, micro_kernels
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.family import Knobs, need
from collage.kernels.matching.weights import Matrix, is_exact
from collage.kernels.sizes import ceil_div, round_up
from collage.plan.machine import Isa

_DIRECT_FLOATS = 40_000  # of a block's input, which should stay in the second-level cache
_GROUPED_ROWS = 128


def core_knobs(algorithm: str, micro_kernel: MicroKernel, tile: Tile) -> Knobs:
    names = {"algorithm": algorithm, "micro_kernel": micro_kernel.name}
    names |= {"rung": micro_kernel.rung} if micro_kernel.rung else {}
    return {**names, "rows": tile.rows, "vectors": tile.vectors}


def tile_of(knobs: Knobs) -> Tile:
    return Tile(knobs["rows"], knobs["vectors"])


def with_other_micro_kernels(
    variants: Sequence[Knobs],
    variant: Callable[[MicroKernel], Knobs],
    size: Size,
    isa: Isa,
    weights: Matrix | None = None,
) -> list[Knobs]:
    """A layer's float32 variants, and one for each other row of the table that is worth a try.

    Of the rows that are exact only for some weights, the first that fits is enough.
    """
    variants, has_exact = list(variants), False
    for micro_kernel in micro_kernels(isa).values():
        rank = micro_kernel.rank(size) if micro_kernel.rank else None
        if rank is None or micro_kernel.rung or (has_exact and micro_kernel.holds):
            continue
        if is_exact(micro_kernel, weights):
            variants.insert(rank, variant(micro_kernel))
            has_exact |= micro_kernel.holds is not None
    return variants


def rungs_for(size: Size, isa: Isa, *, are_weights_constant: bool = True) -> list[MicroKernel]:
    """The rungs that are worth a try for a layer. Some can prepare only constant weights."""
    return [
        row
        for row in micro_kernels(isa).values()
        if row.rung and row.rank and row.rank(size) is not None
        if not row.is_grouped
        if are_weights_constant or (row.rounds_rows and not row.unit.header)
    ]


def grouped_rungs(size: Size, isa: Isa) -> list[MicroKernel]:
    """Only products of matrices have these."""
    rows = (row for row in micro_kernels(isa).values() if row.is_grouped and row.rank)
    return [
        row for row in rows if row.rank and row.rank(size) is not None and size.depth % RUN == 0
    ]


def grouped_knobs(micro_kernel: MicroKernel, columns: int, isa: Isa) -> Knobs:
    """With the first tile that pads the columns by little."""
    tiles = micro_kernel.unit.tiles(isa)
    fitting = (tile for tile in tiles if -columns % (tile.vectors * isa.lanes) < columns / 50)
    tile = next(fitting, tiles[-1])
    return {**core_knobs("packed", micro_kernel, tile), "block": round_up(_GROUPED_ROWS, tile.rows)}


def direct_tile(columns: int, pixels: int, isa: Isa, widths: Iterable[int] = range(1, 5)) -> Tile:
    """For runs of this many pixels, and of one of these widths in vectors."""
    all_vectors = columns // isa.lanes

    def cycles(tile: Tile) -> float:
        loads = (tile.rows + 2) * ceil_div(all_vectors, tile.vectors) + all_vectors
        return ceil_div(pixels, tile.rows) * (tile.rows * all_vectors + loads / 4)

    tiles = [Tile(rows, vectors) for vectors in widths for rows in range(4, 15)]
    return min((t for t in tiles if (t.rows + 1) * t.vectors < isa.registers), key=cycles)


def direct_knobs(depth: int, columns: int, pixels: int, isa: Isa) -> Knobs:
    tile, block = direct_tile(columns, pixels, isa), min(max(_DIRECT_FLOATS // depth, 48), 256)
    return {**core_knobs("direct", FLOAT32, tile), "block": round_up(block, tile.rows)}


def direct_gemm(
    source: Source, depth: int, columns: int, sink: Sink, knobs: Knobs, lanes: int
) -> tuple[Gemm, list[int]]:
    """The kernel, and the widths of its panels. They differ, so that no column is spare."""
    need(knobs["micro_kernel"] == FLOAT32.name, "the direct algorithm multiplies floats in place")
    panels = ceil_div(columns // lanes, knobs["vectors"])
    vectors = ceil_div(columns // lanes, panels)
    narrow = panels * vectors - columns // lanes
    weights, tile = Weights(depth, panels, narrow=narrow), Tile(knobs["rows"], vectors)
    kernel = Gemm(source, weights, FLOAT32, tile, sink)
    return kernel, weights.widths(tile, lanes)


def upgraded(knobs: Knobs, algorithm: str, micro_kernel: str = FLOAT32.name) -> Knobs:
    """Format 1's first plans implied the algorithm and the micro-kernel by which knobs they had."""
    if "algorithm" in knobs:
        return knobs
    names = {"span": "block", "panels": "block"}
    kept = {
        names.get(k, k): v for k, v in knobs.items() if k not in ("strassen", "storage", "bytes")
    }
    return {**kept, "algorithm": algorithm, "micro_kernel": micro_kernel}
