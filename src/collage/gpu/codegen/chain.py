"""Element-wise programs and reductions over a row, on operands of any strides.

A row is shared among `lanes` threads, which keep it in registers, so each operand is read once.
Without reductions a thread takes one vector, in the order in which the output is stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collage.gpu.codegen.operands import (
    Shape,
    View,
    access,
    kernel,
    merged,
    register_type,
    stores,
    vector_for,
)
from collage.gpu.codegen.program import statements
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.program import Instruction, Program, Slot
from collage.kernels.sizes import ceil_div

_THREADS = 128


@dataclass(frozen=True)
class Chain:
    program: Program
    shape: Shape
    operands: Sequence[View]
    output: View
    lanes: int = 0  # a power of two, where it has reductions

    def recipe(self, signature: Signature) -> Recipe:
        own = self if self.lanes else self._in_storage_order()
        columns = own.shape[-1]
        vector = vector_for(columns, signature)
        lanes = self.lanes or columns // vector
        threads, total = max(_THREADS, self.lanes), math.prod(own.shape[:-1]) * lanes
        body = own._body(signature, vector, lanes, threads)
        return kernel(signature, body, ceil_div(total, threads), threads, 128 * (self.lanes > 32))

    def _in_storage_order(self) -> "Chain":
        strides = self.output.strides
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        views = [view.permuted(order) for view in (self.output, *self.operands)]
        shape, (output, *operands) = merged(tuple(self.shape[axis] for axis in order), views)
        return replace(self, shape=shape, operands=operands, output=output)

    def _body(self, signature: Signature, vector: int, lanes: int, threads: int) -> str:
        shape, real = self.shape, register_type(signature)
        rows, columns = math.prod(shape[:-1]), shape[-1]
        chunks = ceil_div(columns, lanes * vector)
        each_chunk = f"EACH(chunk, {chunks}) {{ int column = (chunk * {lanes} + lane) * {vector};"

        def loads(*, constants: bool) -> str:
            own = (v for v in self.operands if (v.name in signature.constants) == constants)
            text = " ".join(access("load", f"{v.name}[chunk]", shape, v, vector) for v in own)
            return f"{each_chunk} column = least(column, {columns - vector}); {text} }}"

        def work(slot: Slot) -> str:
            def read(number: int) -> str:
                return f"{self.operands[number].name}[chunk][i]"

            return statements(self.program, slot, read, known=self.program.reductions)

        lines = [
            f"KERNEL({threads}, 1) {{",
            f"const unsigned thread = blockIdx.x * {threads} + threadIdx.x;",
            f"const int row = least(thread / {lanes}, {rows - 1}), lane = thread % {lanes};",
            *(f"{real} {view.name}[{chunks}][{vector}];" for view in self.operands),
            loads(constants=True),
            "await_inputs();",
            loads(constants=False),
        ]
        for slot in self.program.reductions:
            step = self.program.instructions[slot]
            is_sum, (term,) = step.op != "row_max", step.arguments
            folded = f"s{slot} + s{term}" if is_sum else f"larger(s{slot}, s{term})"
            lines += [
                f"float s{slot} = {0 if is_sum else '-INFINITE'};",
                f"{each_chunk} if (column < {columns})",
                f"  EACH(i, {vector}) {{ {work(term)} s{slot} = {folded}; }} }}",
                f"s{slot} = across<{lanes}, {int(is_sum)}>(s{slot})"
                + (f" / {columns};" if step.op == "row_mean" else ";"),
            ]
        last = len(self.program.instructions) - 1
        lines += [
            f"{each_chunk} if (column >= {columns} || thread / {lanes} >= {rows}) return;",
            f"{real} x[{vector}];",
            f"EACH(i, {vector}) {{ {work(last)} x[i] = s{last}; }}",
            stores("x", shape, self.output, vector, signature),
            "} }" if self.output.strides[-1] else "return; } }",  # A reduced row has one result.
        ]
        return "\n".join(lines)


def copy(shape: Shape, source: View, result: View) -> Chain:
    return Chain(Program((Instruction("operand"),)), shape, [source], result)
