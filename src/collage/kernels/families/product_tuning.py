"""The variants of a product that are worth measuring."""

from math import prod

from collage.graph.graph import Node
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.table import FLOAT32, micro_kernels
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.families.tuning import core_knobs, direct_knobs, with_other_micro_kernels
from collage.kernels.family import Knobs, shape_of
from collage.kernels.matching.product import matrix_of, sides_of
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa

_BLOCK_FLOATS = 40_000  # of packed rows, which should stay in the second-level cache


def variants_by_algorithm(node: Node, isa: Isa) -> list[list[Knobs]]:
    """Direct, packed and planar ones, as far as they apply. Strassen's are among the packed."""
    depth, columns = sides_of(node, isa)
    if node.op != "Conv":
        return [_packed_variants(node, isa)]
    kinds = []
    if depth and columns:
        pixels = prod(shape_of(node.outputs[0])[2:])
        kinds += [[direct_knobs(depth, columns, pixels, isa)], _packed_variants(node, isa)]
    if (depth, columns) != matrix_of(node).shape:  # The plain layout has no spare channels.
        kinds.append(_planar_variants(node, isa))
    return sorted(kinds, key=lambda kind: -micro_kernels(isa)[kind[0]["micro_kernel"]].speed)


def _size(node: Node, depth: int, columns: int) -> Size:
    result, own_columns = node.outputs[0], matrix_of(node).shape[1]
    rows, fewest = prod(shape_of(result)), min(map(prod, result.observed))
    return Size(rows // own_columns, fewest // own_columns, depth, columns)


def _planar_variants(node: Node, isa: Isa) -> list[Knobs]:
    depth, columns = matrix_of(node).shape

    def variant(micro_kernel: MicroKernel, tile: Tile | None = None) -> Knobs:
        tile = tile or micro_kernel.unit.tiles(isa)[0]
        panels = min(16, 1 + _BLOCK_FLOATS // (depth * tile.vectors * isa.lanes))
        return {**core_knobs("planar", micro_kernel, tile), "block": panels}

    variants = [variant(FLOAT32, tile) for tile in FLOAT32.unit.tiles(isa)]
    return with_other_micro_kernels(variants, variant, _size(node, depth, columns), isa)


def _packed_variants(node: Node, isa: Isa) -> list[Knobs]:
    depth, columns = sides_of(node, isa)
    size, lanes = _size(node, depth, columns), isa.lanes

    def variant(
        algorithm: str, block: int, choice: int = 0, micro_kernel: MicroKernel = FLOAT32
    ) -> Knobs:
        parts = 2 if algorithm == "strassen" else 1

        def padded_size(tile: Tile) -> int:
            tall, wide = parts * tile.rows, parts * tile.vectors * lanes
            padded = round_up(size.rows, tall) * round_up(columns, wide)
            return padded // (1 + size.rows * columns // 25)

        # A broadcast to 16 lanes is dear, so there the wider tile has the first place.
        tiles = micro_kernel.unit.tiles(isa)[:: -1 if lanes == 16 else 1]
        tile = sorted(tiles, key=padded_size)[choice]
        knobs = core_knobs(algorithm, micro_kernel, tile)
        return {**knobs, "block": round_up(block, parts * tile.rows)}

    # Each block reads all the weights, so large ones need more rows to be worth the wait.
    block = min(max(_BLOCK_FLOATS // depth, 96 if depth * columns > 100_000 else 48), 256)
    variants = [variant("packed", *each) for each in ((block, 0), (2 * block, 0), (block, 1))]
    if min(depth, columns) >= 192 and size.rows >= 96:
        halved = [
            variant("strassen", *each) for each in ((2 * block, 0), (block, 0), (2 * block, 1))
        ]
        variants = [halved[0], variants[0], *halved[1:], variants[1]]

    def other(micro_kernel: MicroKernel) -> Knobs:
        return variant("packed", round(block * micro_kernel.speed), 0, micro_kernel)

    return with_other_micro_kernels(variants, other, size, isa, matrix_of(node))
