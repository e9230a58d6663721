"""Strassen's source and sink: a packed product's, with the sums of `schemes.py` in between.

A panel of the weights holds the seven sums for two tiles' width of columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.core import Gemm
from collage.kernels.codegen.gemm.operands import Place, Rows, Sums
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.indices import Expr, any_of, choose, divide_up
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.packed import BoundOutput, BoundPackedRows, Output, PackedRows
from collage.kernels.codegen.product.schemes import (
    FOUR_PRODUCTS,
    MOST_UNEVEN,
    SEVEN_PRODUCTS,
    Scheme,
)
from collage.kernels.codegen.vector import first_lane, fma, splat, sum_of_squares, total, weighted

_FEWEST_ROWS = 40  # Fewer take four products of whole rows.
# The products cancel each other. Where their squares outweigh the result's by more than this, as
# when features of very different scales are added, the call is declined.
_MOST_CANCELLED = 1024.0


@dataclass(frozen=True)
class StrassenRows:
    rows: PackedRows

    def bind(self, b: Builder, gemm: Gemm) -> "_BoundRows":
        return _BoundRows(self.rows, b, gemm)


class _BoundRows(BoundPackedRows):
    def __init__(self, source: PackedRows, b: Builder, gemm: Gemm) -> None:
        super().__init__(source, b, gemm, parts=2)
        self._stays_whole = b.allocate("int64", 1)  # 1 if the block takes four products

    def pack(self, share: Share) -> None:
        b = self.b
        super().pack(share)
        self._choose_scheme(share)
        for scheme in self._schemes():
            tiles = self.tiles(share, scheme)
            parts = [self._part(tiles, part) for part in range(len(scheme.inputs))]
            with b.loop(tiles) as tile, b.loop(self.depth // b.lanes * self.tile.rows) as i:
                places = [part + tile * self.tile_stride + i * b.lanes for part in parts]
                values = [place.load() for place in places[: len(scheme.inputs[0])]]
                for place, signs in zip(places, scheme.inputs, strict=True):
                    place.store(weighted(b, signs, values))

    def rows(self, share: Share) -> Iterator[Rows]:
        for scheme in self._schemes():
            tiles, is_whole = self.tiles(share, scheme), scheme.row_parts == 1
            count = share.count if is_whole else self.b.let(tiles * self.tile.rows)
            rows = self.laid_out(partial(self._part, tiles), count)
            yield replace(
                rows,
                most=rows.most // scheme.row_parts,
                planes=len(scheme.inputs),
                first_weights=scheme.first_weights,
                may_be_few=rows.may_be_few and is_whole,
            )

    def tiles(self, share: Share, scheme: Scheme) -> Expr:
        """In each part of the rows."""
        return self.b.let(divide_up(share.count, self.tile.rows * scheme.row_parts))

    def _choose_scheme(self, share: Share) -> None:
        """Seven products add each row to one of the other half, which a far larger row spoils."""
        b, tiles = self.b, self.tiles(share, SEVEN_PRODUCTS)
        self._stays_whole[0] = choose(share.count < _FEWEST_ROWS, 1, 0)
        pairs = b.let(share.count - tiles * self.tile.rows)
        with b.when(share.count >= _FEWEST_ROWS), b.loop(pairs) as row:
            tile, within = b.split(row, [0, self.tile.rows])
            start = tile * self.tile_stride + within * b.lanes
            quarters = [self._part(tiles, part).at(start) for part in range(4)]
            squares = [b.variable(splat(b, 0.0)) for _ in quarters]
            with b.loop(self.depth // b.lanes) as vector:
                for own, quarter in zip(squares, quarters, strict=True):
                    value = (quarter + vector * self.run_stride).load()
                    own.set(fma(b, value, value, own.get()))
            upper, lower = (
                first_lane(b, total(b, squares[i].get() + squares[i + 1].get())) for i in (0, 2)
            )
            with b.when(any_of(upper > lower * MOST_UNEVEN**2, lower > upper * MOST_UNEVEN**2)):
                self._stays_whole[0] = 1

    def _schemes(self) -> Iterator[Scheme]:
        """Yields each scheme inside the branch that takes it."""
        with self.b.when(self._stays_whole[0] > 0):
            yield FOUR_PRODUCTS
        with self.b.otherwise():
            yield SEVEN_PRODUCTS

    def _part(self, tiles: Expr, part: Expr) -> Pointer:
        """The rows' quarters come first, and then the room for further sums of them."""
        rows, depths = self.b.split(part, [0, 2])
        return self.packed.at(rows * tiles * self.tile_stride + depths * (self.tile_stride // 2))


@dataclass(frozen=True)
class StrassenOutput:
    output: Output

    def bind(self, b: Builder, gemm: Gemm, source: _BoundRows) -> "_BoundOutput":
        return _BoundOutput(self.output, b, gemm, source)


class _BoundOutput(BoundOutput):
    def __init__(self, sink: Output, b: Builder, gemm: Gemm, source: _BoundRows) -> None:
        super().__init__(sink, b, gemm, source)
        self._squares = [b.variable(splat(b, 0.0)) for _ in ("products", "results")]

    def sums(self, share: Share, rows: Rows, chunk: Expr) -> Sums:
        def prefetch(place: Place) -> None:
            with self.b.when(place.plane < len(_scheme_of(rows).results)):
                part, half = self.b.split(place.plane, [0, 2])
                row = share.first + part * rows.count + place.row
                self.prefetch(row, (2 * chunk + half) * self.width, place.tile)

        return Sums(partial(self._part, rows), self.width, prefetch)

    def finish(self, share: Share, rows: Rows, chunk: Expr) -> None:
        b, parts = self.b, [self._part(rows, part) for part in range(rows.planes)]
        with b.loop(rows.count * self.tile.vectors) as i:
            products = [(part + i * b.lanes).load() for part in parts]
            results = [weighted(b, signs, products) for signs in _scheme_of(rows).results]
            for part, result in zip(parts, results, strict=False):
                (part + i * b.lanes).store(result)
            for squares, values in zip(self._squares, (products, results), strict=True):
                squares.set(squares.get() + sum_of_squares(b, values))
        with b.loop(2) as half:
            start = b.let((2 * chunk + half) * self.width)
            self.store(share, start, self.tile.vectors, self.results.at(half * self.plane_words))

    def check(self) -> None:
        b = self.b
        products, results = (first_lane(b, total(b, squares.get())) for squares in self._squares)
        b.require(products <= results * _MOST_CANCELLED, products < 3e38)

    def _part(self, rows: Rows, part: Expr) -> Pointer:
        """The result's quarters come first, placed so that each half of the columns is whole."""
        further, row_part, half = self.b.split(part, [0, _scheme_of(rows).row_parts, 2])
        place = (2 * further + half) * self.plane_words + row_part * rows.count * self.width
        return self.results.at(place)


def _scheme_of(rows: Rows) -> Scheme:
    return SEVEN_PRODUCTS if rows.planes == len(SEVEN_PRODUCTS.inputs) else FOUR_PRODUCTS
