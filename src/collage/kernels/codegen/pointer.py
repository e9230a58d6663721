"""Loads and stores, of single words and of vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from collage.kernels.codegen.indices import Expr, equal, index, remainder
from collage.kernels.codegen.tir import tirx
from collage.kernels.sizes import LINE_BYTES

if TYPE_CHECKING:
    from collage.kernels.codegen.builder import Builder


def word_parts(word: str) -> tuple[str, int]:
    """The element type and the count of a type such as `float32` or `int16x2`."""
    dtype, _, count = word.partition("x")
    return dtype, int(count or 1)


def word_bytes(word: str) -> int:
    dtype, count = word_parts(word)
    return np.dtype(dtype).itemsize * count


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address that counts in words. Nothing is assumed of its alignment.

    A word is one element, or `per_word` narrow ones that an instruction takes together.
    """

    builder: Builder
    buffer: Any
    dtype: str
    offset: Expr = 0
    per_word: int = 1

    def __add__(self, words: Expr) -> Pointer:
        return replace(self, offset=self.offset + words)

    def hoisted(self) -> Pointer:
        """The same address, worked out once."""
        return self.at(0)

    def at(self, words: Expr) -> Pointer:
        return replace(self, offset=self.builder.let(self.offset + words))

    def in_words(self, per_word: int) -> Pointer:
        """The same address, counting in words of so many elements from there."""
        return self.builder.pointer_at(self.builder.let(self.integer()), self.dtype, per_word)

    def integer(self) -> Expr:
        return tirx.reinterpret("int64", self.address())

    def is_aligned(self) -> Expr:
        """To a vector of floats."""
        return self.builder.let(equal(remainder(self.integer(), 4 * self.builder.lanes), 0))

    def __getitem__(self, position: Expr) -> Expr:
        return self.builder.let(tirx.BufferLoad(self.buffer, [(self + position)._elements(1)]))

    def __setitem__(self, position: Expr, value: Expr) -> None:
        elements = (self + position)._elements(1)
        self.builder.emit(tirx.BufferStore(self.buffer, index(value), [elements]))

    def load(self, mask: Expr = None) -> Expr:
        """A word for each lane. Lanes outside the mask are zero, and their memory is untouched."""
        lanes = self.builder.lanes
        if mask is None:
            return self.builder.let(tirx.BufferLoad(self.buffer, [self._elements(lanes)]))
        zeros = tirx.Broadcast(tirx.const(0, self.dtype), lanes * self.per_word)
        return self.builder.intrinsic("masked.load", zeros.ty, self.address(), mask, zeros)

    def store(self, vector: Expr, mask: Expr = None) -> None:
        if mask is None:
            elements = self._elements(self.builder.lanes)
            self.builder.emit(tirx.BufferStore(self.buffer, vector, [elements]))
        else:
            self.builder.intrinsic("masked.store", None, vector, self.address(), mask)

    def store_words(self, elements: Expr) -> None:
        """Any whole number of them."""
        words = word_parts(str(elements.ty.dtype))[1] // self.per_word
        self.builder.emit(tirx.BufferStore(self.buffer, elements, [self._elements(words)]))

    def stream(self, floats: Expr) -> None:
        """An aligned store that passes the caches by. `Builder.end_streams` must follow."""
        b = self.builder
        vector = f"<{b.lanes} x float>"
        b.helpers["stream"] = f"""define i32 @stream(i64 %address, {vector} %x) {{
            %place = inttoptr i64 %address to ptr
            store {vector} %x, ptr %place, align {4 * b.lanes}, !nontemporal !0
            ret i32 0
        }}
        !0 = !{{i32 1}}"""
        b.emit(tirx.Evaluate(tirx.call_extern("int32", "stream", self.integer(), floats)))

    def prefetch(self, *, to_write: bool = False, cache_level: int = 1) -> None:
        access, locality, data = (
            tirx.const(n, "int32") for n in (int(to_write), 4 - cache_level, 1)
        )
        self.builder.intrinsic("prefetch", None, self.address(), access, locality, data)

    def address(self) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [index(self.offset * self.per_word)]))

    @property
    def line(self) -> int:
        """The words in a cache line."""
        return LINE_BYTES // (word_bytes(self.dtype) * self.per_word)

    def _elements(self, words: int) -> Expr:
        first, count = index(self.offset * self.per_word), words * self.per_word
        return first if count == 1 else tirx.Ramp(first, index(1), count)
