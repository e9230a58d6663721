"""Emits a `Program` on vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import add

from collage.kernels.codegen import transcendental
from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    fma,
    larger,
    peak,
    reduced,
    select,
    smaller,
    splat,
    total,
    unary,
)
from collage.kernels.program import WAYS, Program, Slot

_SUMMED_AT_ONCE = 1024  # A long row is summed in pieces, which bounds the rounding error.


def evaluate(
    program: Program,
    b: Builder,
    read: Callable[[int], Expr],
    accumulator: Expr = None,
    *,
    slot: Slot = -1,
    known: Mapping[Slot, Expr] | None = None,
) -> Expr:
    """Emit what `slot` needs. `read` loads an operand; `known` holds finished reductions."""
    values = dict(known or {})
    slot %= len(program.instructions)
    for needed in program.needs(slot, values):
        step = program.instructions[needed]
        if step.op == "number":
            values[needed] = splat(b, step.detail)
            b.needs_denormals |= 0 < abs(step.detail) < 2.0**-126
        elif step.op == "operand":
            values[needed] = read(int(step.detail))
        elif step.op == "accumulator":
            values[needed] = accumulator
        else:
            # A last digit cannot matter behind a rung, nor in front of a smooth function.
            is_rough = b.is_coarse or program.readers(needed) in ({"erf"}, {"tanh"})
            op = _divide_roughly if step.op == "div" and is_rough else _OPS[step.op]
            values[needed] = b.let(op(b, *(values[a] for a in step.arguments)))
    return values[slot]


def reduce_row(
    program: Program,
    b: Builder,
    slot: Slot,
    width: Expr,
    value_at: Callable[[Expr, Expr, Slot], Expr],
) -> Expr:
    """A reduction, in every lane. `value_at` gives a slot at a column, under a mask."""
    step = program.instructions[slot]
    is_max = step.op == "row_max"
    neutral, combine = (-math.inf, partial(larger, b)) if is_max else (0.0, add)

    def term(column: Expr, mask: Expr) -> Expr:
        value = value_at(column, mask, step.arguments[0])
        return value if mask is None else select(b, mask, value, neutral)

    lanes = b.variable(splat(b, neutral))
    with b.pieces(width, _SUMMED_AT_ONCE) as (start, count):
        terms = (term(start + column, mask) for column, mask in b.vectors(count, WAYS))
        lanes.set(combine(lanes.get(), reduced(b, terms, combine, neutral)))
    result = (peak if is_max else total)(b, lanes.get())
    if step.op == "row_mean":
        return b.let(result / splat(b, tirx.Cast("float32", width)))
    return result


def _keeping_nan(pick: Callable[..., Expr]) -> Callable[[Builder, Expr, Expr], Expr]:
    return lambda b, x, y: select(b, x <= splat(b, math.inf), pick(b, x, y), x)


def _divide_roughly(b: Builder, x: Expr, y: Expr) -> Expr:
    is_number = isinstance(y, tirx.Broadcast) and isinstance(y.value, tirx.FloatImm)
    is_ordinary = is_number and 1e-30 < abs(y.value.value) < 1e30
    return x * splat(b, 1 / y.value.value) if is_ordinary else x / y


def _log1p(b: Builder, x: Expr) -> Expr:
    """For 0 <= x <= 1. Dividing by what was really added cancels the rounding of the sum."""
    total = b.let(x + splat(b, 1.0))
    added = b.let(total - splat(b, 1.0))
    return select(b, added > splat(b, 0.0), transcendental.log(b, total) * (x / added), x)


_OPS: Mapping[str, Callable[..., Expr]] = {
    "add": lambda b, x, y: x + y,
    "sub": lambda b, x, y: x - y,
    "mul": lambda b, x, y: x * y,
    "div": lambda b, x, y: x / y,
    "fma": fma,
    "at_least": larger,
    "at_most": smaller,
    "max": _keeping_nan(larger),
    "min": _keeping_nan(smaller),
    "if_positive": lambda b, x, yes, no: select(b, x > splat(b, 0.0), yes, no),
    "abs": lambda b, x: unary(b, "fabs", x),
    "sqrt": lambda b, x: unary(b, "sqrt", x),
    "floor": lambda b, x: unary(b, "floor", x),
    "ceil": lambda b, x: unary(b, "ceil", x),
    "round": lambda b, x: unary(b, "rint", x),
    "exp": transcendental.exp,
    "log": transcendental.log,
    "log1p": _log1p,
    "sigmoid": transcendental.sigmoid,
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "sin": transcendental.sin,
    "cos": transcendental.cos,
}
