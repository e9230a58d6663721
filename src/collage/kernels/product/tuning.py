"""The variants of a product that are worth measuring."""

from math import prod

from collage.graph.graph import Node
from collage.kernels.anchor import constant_weights
from collage.kernels.family import (
    Knobs,
    round_up,
    shape_of,
)
from collage.kernels.product.direct import direct_knobs
from collage.kernels.product.layer import matrix_of, sides_of
from collage.kernels.product.narrow import FLOAT32, exact_storage
from collage.kernels.tile import tile_shapes
from collage.plan.machine import Isa

_BLOCK_FLOATS = 40_000  # of packed rows, which should stay in the second-level cache
_NARROWED_WEIGHTS = 100_000  # Fewer may stay in the cache from one call to the next.


def variants_by_kind(node: Node, isa: Isa) -> list[list[Knobs]]:
    """Direct, packed and planar ones, as far as they apply."""
    depth, columns = sides_of(node, isa)
    if node.op != "Conv":
        return [_packed_variants(node, isa)]
    kinds = []
    if depth and columns:
        pixels = prod(shape_of(node.outputs[0])[2:])
        kinds += [[direct_knobs(depth, columns, pixels, isa)], _packed_variants(node, isa)]
    if (depth, columns) != matrix_of(node).shape:  # The plain layout has no spare channels.
        kinds.append(_planar_variants(node, isa))
    return kinds


def _planar_variants(node: Node, isa: Isa) -> list[Knobs]:
    panel_floats = len(matrix_of(node)) * isa.lanes
    return [
        {
            "rows": height,
            "vectors": vectors,
            "panels": min(16, 1 + _BLOCK_FLOATS // (panel_floats * vectors)),
        }
        for height, vectors in tile_shapes(isa)
    ]


def _packed_variants(node: Node, isa: Isa) -> list[Knobs]:
    depth, columns = sides_of(node, isa)
    rows: int = prod(shape_of(node.outputs[0])) // matrix_of(node).shape[1]
    lanes, shapes = isa.lanes, tile_shapes(isa)

    def variant(strassen: int, block: int, choice: int = 0) -> Knobs:
        def padded_size(shape: tuple[int, int]) -> int:
            tall, wide = (1 + strassen) * shape[0], (1 + strassen) * shape[1] * lanes
            return round_up(rows, tall) * round_up(columns, wide) // (1 + rows * columns // 25)

        # A broadcast to 16 lanes is dear, so there the wider tile has the first place.
        height, vectors = sorted(shapes[:: -1 if lanes == 16 else 1], key=padded_size)[choice]
        block = round_up(block, height * (1 + strassen))
        return {"rows": height, "vectors": vectors, "block": block, "strassen": strassen}

    # Each block reads all the weights, so large ones need more rows to be worth the wait.
    block = min(max(_BLOCK_FLOATS // depth, 96 if depth * columns > 100_000 else 48), 256)
    variants = [variant(0, block), variant(0, 2 * block), variant(0, block, 1)]
    if min(depth, columns) >= 192 and rows >= 96:
        halved = [variant(1, 2 * block), variant(1, block), variant(1, 2 * block, 1)]
        variants = [halved[0], variants[0], *halved[1:], variants[1]]
    storage = exact_storage(constant_weights(node), isa)
    if storage != FLOAT32 and depth * columns >= _NARROWED_WEIGHTS:
        # Widening costs a little arithmetic, which only a few rows have time to spare for.
        fewest_rows = min(map(prod, node.outputs[0].observed)) // matrix_of(node).shape[1]
        variants.insert(0 if fewest_rows < 96 else 2, {**variant(0, block), "storage": storage})
    return variants
