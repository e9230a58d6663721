"""The micro-kernels: a row and a small function for each. `docs/kernels.md` shows how to add one.

Of the rows with one name, a target takes the first that is for its instruction set.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.grouped import GroupedUnit
from collage.kernels.codegen.gemm.matrix_unit import MatrixUnit, Pass
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel, Size
from collage.kernels.codegen.gemm.narrow_floats import NarrowUnit
from collage.kernels.codegen.gemm.pairing import PairedUnit, StaggeredUnit
from collage.kernels.codegen.gemm.scaling import Limits, Scaling
from collage.kernels.codegen.gemm.units import DeepUnit, VectorUnit
from collage.kernels.codegen.indices import Expr, negated
from collage.kernels.codegen.pointer import word_parts
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    bits_of,
    converted,
    fma,
    from_bits,
    integers,
    reinterpreted,
    shorts,
    shuffle,
    splat,
    unary,
)
from collage.plan.machine import Isa

_AVX2, _AVX512 = ("avx2", "avxvnni"), ("avx512", "avx512vnni", "amx")

FLOAT32 = MicroKernel("float32", VectorUnit(fma))

# Many networks are trained or published in 16 bits, and only widened for export. Packed as they
# were, their weights cross the memory bus in half the time. The arithmetic stays in float32.


def _upper_half(b: Builder, x: Expr) -> list[Expr]:
    return [converted(bits_of(b, x) >> integers(b, 16), "uint16")]


def _fma_bfloat16(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return fma(b, x, from_bits(b, converted(weights, "int32") << integers(b, 16)), sums)


def fits_bfloat16(weights: NDArray[Any]) -> bool:
    return not (weights.view(np.uint32) & 0xFFFF).any()


def _to_float16(b: Builder, x: Expr) -> list[Expr]:
    return [reinterpreted(converted(x, "float16"), "uint16")]


def _fma_float16(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return fma(b, x, converted(reinterpreted(weights, "float16"), "float32"), sums)


def fits_float16(weights: NDArray[Any]) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(weights.astype(np.float16), weights)


def _where_memory_is_the_limit(size: Size) -> int | None:
    """Widening costs a little arithmetic, which only a few rows have time to spare for."""
    if size.depth * size.columns < 100_000:  # These may stay in the cache between calls.
        return None
    return 0 if size.fewest_rows < 96 else 2


_BFLOAT16 = MicroKernel(
    "bfloat16",
    VectorUnit(_fma_bfloat16),
    weights="uint16",
    round=_upper_half,
    holds=fits_bfloat16,
    rank=_where_memory_is_the_limit,
)
_FLOAT16 = MicroKernel(
    "float16",
    VectorUnit(_fma_float16),
    isas=(*_AVX2, *_AVX512, "neondot", "neon"),
    weights="uint16",
    round=_to_float16,
    holds=fits_float16,
    rank=_where_memory_is_the_limit,
)

# Other weights can lose their last byte, which errs about as much as split bfloat16 does.
# Only a decoder's products take this, so it has no rank.


def _are_ordinary(weights: NDArray[Any]) -> bool:
    return bool(np.abs(weights).max() < 1e38)


FLOAT24 = MicroKernel("float24", NarrowUnit(fma), weights="uint8x4", holds=_are_ordinary, error=10)

# Where vectors have adders of their own, as on AMD's Zen, those can do a share of the multiplying.


def _fma_in_place(b: Builder, x: Expr, y: Expr, sums: Expr) -> Expr:
    """LLVM would overwrite a factor instead, move the sums from register to register, and spill."""
    return b.in_place("vfmadd231ps", x, y, sums)


# Only products and convolutions take these, so they have no rank: their tuning places them.
PAIRED = MicroKernel("paired", StaggeredUnit(_fma_in_place), isas=_AVX2, speed=1.2)
_WIDE_PAIRED = MicroKernel("paired", PairedUnit(_fma_in_place), isas=("avx512vnni",), speed=1.4)

# A float is nearly the sum of two bfloat16: its head and its rest. Three products of those leave
# out only rest * rest, which is 2**-16 of the whole.


def _head_and_rest(b: Builder, x: Expr) -> list[Expr]:
    """Declines NaN, and what would round to infinity."""
    is_ordinary = unary(b, "fabs", x) < splat(b, 3e38)
    b.require(negated(b.any_lane(negated(is_ordinary))))
    half, upper = integers(b, 1 << 15), integers(b, -1 << 16)
    head = from_bits(b, (bits_of(b, x) + half) & upper)
    return [*_upper_half(b, head), *_upper_half(b, from_bits(b, bits_of(b, x - head) + half))]


def _where_tiles_fill(size: Size) -> int | None:
    return 0 if size.rows >= 32 and size.depth >= 64 and size.columns >= 32 else None


_SPLIT_BFLOAT16 = MicroKernel(
    "split_bfloat16",
    MatrixUnit("tdpbf16ps", (Pass(((1, 0), (0, 0), (0, 1))),)),
    isas=("amx",),
    rows="uint16x2",
    weights="uint16x2",
    round=_head_and_rest,
    rank=_where_tiles_fill,
    speed=2.5,
    error=8.0,
)

# Integers are exact: a word holds two or four numbers, and one step adds up a word's products.
# LLVM finds the instructions for that in the plain form only now and then, so they are named.

_PAIRS = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_SATURATING_PAIRS = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}


def plain_dot(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    products = b.let(converted(x, "int32") * converted(weights, "int32"))
    count = word_parts(str(x.ty.dtype))[1]
    per_word = count // b.lanes
    return sum((shuffle(b, [products], range(i, count, per_word)) for i in range(per_word)), sums)


def _pairs(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return b.intrinsic(_PAIRS[b.lanes], f"int32x{b.lanes}", x, weights) + sums


def _add_pairs(b: Builder, x: Expr, weights: Expr, parts: Expr) -> Expr:
    return b.intrinsic(_SATURATING_PAIRS[b.lanes], f"int16x{2 * b.lanes}", x, weights) + parts


def _widen(b: Builder, parts: Expr, sums: Expr) -> Expr:
    return _pairs(b, parts, shorts(b, 1), sums)


def _saturating_pairs(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return _widen(b, _add_pairs(b, x, weights, shorts(b, 0)), sums)


def _dot(instruction: str, b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return b.intrinsic(instruction, f"int32x{b.lanes}", sums, x, weights)


def _fits_bytes(weights: NDArray[Any]) -> bool:
    return bool(weights.min() >= -128 and weights.max() <= 127)


def _never_saturates(weights: NDArray[Any]) -> bool:
    pairs = weights.reshape(-1, 2, weights.shape[1])
    largest = max(np.maximum(sign * pairs, 0).sum(axis=1).max() for sign in (1, -1))
    return _fits_bytes(weights) and bool(255 * largest < 2**15)


def _bytes(unit: VectorUnit, isas: tuple[str, ...], rows: str = "uint8x4") -> MicroKernel:
    return MicroKernel("uint8", unit, isas, ("uint8",), rows, "int8x4", holds=_fits_bytes)


_INT16 = [
    MicroKernel("int16", unit, isas, ("uint8", "int8"), "int16x2", "int16x2")
    for unit, isas in (
        (VectorUnit(_pairs), ("avxvnni", "avx512vnni", "amx")),  # LLVM fuses the sum in: vpdpwssd.
        (VectorUnit(_pairs, temporaries=2), ("avx2", "avx512")),
        (VectorUnit(plain_dot), ("neondot",)),
        (VectorUnit(plain_dot, temporaries=2), ()),
    )
]
_UINT8 = [
    _bytes(VectorUnit(partial(_dot, "x86.avx512.vpdpbusd.512")), ("avx512vnni", "amx")),
    _bytes(VectorUnit(partial(_dot, "x86.avx512.vpdpbusd.256")), ("avxvnni",)),
    _bytes(VectorUnit(partial(_dot, "aarch64.neon.sdot")), ("neondot",), rows="int8x4"),
    replace(
        _bytes(VectorUnit(_saturating_pairs, temporaries=2), ("avx2", "avx512")),
        holds=_never_saturates,
    ),
]
# The same instructions: `MicroKernel.as_words` flips the sign bit where they want the other sign.
_INT8 = [replace(row, name="int8", takes=("int8",)) for row in _UINT8]

# The rungs of the precision ladder. Floats go in and come out, and are rounded on the way.


def _where_rounding_pays(size: Size) -> int | None:
    return 0 if size.depth >= 32 and size.columns >= 16 else None


def for_few_rows(size: Size) -> int | None:
    return 0 if size.fewest_rows <= 8 and size.depth * size.columns >= 100_000 else None


def _fma_int8(b: Builder, x: Expr, weights: Expr, sums: Expr) -> Expr:
    return fma(b, x, converted(weights, "float32"), sums)


def _nearest_bfloat16(b: Builder, x: Expr) -> list[Expr]:
    return _head_and_rest(b, x)[:1]


def _digits(b: Builder, codes: Expr, bits: int) -> tuple[Expr, Expr]:
    """The upper one and the lower one, both signed."""
    dtype, count = word_parts(str(codes.ty.dtype))
    half, shift = (tirx.Broadcast(tirx.const(n, dtype), count) for n in (1 << bits - 1, bits))
    upper = b.let((codes + half) >> shift)
    return upper, b.let(codes - (upper << shift))


def _high_and_low(b: Builder, codes: Expr) -> list[Expr]:
    return list(_digits(b, codes, 8))


# Two products can do the work of three, if less exactly. With a code c = 16 h + r, one multiplies
# the heads h, and the other h + r. Then 240 hh' + 16 (h + r)(h' + r') is cc', but for 15 rr'.


def _head_and_sum(b: Builder, codes: Expr) -> list[Expr]:
    head, rest = _digits(b, codes, 4)
    return [head, head + rest]


def _scaled(
    rung: str, row: MicroKernel, scaling: Scaling, speed: float, error: float
) -> MicroKernel:
    """A row's integer instruction, for floats."""
    own = {"name": f"scaled_{rung}", "rung": rung, "speed": speed, "error": error}
    rank = row.rank or _where_rounding_pays
    return replace(row, takes=("float32",), holds=None, rank=rank, scaling=scaling, **own)  # type: ignore[arg-type]


# Each norm leaves room for the rounding, so that the two multiply to less than 2**31, or 2**15.
_SHORTS = Scaling(Limits(norm=32_500), Limits(peak=32_767, norm=65_300))
_BYTES = Scaling(Limits(peak=127), Limits(peak=127), wants_conditioning=True)
_DEEP_BYTES = Scaling(
    Limits(peak=127, half_run_norm=178), Limits(127, half_run_norm=179, pair=127), True
)
_TWO_BYTES = Scaling(Limits(peak=32_639), Limits(peak=32_639), wants_conditioning=True)
_TWELVE_BITS = Scaling(Limits(peak=1927), Limits(peak=1927), wants_conditioning=True)
_DEEP = _bytes(DeepUnit(_add_pairs, temporaries=2, widen=_widen), ("avx2", "avx512"))
_TILES = replace(_SPLIT_BFLOAT16, rows="int8x4", weights="int8x4", round=None, rank=None)
_THREE_PRODUCTS = MatrixUnit("tdpbssd", (Pass(factor=65_536), Pass(((0, 1), (1, 0)), 256)))
_TWO_PRODUCTS = MatrixUnit("tdpbssd", (Pass(factor=240), Pass(((1, 1),), 16)))
_RUNGS = [
    _scaled("int8", replace(_TILES, unit=MatrixUnit("tdpbssd")), _BYTES, 9, 4e4),
    *(_scaled("int8", row, _BYTES, 4, 4e4) for row in _UINT8[:3]),
    _scaled("int8", _DEEP, _DEEP_BYTES, 2.5, 5e4),
    _scaled(
        "two_bytes", replace(_TILES, unit=_THREE_PRODUCTS, round=_high_and_low), _TWO_BYTES, 4, 250
    ),
    _scaled(
        "int12", replace(_TILES, unit=_TWO_PRODUCTS, round=_head_and_sum), _TWELVE_BITS, 6, 5e3
    ),
    _scaled("int16", _INT16[0], _SHORTS, 2, 1e3),
    # One spare register is enough. The exact row keeps two, as released plans name its tile.
    _scaled("int16", replace(_INT16[1], unit=VectorUnit(_pairs, temporaries=1)), _SHORTS, 1.6, 1e3),
    replace(
        _SPLIT_BFLOAT16,
        name="rounded_bfloat16",
        unit=MatrixUnit("tdpbf16ps"),
        round=_nearest_bfloat16,
        rank=_where_rounding_pays,
        speed=6,
        error=8e3,
        rung="bfloat16",
    ),
    _scaled(
        "int8_weights",
        MicroKernel("", VectorUnit(_fma_int8), weights="int8", rank=for_few_rows),
        *(Scaling(None, Limits(peak=127)), 1, 3e4),
    ),
]

# Groups of 32 depths that each have a step are nearly as fast, and their weights can be narrower.


def _signed_dot(b: Builder, weights: Expr, x: Expr, sums: Expr) -> Expr:
    return _dot("aarch64.neon.sdot", b, reinterpreted(weights, "int8"), x, sums)


def _grouped(bits: int, unit: GroupedUnit, isas: tuple[str, ...]) -> MicroKernel:
    words = {"rows": "int8x4", "weights": "uint8x4", "rung": f"grouped{bits}"}
    figures = {"rank": for_few_rows, "speed": 3, "error": 2e4 * 2 ** (8 - bits)}
    return MicroKernel(f"grouped{bits}", replace(unit, bits=bits), isas, **words, **figures)  # type: ignore[arg-type]


_GROUPED = [
    _grouped(bits, unit, isas)
    for unit, isas, most in (
        (GroupedUnit(partial(_dot, "x86.avx512.vpdpbusd.512")), ("avx512vnni", "amx"), 8),
        (GroupedUnit(partial(_dot, "x86.avx512.vpdpbusd.256")), ("avxvnni",), 8),
        (GroupedUnit(_signed_dot), ("neondot",), 7),
        (GroupedUnit(_add_pairs, widen=_widen), ("avx2", "avx512"), 7),  # Eight would saturate.
    )
    for bits in (most, 6, 5, 4)
]

TABLE = [FLOAT32, _BFLOAT16, _FLOAT16, _SPLIT_BFLOAT16, *_UINT8, *_INT8, *_INT16]
TABLE += [FLOAT24, PAIRED, _WIDE_PAIRED, *_RUNGS, *_GROUPED]


def micro_kernels(isa: Isa, activations: str = "float32") -> dict[str, MicroKernel]:
    """Those that a target has for a type of activations, by name."""
    found: dict[str, MicroKernel] = {}
    for row in TABLE:
        if activations in row.takes and (isa.name in row.isas or not row.isas):
            found.setdefault(row.name, row)
    return found
