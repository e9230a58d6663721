"""Arithmetic on indices, sizes and strides that are known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from collage.kernels.codegen.tir import tirx
from collage.kernels.sizes import LINE

if TYPE_CHECKING:
    from collage.kernels.codegen.builder import Builder

Expr = Any  # a TVM expression, or a Python number that stands for one


def index(value: Expr) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def divide(a: Expr, b: Expr) -> Expr:
    """For indices, which are never negative."""
    return tirx.truncdiv(index(a), index(b))


def divide_up(a: Expr, b: Expr) -> Expr:
    return divide(a + b - 1, b)


def remainder(a: Expr, b: Expr) -> Expr:
    return tirx.truncmod(index(a), index(b))


def least(a: Expr, b: Expr) -> Expr:
    return tirx.min(index(a), index(b))


def most(a: Expr, b: Expr) -> Expr:
    return tirx.max(index(a), index(b))


def equal(a: Expr, b: Expr) -> Expr:
    return tirx.EQ(index(a), index(b))


def is_within(position: Expr, size: Expr) -> Expr:
    """0 <= position < size, in one comparison."""
    return tirx.Cast("uint64", index(position)) < tirx.Cast("uint64", index(size))


def all_of(*conditions: Expr) -> Expr:
    return reduce(tirx.And, conditions) if conditions else equal(0, 0)


def any_of(*conditions: Expr) -> Expr:
    return reduce(tirx.Or, conditions)


def negated(condition: Expr) -> Expr:
    return tirx.Not(condition)


def choose(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return tirx.Select(condition, index(yes), index(no))


def pick(numbers: Sequence[int], position: Expr) -> Expr:
    picked: Expr = numbers[0]
    for other, number in enumerate(numbers[1:], 1):
        picked = choose(equal(position, other), number, picked)
    return picked


def dot(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum((i * stride for i, stride in zip(indices, strides, strict=True)), index(0))


def strides_of(b: Builder, sizes: Sequence[Expr], *, broadcast: bool = False) -> list[Expr]:
    strides: list[Expr] = []
    step: Expr = 1
    for size in reversed(sizes):
        strides.append(b.let(choose(equal(size, 1), 0, step)) if broadcast else step)
        step = b.let(step * size)
    return strides[::-1]


def blocked_strides(b: Builder, strides: Sequence[Expr]) -> list[Expr]:
    """From plain strides to those of the host's blocked layout, at a block's first channel."""
    return [*strides[:2], *(b.let(stride * b.lanes) for stride in strides[2:])]


def broadcast_shape(b: Builder, shapes: Sequence[Sequence[Expr]]) -> list[Expr]:
    return [_broadcast_size(b, sizes) for sizes in zip(*shapes, strict=True)]


def _broadcast_size(b: Builder, sizes: Sequence[Expr]) -> Expr:
    result: Expr = 1
    for size in sizes:
        result = b.let(choose(equal(size, 1), result, size))
    b.require(*(any_of(equal(size, 1), equal(size, result)) for size in sizes))
    return result


def odd_lines(b: Builder, words: Expr) -> Expr:
    """A stride for rows of so many 32-bit words, at which they do not fight for cache sets."""
    return b.let((divide_up(words, 2 * LINE) * 2 + 1) * LINE)
