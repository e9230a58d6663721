"""Convolutions and products with any epilogue, on Hopper's wgmma. The loops are in product.cuh.

The input is channels-last, and its patches are copied straight into shared memory, `stages` steps
of 64 depths at a time. The weights are stored as the images of those stages. With few tiles, a
cluster of `parts` blocks shares each one's depth, and adds up through shared memory.

Floats are multiplied as head.head + head.rest + rest.head in bfloat16, which keeps 16 bits of each
factor. The input is split in registers, so nothing but floats lies between layers.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.gpu.codegen.images import Pair, Window
from collage.gpu.codegen.operands import C_TYPES, Shape, View, constants, kernel
from collage.gpu.codegen.program import Epilogue, output_function
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div

STEP = 64
SHARED_BYTES = 227 << 10  # that a block may have. A multiprocessor has 1 KiB more for each block.
_REGISTERS = 1 << 16  # of a multiprocessor


@dataclass(frozen=True)
class Problem:
    image: Shape  # of the input, channels last
    window: Window
    extent: Pair  # of the output
    columns: int
    stack: int = 1  # layers that read the same input

    @property
    def rows(self) -> int:
        return self.image[0] * math.prod(self.extent)

    @property
    def depth(self) -> int:
        return math.prod(self.window.taps) * self.image[3]

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, STEP)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    stages: int
    parts: int

    def stage_bytes(self, is_split: bool) -> int:
        return (self.rows + self.columns) * STEP * (4 if is_split else 2)

    def shared_bytes(self, is_split: bool) -> int:
        return max(self.stages * self.stage_bytes(is_split), self.rows * (self.columns + 8) * 4)

    def registers(self, is_split: bool) -> int:
        """About what a thread needs: sums, addresses, and split fragments."""
        return self.columns // 2 + 44 + 24 * is_split

    def resident(self, is_split: bool) -> int:
        """The blocks that a multiprocessor holds at once."""
        by_memory = (SHARED_BYTES + 1024) // (self.shared_bytes(is_split) + 1024)
        return min(by_memory, _REGISTERS // (2 * self.rows * self.registers(is_split)))

    def blocks(self, problem: Problem) -> int:
        tiles = ceil_div(problem.rows, self.rows) * ceil_div(problem.columns, self.columns)
        return tiles * problem.stack * self.parts

    def packed_size(self, problem: Problem, is_split: bool) -> int:
        columns = problem.stack * ceil_div(problem.columns, self.columns) * self.columns
        return columns * problem.steps * STEP * (1 + is_split)

    def packed(self, weights: NDArray[Any], is_split: bool) -> NDArray[Any]:
        """From [stack][column][depth] to [column tile][step][plane][column][depth], swizzled."""
        _, columns, depth = weights.shape
        padded = np.pad(weights, [(0, 0), (0, -columns % self.columns), (0, -depth % STEP)])
        planes = [padded]
        if is_split:  # A thread's four depths of each 16 are then neighbours in the input.
            padded = padded.reshape(-1, 4, 2, 2).swapaxes(1, 2).reshape(padded.shape)
            planes = [heads := padded.astype("bfloat16").astype(np.float32), padded - heads]
        shape = len(planes), -1, self.columns, padded.shape[2] // STEP, 8, 8
        tiles = np.reshape(planes, shape).transpose(1, 3, 0, 2, 4, 5)
        column = np.arange(self.columns)[:, None]
        return tiles[:, :, :, column, np.arange(8) ^ column % 8]


@dataclass(frozen=True)
class Product:
    problem: Problem
    tiling: Tiling
    epilogue: Epilogue
    output: View

    def recipe(self, signature: Signature) -> Recipe:
        problem, tiling, window = self.problem, self.tiling, self.problem.window
        is_split = signature.inputs["input"] == "float32"
        vector, resident = (
            math.gcd(problem.columns, 4 if is_split else 8),
            tiling.resident(is_split),
        )
        spare = min(_REGISTERS // (2 * tiling.rows * resident), 255) - tiling.registers(is_split)
        items = min(ceil_div(tiling.columns, 2 * vector * tiling.parts), 4)
        numbers = dict(zip(("IMAGES", "HEIGHT", "WIDTH", "CHANNELS"), problem.image, strict=True))
        pairs = {"TAPS": window.taps, "STRIDE": window.strides, "DILATION": window.dilations}
        for name, (y, x) in (pairs | {"PAD": window.before}).items():
            numbers |= {f"{name}_Y": y, f"{name}_X": x}
        numbers |= {
            "OUT_HEIGHT": problem.extent[0],
            "OUT_WIDTH": problem.extent[1],
            "COLUMNS": problem.columns,
            "STACK": problem.stack,
            "TILE_ROWS": tiling.rows,
            "TILE_COLUMNS": tiling.columns,
            "STAGES": tiling.stages,
            "PARTS": tiling.parts,
            "VECTOR": vector,
            "RESIDENT": resident,
            "FETCHES_EARLY": items * vector * len(self.epilogue.operands) <= spare,
        }
        body = f"{constants(numbers)}using Data = {C_TYPES[signature.inputs['input']]};\n"
        body += self.epilogue.source(vector, is_coarse=not is_split)
        body += output_function(self.epilogue.shape, self.output, vector, signature)
        body += '#include "product.cuh"\n'
        head = f"#define USES_WGMMA\n#define IS_CLUSTER {int(tiling.parts > 1)}\n"
        launch = tiling.blocks(problem), 2 * tiling.rows, tiling.shared_bytes(is_split)
        return kernel(signature, body, *launch, head)
