"""Emits a `Program` as statements on one element, or as the epilogue of another kernel."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from collage.gpu.codegen.operands import C_TYPES, Shape, View, access, stores
from collage.gpu.recipe import Signature
from collage.kernels.program import Program, Slot

_OPS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "fma": "fmaf({}, {}, {})",
    "at_least": "{0} > {1} ? {0} : {1}",
    "at_most": "{0} < {1} ? {0} : {1}",
    "max": "larger({}, {})",
    "min": "smaller({}, {})",
    "less": "{} < {}",
    "less_or_equal": "{} <= {}",
    "equal": "{} == {}",
    "if_positive": "{} > 0 ? {} : {}",
    "abs": "fabsf({})",
    "round": "rintf({})",
    "sigmoid": "1 / (1 + expf(-{}))",
    **{op: f"{op}f({{}})" for op in "sqrt floor ceil exp log log1p tanh erf sin cos".split()},  # noqa: SIM905
}
# Behind a product of halves, whose own error is far larger.
_COARSE_OPS = _OPS | {
    "div": "{} * (1 / {})",
    "erf": "coarse_erf({})",
    "sigmoid": "__fdividef(1, 1 + __expf(-{}))",
}


def _number(value: float) -> str:
    single = np.float32(value)
    return (
        f"{float(single)!r}f" if math.isfinite(single) else f"__uint_as_float({single.view('u4')}u)"
    )


def statements(
    program: Program,
    result: Slot,
    read: Callable[[int], str],
    *,
    known: Container[Slot] = (),
    is_coarse: bool = False,
) -> str:
    """They define `s0`, `s1` and so on, as far as the result needs them."""
    lines = []
    for slot in program.needs(result, known):
        step = program.instructions[slot]
        if step.op == "operand":
            lines.append(f"const auto s{slot} = {read(int(step.detail))};")
            continue
        text = {"number": _number(step.detail), "accumulator": "x[i]"}.get(step.op)
        text = text or (_COARSE_OPS if is_coarse else _OPS)[step.op]
        lines.append(f"const float s{slot} = {text.format(*(f's{a}' for a in step.arguments))};")
    return " ".join(lines)


@dataclass(frozen=True)
class Epilogue:
    """Its loads are apart from its arithmetic, so that a kernel can start them early."""

    program: Program
    shape: Shape
    operands: Sequence[View]

    def source(self, vector: int, signature: Signature, *, is_coarse: bool) -> str:
        names, last = [view.name for view in self.operands], len(self.program.instructions) - 1
        work = statements(
            self.program, last, lambda n: f"converted<float>({names[n]}[i])", is_coarse=is_coarse
        )
        loads = (access("load", view.name, self.shape, view, vector) for view in self.operands)
        return f"""struct Epilogue {{
  {" ".join(f"{C_TYPES[signature.inputs[name]]} {name}[{vector}];" for name in names)}
  void fetch(const Tensors& t, int row, int column) {{ {" ".join(loads)} }}
  void apply(float (&x)[{vector}]) const {{ EACH(i, {vector}) {{ {work} x[i] = s{last}; }} }}
}};
"""


def output_function(shape: Shape, view: View, vector: int, signature: Signature) -> str:
    parameters = f"const Tensors& t, const float (&x)[{vector}], int row, int column"
    body = stores("x", shape, view, vector, signature)
    return f"inline void store_output({parameters}) {{ {body} }}\n"
