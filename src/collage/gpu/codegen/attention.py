"""Attention as one kernel, whose loops are in attention.cuh.

Each of a block's `warps` takes `slabs` of 16 queries of one head. They go through the keys `block`
at a time, while the next ones travel. Floats are multiplied as split bfloat16, as in product.py.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from collage.gpu.codegen.operands import C_TYPES, View, address, constants, kernel
from collage.gpu.codegen.program import Epilogue, output_function
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div

SHARED_BYTES = 99 << 10  # that every GPU from compute capability 8.0 gives a block
_KEYS_IN_FLIGHT = 128


@dataclass(frozen=True)
class Blocking:
    warps: int
    slabs: int
    block: int
    resident: int  # blocks that a multiprocessor's registers must hold


@dataclass(frozen=True)
class Attention:
    factors: Mapping[View, int]  # queries, keys and values as [heads...][row][size], with the size
    scoring: Epilogue  # on [heads...][query][key]
    output: View
    zeroes_nan: bool
    blocking: Blocking

    def stage_bytes(self, dtype: str) -> int:
        _, *sizes = self.factors.values()
        return (4 if dtype == "float32" else 2) * self.blocking.block * sum(n + 8 for n in sizes)

    def _stages(self, dtype: str) -> int:
        block, keys = self.blocking.block, self.scoring.shape[-1]
        room = SHARED_BYTES * 2 // max(self.blocking.resident, 2) // self.stage_bytes(dtype)
        return max(min(max(_KEYS_IN_FLIGHT // block, 2), ceil_div(keys, block), room), 1)

    def recipe(self, signature: Signature) -> Recipe:
        *heads, queries, keys = self.scoring.shape
        dtype, vector, own = signature.inputs["queries"], math.gcd(keys, 2), self.blocking
        is_split, (_, key_size, value_size) = dtype == "float32", self.factors.values()
        numbers = {"QUERIES": queries, "KEYS": keys, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
        numbers |= {name.upper(): number for name, number in vars(own).items()}
        numbers |= {
            "STAGES": (stages := self._stages(dtype)),
            "VECTOR": vector,
            "ZEROES_NAN": self.zeroes_nan,
            "SCORING_DIFFERS_BY_QUERY": any(view.strides[-2] for view in self.scoring.operands),
        }
        body = f"{constants(numbers)}using Data = {C_TYPES[dtype]};\n"
        body += f"using Element = {'bfloat16' if is_split else 'Data'};\n"
        for view, size in self.factors.items():
            at = address((*heads, queries if view.name == "queries" else keys, size), view)
            parameters = "const Tensors& t, int row, int column"
            body += f"inline const Data* {view.name}_at({parameters}) {{ return {at}; }}\n"
        body += self.scoring.source(vector, signature, is_coarse=not is_split)
        body += output_function((*heads, queries, value_size), self.output, 4, signature)
        body += '#include "attention.cuh"\n'
        blocks = math.prod(heads) * ceil_div(queries, 16 * own.slabs * own.warps)
        return kernel(signature, body, blocks, 32 * own.warps, stages * self.stage_bytes(dtype))
