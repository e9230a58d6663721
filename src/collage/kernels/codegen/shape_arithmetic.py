"""Arithmetic on sizes as one task of scalar code. There are no knobs.

Each instruction makes one whole number. Booleans are 0 and 1.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from operator import add, mul, sub

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, choose, divide, equal, least, most, remainder
from collage.kernels.codegen.vector import converted
from collage.kernels.program import Program, Slot

Shape = tuple[int, ...]

OPS: Mapping[str, Callable[..., Expr]] = {
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "Div": divide,
    "Mod": remainder,
    "Min": least,
    "Max": most,
    "Neg": lambda x: 0 - x,
    "Equal": lambda x, y: choose(equal(x, y), 1, 0),
    "Less": lambda x, y: choose(x < y, 1, 0),
    "Greater": lambda x, y: choose(x > y, 1, 0),
    "Where": lambda condition, yes, no: choose(condition > 0, yes, no),
}


@dataclass(frozen=True)
class ShapeArithmetic:
    program: Program  # An operand's position counts the elements of all inputs.
    inputs: tuple[tuple[str, Shape], ...]
    outputs: tuple[tuple[str, Shape, tuple[Slot, ...]], ...]

    def emit(self, b: Builder) -> None:
        for name, shape in self.inputs:
            b.require(*map(equal, b.shape(name, len(shape)), shape))
        b.launch(1, **{name: shape for name, shape, _ in self.outputs})

        operands = [b.tensor(name)[i] for name, shape in self.inputs for i in range(prod(shape))]
        values: list[Expr] = []
        for step in self.program.instructions:
            arguments = [values[slot] for slot in step.arguments]
            if step.op in ("Div", "Mod"):  # The host decides what these make of other signs.
                b.require(arguments[1] > 0, arguments[0] >= 0 if step.op == "Mod" else equal(0, 0))
            if step.op == "number":  # In a cell, or TVM would stop at a constant division by zero.
                values.append(b.variable(int(step.detail)).get())
            elif step.op == "operand":
                values.append(b.let(converted(operands[int(step.detail)], "int64")))
            else:
                values.append(b.let(OPS[step.op](*arguments)))
        for name, _, slots in self.outputs:
            output = b.tensor(name)
            for position, slot in enumerate(slots):
                output[position] = converted(values[slot], output.dtype)
