"""Arithmetic and shuffles on vectors of floats. A Python number stands for a vector of it."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import cycle
from operator import add

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, index
from collage.kernels.codegen.pointer import Pointer, word_parts
from collage.kernels.codegen.tir import tirx
from collage.kernels.program import WAYS

# Adding this rounds a float to a whole number, which is left in the low bits.
ROUNDER = 1.5 * 2**23


def splat(b: Builder, value: Expr) -> Expr:
    if isinstance(value, int | float):
        value = tirx.FloatImm("float32", value)
    return tirx.Broadcast(value, b.lanes) if str(value.ty.dtype) == "float32" else value


def fma(b: Builder, x: Expr, y: Expr, z: Expr) -> Expr:
    """x * y + z, fused where the target can."""
    return b.intrinsic("fmuladd", f"float32x{b.lanes}", splat(b, x), splat(b, y), splat(b, z))


def weighted(b: Builder, weights: Iterable[float], values: Sequence[Expr]) -> Expr:
    """A sum of multiples of vectors, without work for weights of 0 and 1."""
    terms = [(float(w), value) for w, value in zip(weights, values, strict=True) if abs(w) > 1e-12]
    terms.sort(key=lambda term: term[0] != 1)
    weight, result = terms[0]
    if weight != 1:
        result = b.let(result * splat(b, weight))
    for weight, value in terms[1:]:
        result = b.let(result + value) if weight == 1 else fma(b, value, weight, result)
    return result


def reduced(
    b: Builder, terms: Iterable[Expr], combine: Callable[[Expr, Expr], Expr], neutral: float
) -> Expr:
    """Of the vectors that a loop yields `WAYS` at a time, in as many independent chains."""
    parts = [b.variable(splat(b, neutral)) for _ in range(WAYS)]
    for term, part in zip(terms, cycle(parts), strict=False):
        part.set(combine(part.get(), term))
    return b.let(reduce(combine, (part.get() for part in parts)))


def summed(b: Builder, count: Expr, term: Callable[[Expr], Expr]) -> Expr:
    return reduced(b, map(term, b.unrolled(count, WAYS)), add, 0.0)


def sum_of_squares(b: Builder, values: Sequence[Expr]) -> Expr:
    result = b.let(values[0] * values[0])
    for value in values[1:]:
        result = fma(b, value, value, result)
    return result


def unary(b: Builder, intrinsic: str, x: Expr) -> Expr:
    return b.intrinsic(intrinsic, x.ty, x)


def larger(b: Builder, bound: Expr, x: Expr) -> Expr:
    """A NaN in `x` stays."""
    return b.let(tirx.Max(splat(b, bound), splat(b, x)))


def smaller(b: Builder, bound: Expr, x: Expr) -> Expr:
    return b.let(tirx.Min(splat(b, bound), splat(b, x)))


def select(b: Builder, condition: Expr, yes: Expr, no: Expr) -> Expr:
    return b.let(tirx.Select(condition, splat(b, yes), splat(b, no)))


def integers(b: Builder, value: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, "int32"), b.lanes)


def shorts(b: Builder, value: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, "int16"), 2 * b.lanes)


def bits_of(b: Builder, x: Expr) -> Expr:
    return tirx.reinterpret(f"int32x{b.lanes}", x)


def from_bits(b: Builder, bits: Expr) -> Expr:
    return b.let(tirx.reinterpret(f"float32x{b.lanes}", bits))


def converted(x: Expr, dtype: str) -> Expr:
    """Each number as another type."""
    return tirx.Cast(_with_element(index(x), dtype), index(x))


def reinterpreted(x: Expr, dtype: str) -> Expr:
    """Each number's bits as another type of the same width."""
    return tirx.reinterpret(_with_element(x, dtype), x)


def _with_element(x: Expr, dtype: str) -> str:
    return dtype + "".join(str(x.ty.dtype).partition("x")[1:])


def broadcast(b: Builder, word: Expr) -> Expr:
    """A word in every lane."""
    dtype, count = word_parts(str(word.ty.dtype))
    if count == 1:
        return tirx.Broadcast(word, b.lanes)
    words = tirx.Broadcast(tirx.reinterpret("int32", word), b.lanes)
    return tirx.reinterpret(f"{dtype}x{count * b.lanes}", words)


def shuffle(b: Builder, vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    return b.let(tirx.Shuffle(list(vectors), list(picks)))


def joined(b: Builder, vectors: Sequence[Expr]) -> Expr:
    return shuffle(b, vectors, range(len(vectors) * b.lanes))


def first_lane(b: Builder, x: Expr) -> Expr:
    return shuffle(b, [x], [0])


def across(b: Builder, x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All lanes combined, in every lane."""
    for level in range(b.lanes.bit_length() - 1):
        x = b.let(x)
        x = b.let(combine(x, shuffle(b, [x], [lane ^ (1 << level) for lane in range(b.lanes)])))
    return x


def total(b: Builder, x: Expr) -> Expr:
    return across(b, x, tirx.Add)


def peak(b: Builder, x: Expr) -> Expr:
    return across(b, x, tirx.Max)


def square_at(b: Builder, start: Pointer) -> list[Expr]:
    """As many vectors as each has lanes."""
    return [(start + i * b.lanes).load() for i in range(b.lanes)]


def across_each(b: Builder, vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Of up to `lanes` vectors: each one's lanes combined, in a lane of its own. Others repeat."""
    values = list(vectors)
    for _ in range(b.lanes.bit_length() - 1):
        values += values[-1:] * (len(values) % 2)
        halves = (
            [shuffle(b, pair, range(i, 2 * b.lanes, 2)) for i in (0, 1)]
            for pair in zip(values[::2], values[1::2], strict=True)
        )
        values = [b.let(combine(*pair)) for pair in halves]
    return values[0]


def hadamard(b: Builder, vectors: Sequence[Expr], distance: int) -> list[Expr]:
    """The Walsh-Hadamard transform of the floats that lie multiples of `distance` apart."""
    values, lanes = list(vectors), range(b.lanes)
    while distance < len(values) * b.lanes:
        if bit := distance // b.lanes:
            values = [
                b.let(values[i ^ bit] - x if i & bit else x + values[i ^ bit])
                for i, x in enumerate(values)
            ]
        else:
            ones = [splat(b, 1.0), splat(b, -1.0)]
            signs = shuffle(b, ones, [i + b.lanes * bool(i & distance) for i in lanes])
            partners = (shuffle(b, [x], [i ^ distance for i in lanes]) for x in values)
            values = [fma(b, x, signs, other) for x, other in zip(values, partners, strict=True)]
        distance *= 2
    return values


def transpose(b: Builder, rows: Sequence[Expr]) -> list[Expr]:
    """Transposes `lanes` vectors, by shuffles that x86 and Arm each have an instruction for."""
    lanes = b.lanes

    def exchange(
        vectors: Sequence[Expr], distance: int, pick: Callable[[int, int], int]
    ) -> list[Expr]:
        return [
            shuffle(
                b,
                [vectors[row & ~distance], vectors[row | distance]],
                [pick(lane, int(row & distance > 0)) for lane in range(lanes)],
            )
            for row in range(lanes)
        ]

    # Each 4x4 block: interleave floats, then pairs of them. That swaps its middle rows.
    rows = exchange(rows, 1, lambda i, high: i % 2 * lanes + i // 4 * 4 + high * 2 + i % 4 // 2)
    rows = exchange(rows, 2, lambda i, high: i % 4 // 2 * lanes + i // 4 * 4 + high * 2 + i % 2)
    rows = [rows[row // 4 * 4 + (0, 2, 1, 3)[row % 4]] for row in range(lanes)]

    def swap_blocks(size: int) -> Callable[[int, int], int]:
        return lambda i, high: (lanes if i & size else 0) + (i & ~size) + high * size

    for size in (size for size in (4, 8) if size < lanes):
        rows = exchange(rows, size, swap_blocks(size))
    return list(rows)
