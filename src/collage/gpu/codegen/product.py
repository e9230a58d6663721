"""Convolutions and products with any epilogue, on Hopper's wgmma.

The input is channels-last. One warpgroup copies its patches into a ring of stages, 128 bytes of
depth at a time (stages.cuh). The weights are stored as the images of those stages. The other
warpgroups multiply, and apply the epilogue straight from their registers (product.cuh).

Floats are multiplied as head.head + head.rest + rest.head in bfloat16, which keeps 16 bits of each
factor. The input is split in registers, so nothing but floats lies between layers.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.gpu.codegen.operands import C_TYPES, View, constants, kernel
from collage.gpu.codegen.program import Epilogue, output_function
from collage.gpu.codegen.tiling import COPIERS, Problem, Tiling
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div


@dataclass(frozen=True)
class Product:
    problem: Problem
    tiling: Tiling
    epilogue: Epilogue
    output: View

    @property
    def packed_size(self) -> int:
        problem, width = self.problem, self.tiling.columns
        return problem.stack * ceil_div(problem.columns, width) * width * problem.steps * 64

    def packed(self, weights: NDArray[Any]) -> NDArray[Any]:
        """From [stack][column][depth] to [panel][step][column][128 bytes, swizzled]."""
        problem, width = self.problem, self.tiling.columns
        padding = (0, 0), (0, -problem.columns % width), (0, -problem.depth % problem.step)
        steps = np.pad(weights, padding).reshape(-1, problem.steps, problem.step)
        if problem.is_split:  # A thread's eight depths of a step are then neighbours in the input.
            steps = steps.reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(steps.shape)
            heads = steps.astype("bfloat16").astype(np.float32)
            steps = np.concatenate([heads, steps - heads], axis=2)
        # A thread has two of every eight columns. They become a run of neighbours.
        runs = np.arange(width).reshape(-1, 4, problem.run // 2, 2).swapaxes(1, 2).reshape(-1, 1)
        panels = steps.reshape(-1, width, problem.steps, 8, 8).swapaxes(1, 2)
        return panels[:, :, runs, np.arange(8) ^ np.arange(width)[:, None] % 8]

    def recipe(self, signature: Signature) -> Recipe:
        problem, tiling = self.problem, self.tiling
        vector = math.gcd(problem.columns, problem.run)
        registers = tiling.registers(problem)
        numbers = {name.upper(): number for number, name in enumerate(COPIERS)} | {
            "COPIER": COPIERS.index(tiling.copier),
            "TILE_ROWS": tiling.rows,
            "TILE_COLUMNS": tiling.columns,
            "GROUPS": tiling.groups,
            "TEAMS": tiling.teams,
            "STAGES": tiling.stages,
            "PARTS": tiling.parts,
            "RESIDENT": tiling.resident,
            "IS_PERSISTENT": tiling.is_persistent,
            "COPIER_REGISTERS": registers.copier,
            "REGISTERS": registers.own,
            "BARRIERS_AT": tiling.barriers_at,
            "VECTOR": vector,
            "EARLY_BATCHES": max(registers.spare - 16, 0) // self._batch_registers(signature),
        }
        body = constants(_geometry(problem) | numbers)
        body += f"using Data = {C_TYPES[signature.inputs['input']]};\n"
        body += self.epilogue.source(vector, signature, is_coarse=not problem.is_split)
        body += output_function(self.epilogue.shape, self.output, vector, signature)
        body += '#include "product.cuh"\n'
        head = f"#define USES_WGMMA\n#define CLUSTER_SIZE {tiling.parts}\n"
        launch = tiling.blocks(problem), tiling.threads, tiling.shared_bytes
        recipe = kernel(signature, body, *launch, head)
        more: dict[str, Any] = {"map": self._tensor_map()}
        more |= {"resident": tiling.resident} if tiling.is_persistent else {}
        return replace(recipe, config={**recipe.config, **more})

    def _batch_registers(self, signature: Signature) -> int:
        """For the operands of a thread's runs of the same columns."""
        rows = 2 * self.tiling.slabs
        sizes = (
            np.dtype(signature.inputs[view.name]).itemsize * (rows if any(view.strides[:-1]) else 1)
            for view in self.epilogue.operands
        )
        return max(sum(sizes) * self.problem.run // 4, 8)

    def _tensor_map(self) -> dict[str, Any]:
        """Of the input. Its axes go from the innermost to the outermost."""
        problem, window = self.problem, self.problem.window
        shared = {"itemsize": 128 // problem.step, "box": (problem.step, self.tiling.rows)}
        if self.tiling.copier == "matrix":
            return shared | {"sizes": (problem.depth, problem.rows)}
        if self.tiling.copier == "gather":
            return {}
        lower, upper = problem.corners
        corners = {"lower": lower[::-1], "upper": upper[::-1], "strides": window.strides[::-1]}
        return shared | corners | {"sizes": problem.image[::-1]}


def _geometry(problem: Problem) -> dict[str, int]:
    window = problem.window
    numbers = dict(zip(("IMAGES", "HEIGHT", "WIDTH", "CHANNELS"), problem.image, strict=True))
    numbers |= zip(("OUT_HEIGHT", "OUT_WIDTH"), problem.extent, strict=True)
    pairs = {"TAPS": window.taps, "STRIDE": window.strides, "DILATION": window.dilations}
    for name, (y, x) in (pairs | {"PAD": window.before}).items():
        numbers |= {f"{name}_Y": y, f"{name}_X": x}
    return numbers | {"COLUMNS": problem.columns, "STACK": problem.stack}
