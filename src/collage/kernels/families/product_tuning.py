"""The variants of a product that are worth measuring."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod

from collage.graph.graph import Graph, Node
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.table import FLOAT24, FLOAT32, PAIRED, for_few_rows, micro_kernels
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.gemm.widening import FEWEST_ROWS
from collage.kernels.families.tuning import (
    core_knobs,
    direct_knobs,
    grouped_knobs,
    grouped_rungs,
    rungs_for,
    with_other_micro_kernels,
)
from collage.kernels.family import Knobs, shape_of
from collage.kernels.matching.product import matrix_of, sides_of
from collage.kernels.matching.rungs import can_condition
from collage.kernels.matching.weights import is_dense
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa

_BLOCK_FLOATS = 40_000  # of packed rows, which should stay in the second-level cache
_WIDENED_BLOCKS = 1.4  # Each block widens all the weights.
_CACHED_WEIGHTS = 1_500_000  # More come from memory, so the threads should not both read them all.


def variants_by_algorithm(node: Node, isa: Isa) -> list[list[Knobs]]:
    """Direct, packed and planar ones, as far as they apply. Strassen's are among the packed."""
    depth, columns = sides_of(node, isa)
    if node.op != "Conv":
        return [_packed_variants(node, isa)]
    kinds = []
    if depth and columns:
        pixels = prod(shape_of(node.outputs[0])[2:])
        kinds += [[direct_knobs(depth, columns, pixels, isa)], _packed_variants(node, isa)]
    # The plain layout has no spare channels, and needs no reorder beside a host without blocks.
    if (depth, columns) != matrix_of(node).shape or not isa.shares_blocks:
        kinds.append(_planar_variants(node, isa))
    return sorted(kinds, key=lambda kind: -micro_kernels(isa)[kind[0]["micro_kernel"]].speed)


def _size(node: Node, depth: int, columns: int) -> Size:
    result, own_columns = node.outputs[0], matrix_of(node).shape[1]
    rows, fewest = prod(shape_of(result)), min(map(prod, result.observed))
    return Size(rows // own_columns, fewest // own_columns, depth, columns)


def _planar(depth: int, isa: Isa, micro_kernel: MicroKernel, tile: Tile | None = None) -> Knobs:
    tile = tile or micro_kernel.unit.tiles(isa)[0]
    panels = min(16, 1 + _BLOCK_FLOATS // (depth * tile.vectors * isa.lanes))
    return {**core_knobs("planar", micro_kernel, tile), "block": panels + micro_kernel.is_paired}


def _planar_variants(node: Node, isa: Isa) -> list[Knobs]:
    size = _size(node, *matrix_of(node).shape)
    variant = partial(_planar, size.depth, isa)
    variants = [variant(FLOAT32, tile) for tile in FLOAT32.unit.tiles(isa)]
    pixels = prod(shape_of(node.outputs[0])[2:])
    if paired := _pairing_for(node, size, isa):
        # Three vectors load the least for their work, which is worth a little padding.
        def padded(tile: Tile) -> float:
            return round_up(pixels, tile.vectors * isa.lanes) * (1 if tile.vectors == 3 else 1.05)

        variants.insert(1, variant(paired, min(paired.unit.tiles(isa), key=padded)))
    return with_other_micro_kernels(variants, variant, size, isa)


def _packed(
    size: Size,
    isa: Isa,
    algorithm: str,
    blocks: float,
    choice: int = 0,
    micro_kernel: MicroKernel = FLOAT32,
) -> Knobs:
    """`blocks` is a multiple of the usual block, and `choice` counts among the tiles."""
    parts = 2 if algorithm == "strassen" else 1

    def padded_size(tile: Tile) -> int:
        tall, wide = parts * tile.rows, parts * tile.vectors * isa.lanes
        tall = 1 if micro_kernel.rounds_rows and parts == 1 else tall  # It pads little or not.
        padded = round_up(size.rows, tall) * round_up(size.columns, wide)
        return padded // (1 + size.rows * size.columns // 25)

    # A broadcast to 16 lanes is dear, so there the wider tile has the first place.
    tiles = micro_kernel.unit.tiles(isa)[:: -1 if isa.lanes == 16 else 1]
    tile = sorted(tiles, key=padded_size)[choice]
    if micro_kernel.is_paired and parts == 1 and size.columns > 64:
        # Narrow panels pad no column, and this tile loads the least for its work.
        tile = next((each for each in tiles if each.vectors == 3), tile)
    # Each block reads all the weights, so large ones need more rows to be worth the wait.
    fewest = 96 if size.depth * size.columns > 100_000 else 48
    block = round(blocks * min(max(_BLOCK_FLOATS // size.depth, fewest), 256))
    return {
        **core_knobs(algorithm, micro_kernel, tile),
        "block": round_up(block, parts * tile.rows),
    }


def _is_worth_halving(size: Size) -> bool:
    """Not where some calls have a few rows, which would wait for 7/4 of the weights."""
    is_large = min(size.depth, size.columns) >= 192 and size.rows >= 96
    return is_large and for_few_rows(size) is None


def _pairing_for(node: Node, size: Size, isa: Isa) -> MicroKernel | None:
    """It loses on a CPU without spare adders, so it is never the untuned choice."""
    is_large = size.rows >= 24 and min(size.depth, size.columns) >= (64 if isa.lanes == 16 else 128)
    row = micro_kernels(isa).get(PAIRED.name) if is_large else None
    return row if row and matrix_of(node).passes(is_dense) else None


def _paired_variants(size: Size, isa: Isa, row: MicroKernel) -> list[Knobs]:
    variant = partial(_packed, size, isa, micro_kernel=row)
    blocks = (2.1, 1.35) if size.depth * size.columns > _CACHED_WEIGHTS else (1.35, 0.7)
    whole, halved = (blocks, 1) if isa.lanes == 16 else ((2 / 3,), 1.4)
    strassen = [variant("strassen", halved)] * _is_worth_halving(size)
    return [*(variant("packed", each) for each in whole), *strassen]


def _packed_variants(node: Node, isa: Isa) -> list[Knobs]:
    size = _size(node, *sides_of(node, isa))
    variant = partial(_packed, size, isa)
    variants = [variant("packed", *each) for each in ((1, 0), (2, 0), (1, 1))]
    if _is_worth_halving(size):
        halved = [variant("strassen", *each) for each in ((2, 0), (1, 0), (2, 1))]
        variants = [halved[0], variants[0], *halved[1:], variants[1]]
    if paired := _pairing_for(node, size, isa):
        variants[1:1] = _paired_variants(size, isa, paired)

    def other(row: MicroKernel) -> Knobs:
        # With few registers, widening for each tile costs a quarter of the speed or more.
        if row.holds and size.rows >= FEWEST_ROWS and isa.registers < 32:
            return variant("widened", _WIDENED_BLOCKS, 0, row)
        return variant("packed", row.speed, 0, row)

    variants = with_other_micro_kernels(variants, other, size, isa, matrix := matrix_of(node))
    if for_few_rows(size) is None or node.op == "Conv":
        return variants
    narrow = next((k for k in variants if micro_kernels(isa)[k["micro_kernel"]].holds), None)
    if not narrow and matrix.fits(FLOAT24):
        variants.insert(0, narrow := other(FLOAT24))
    if narrow and paired and size.rows >= FEWEST_ROWS:
        knobs = variant("packed", _WIDENED_BLOCKS, 0, paired)
        tile = paired.unit.tiles(isa)[-1]  # A step streams the widest panels fastest.
        own = core_knobs("widened_pairs", micro_kernels(isa)[narrow["micro_kernel"]], tile)
        variants.insert(1, {**own, "block": round_up(knobs["block"], tile.rows)})
    return variants


def _rungs(size: Size, isa: Isa, *, are_weights_constant: bool = True) -> list[MicroKernel]:
    """Where a matrix unit's tiles fill, it is both faster and finer than the vector units."""
    rungs = rungs_for(size, isa, are_weights_constant=are_weights_constant)
    fills = size.fewest_rows >= 32 and size.depth >= 64
    return [row for row in rungs if row.is_matrix and fills] or rungs


def rung_variants(graph: Graph, node: Node, isa: Isa) -> Iterator[Knobs]:
    """Small blocks leave each thread its own rows to round. Large ones read the weights less."""
    depth, columns = sides_of(node, isa)
    if not (depth and columns):
        size = _size(node, *matrix_of(node).shape)
        rungs = _rungs(size, isa, are_weights_constant=False)
        yield from (_planar(size.depth, isa, micro_kernel) for micro_kernel in rungs)
        return
    size = _size(node, depth, columns)
    grouped = grouped_rungs(size, isa) if node.op != "Conv" else []
    for micro_kernel in grouped:
        knobs = grouped_knobs(micro_kernel, columns, isa)
        yield {**knobs, "conditioned": int(node.name in graph.calibration)}
    # Groups are finer than one step for a column, and as fast for a few rows.
    others = [row for row in _rungs(size, isa) if row.rounds_rows or not grouped]
    for micro_kernel, blocks in product(others, (3,) if grouped else (1, 3)):
        conditioned = can_condition(graph, node, micro_kernel)
        yield {
            **_packed(size, isa, "packed", blocks, 0, micro_kernel),
            "conditioned": int(conditioned),
        }
