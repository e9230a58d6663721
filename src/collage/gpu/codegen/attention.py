"""Attention as one kernel, whose loops are in attention.cuh.

A block takes 16 queries of one head for each of its `warps`, and goes through the keys `block` at a
time. Floats are multiplied as split bfloat16, like those of product.py.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from collage.gpu.codegen.operands import C_TYPES, View, access, constants, kernel
from collage.gpu.codegen.program import Epilogue, output_function
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div


@dataclass(frozen=True)
class Attention:
    factors: Mapping[View, int]  # queries, keys and values as [heads...][row][size], with the size
    scoring: Epilogue  # on [heads...][query][key]
    output: View
    zeroes_nan: bool
    warps: int
    block: int

    def shared_bytes(self, dtype: str) -> int:
        _, *sizes = self.factors.values()
        return (4 if dtype == "float32" else 2) * self.block * sum(size + 8 for size in sizes)

    def recipe(self, signature: Signature) -> Recipe:
        *heads, queries, keys = self.scoring.shape
        dtype, vector = signature.inputs["queries"], math.gcd(keys, 2)
        is_split, (_, key_size, value_size) = dtype == "float32", self.factors.values()
        sizes = {"QUERIES": queries, "KEYS": keys, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
        knobs = {"WARPS": self.warps, "BLOCK": self.block, "ZEROES_NAN": self.zeroes_nan}
        body = constants(sizes | knobs | {"VECTOR": vector})
        body += f"using Data = {C_TYPES[dtype]};\n"
        body += f"using Element = {'bfloat16' if is_split else 'Data'};\n"
        for view, size in self.factors.items():
            rows, count = (queries, 2) if view.name == "queries" else (keys, 8)
            parameters = f"const Tensors& t, Data (&x)[{count}], int row, int column"
            load = access("load", "x", (*heads, rows, size), view, count)
            body += f"inline void load_{view.name}({parameters}) {{ {load} }}\n"
        body += self.scoring.source(vector, signature, is_coarse=not is_split)
        body += output_function((*heads, queries, value_size), self.output, 2, signature)
        body += '#include "attention.cuh"\n'
        blocks = math.prod(heads) * ceil_div(queries, 16 * self.warps)
        return kernel(signature, body, blocks, 32 * self.warps, self.shared_bytes(dtype))
