"""Packs vectors of narrow numbers, which come one to a lane, into one vector of words."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

import numpy as np

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr
from collage.kernels.codegen.pointer import word_parts
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import converted, integers, joined, shuffle, smaller

Split = Callable[[Builder, Expr], list[Expr]]  # a vector of numbers into their parts

_PACKS = {"int16": "packssdw", "uint16": "packusdw", "int8": "packsswb", "uint8": "packuswb"}


def side_by_side(b: Builder, vectors: Sequence[Expr], word: str) -> Expr:
    """Each lane's word has that lane of every vector. Only their low bits count."""
    dtype, count = word_parts(word)
    if count == 1:
        return converted(vectors[0], dtype)
    bits = 32 // count
    fields = (
        (converted(x, "int32") & integers(b, (1 << bits) - 1)) << integers(b, i * bits)
        for i, x in enumerate(vectors)
    )
    return tirx.reinterpret(f"{dtype}x{count * b.lanes}", reduce(or_, fields))


def in_a_row(b: Builder, vectors: Sequence[Expr], word: str, split: Split | None) -> list[Expr]:
    """For each part, one vector after the other. The numbers fit 16 bits, and the parts the word.

    With AVX-512, LLVM would narrow each vector by itself, in three times the shuffles.
    """
    dtype, count = word_parts(word)
    split = split or (lambda b, x: [x])
    if not _has_wide_packs(b):
        parts = zip(*(split(b, x) for x in vectors), strict=True)
        return [converted(joined(b, part), dtype) for part in parts]
    wide = [converted(x, "int32") for x in vectors]
    pairs = zip(wide[::2], wide[1::2], strict=True)
    shorts = [split(b, _pack(b, pair, dtype if count == 2 else "int16")) for pair in pairs]
    packed = [
        part[0] if count == 2 else _pack(b, part, dtype) for part in zip(*shorts, strict=True)
    ]
    # Packing works within each 128 bits, which leaves every vector in four pieces.
    order = np.arange(16).reshape(4, count, -1).swapaxes(0, 1).ravel().tolist()
    words = (shuffle(b, [tirx.reinterpret("int32x16", x)], order) for x in packed)
    return [tirx.reinterpret(f"{dtype}x{16 * count}", x) for x in words]


def to_codes(b: Builder, vectors: Sequence[Expr], dtype: str) -> Expr:
    """The nearest uint8 or int8 of each float, one vector after the other."""
    limits = np.iinfo(dtype)
    # On x86 a float that is too large for 32 bits would become the lowest integer.
    whole = [b.intrinsic("lrint", f"int32x{b.lanes}", smaller(b, limits.max, x)) for x in vectors]
    if len(whole) == 4 and _has_wide_packs(b):  # They saturate.
        return in_a_row(b, whole, f"{dtype}x4", None)[0]
    low, high = integers(b, limits.min), integers(b, limits.max)
    return converted(joined(b, [tirx.Min(tirx.Max(x, low), high) for x in whole]), dtype)


def _has_wide_packs(b: Builder) -> bool:
    return b.lanes == 16 and "avx512bw" in b.isa.features


def _pack(b: Builder, pair: Sequence[Expr], dtype: str) -> Expr:
    result = f"{dtype}x{64 // np.dtype(dtype).itemsize}"
    return b.intrinsic(f"x86.avx512.{_PACKS[dtype]}.512", result, *pair)
