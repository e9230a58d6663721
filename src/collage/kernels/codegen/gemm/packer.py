"""The one packer of constant weights. It runs when a bundle is loaded.

Every layout is a gather from the model's own tensor, `plain`:

    packed[panel][plane][d][c] = sum of mix[plane][t] * plain[depths[d] + columns[c] + terms[t]]

Each table holds coordinates, and what falls outside the tensor is zero. That pads edges, and puts
zeros between merged groups. The terms are the taps of Winograd's filter transform, or the quarters
of Strassen's. As the tables are inputs, one compiled packer serves all layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.abi import Code, Signature
from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.indices import Expr, all_of, divide, least
from collage.kernels.codegen.pointer import Pointer, word_bytes, word_parts
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    broadcast,
    converted,
    fma,
    from_bits,
    integers,
    reinterpreted,
    select,
    shuffle,
    splat,
)
from collage.kernels.version import version_of

MOST_WEIGHTS = 1 << 30  # in a tensor, so that sums of coordinates fit 32 bits
_AHEAD = 8  # depths that are prefetched

Coordinates = NDArray[np.int64]  # [entry][axis of the tensor]


def along(axis: int, rank: int, positions: Any) -> Coordinates:
    """These positions on one axis, and zero on the others."""
    return np.outer(positions, np.eye(rank, dtype=np.int64)[axis])


def sums_of(*tables: Coordinates) -> Coordinates:
    """Every sum of one entry from each table. The last table's change fastest."""
    result, *others = tables
    for table in others:
        result = (result[:, None] + table).reshape(-1, table.shape[1])
    return result


def padded(table: Coordinates, length: int, runs: int = 1) -> Coordinates:
    """Each of `runs` equal parts, filled up to a length with entries outside the tensor."""
    parts = table.reshape(runs, -1, table.shape[1])
    result = np.zeros((runs, length, table.shape[1]), np.int64)
    result[:, : parts.shape[1]] = parts
    result[:, parts.shape[1] :, 0] = -MOST_WEIGHTS
    return result.reshape(-1, table.shape[1])


@dataclass(frozen=True)
class Gather:
    depths: Coordinates
    columns: Coordinates
    widths: int | Sequence[int]  # of the panels, in whole vectors' worth of columns
    terms: Coordinates | None = None
    mix: NDArray[Any] = field(default_factory=lambda: np.ones((1, 1)))

    @property
    def each_width(self) -> Sequence[int]:
        widths = self.widths
        return [widths] * (len(self.columns) // widths) if isinstance(widths, int) else widths

    @property
    def width(self) -> int | None:
        """Of every panel, if they are alike."""
        first, *others = {self.widths} if isinstance(self.widths, int) else set(self.widths)
        return None if others else first

    def apply(self, plain: NDArray[Any], columns: slice) -> NDArray[Any]:
        """Some columns as [plane][depth][column], for those who must see them before the load."""
        rank, own = plain.ndim, self.columns[columns]
        terms = np.zeros((1, rank), np.int64) if self.terms is None else self.terms
        rows = sums_of(terms, self.depths)
        strides = [prod(plain.shape[axis + 1 :]) for axis in range(rank)]
        values = plain.take(np.add.outer(rows @ strides, own @ strides), mode="clip")
        for size, of_rows, of_columns in zip(plain.shape, rows.T, own.T, strict=True):
            if of_rows.min() + of_columns.min() < 0 or of_rows.max() + of_columns.max() >= size:
                values[np.add.outer(of_rows, of_columns).astype(np.uint64) >= size] = 0
        if self.mix.size > 1:
            values = self.mix.astype(values.dtype) @ values.reshape(len(terms), -1)
        return np.reshape(values, (len(self.mix), len(self.depths), len(own)))


@dataclass(frozen=True)
class Packer:
    micro_kernel: MicroKernel

    def code(self, dtype: str) -> Code:
        """For plain weights of this type."""
        factors = ("depth_factors", "column_factors") * self.micro_kernel.is_paired
        tables = (("sizes", "depths", "columns", "terms", "panels"), ("mix", "zeros", *factors))
        inputs = [
            (name, own)
            for names, own in zip(tables, ("int32", "float32"), strict=True)
            for name in names
        ]
        output = "packed", word_parts(self.micro_kernel.weights)[0]
        version = version_of(__name__) + version_of(__name__.replace("packer", "table"))
        return Code(self, Signature((("plain", dtype), *inputs), (output,)), version)

    def arrays(
        self, plain: NDArray[Any], gather: Gather, zeros: NDArray[Any] | None = None
    ) -> dict[str, NDArray[Any]]:
        """Its inputs. `zeros` are taken off the weights: one for each column, or one for all."""
        micro, rank, count = self.micro_kernel, plain.ndim, len(gather.columns)
        strides = [prod(plain.shape[axis + 1 :]) for axis in range(rank)]

        def with_offsets(table: Coordinates) -> NDArray[np.int32]:
            """The offset in the tensor counts as one more axis."""
            return np.column_stack([table, table @ strides]).astype(np.int32)

        depth = len(gather.depths)
        depth = depth if plain.dtype.kind != "f" else micro.words(depth) * micro.per_word
        terms = np.zeros((1, rank), np.int64) if gather.terms is None else gather.terms
        return {
            "plain": plain,
            "sizes": np.array([*plain.shape, plain.size], np.int32),
            "depths": with_offsets(padded(gather.depths, depth)),
            "columns": with_offsets(gather.columns).T,
            "terms": with_offsets(terms),
            "panels": np.cumsum([0, *gather.each_width], dtype=np.int32),
            "mix": gather.mix.astype(np.float32),
            "zeros": np.resize(0 if zeros is None else zeros, count).astype(np.float32),
        }

    def emit(self, b: Builder) -> None:
        micro, per_word = self.micro_kernel, self.micro_kernel.per_word
        (depth, axes), (_, columns) = b.shape("depths", 2), b.shape("columns", 2)
        planes, terms = b.shape("mix", 2)
        lines = b.let(divide(depth, per_word) * micro.unit.parts)  # of a plane
        gathered = b.allocate("float32", per_word * terms * b.lanes)
        size = [planes * lines * columns, word_bytes(micro.weights)]
        b.launch(b.shape("panels", 1)[0] - 1, packed=size)

        first, end = (b.let(converted(b.tensor("panels")[b.task + i], "int64")) for i in (0, 1))
        width = b.let(end - first)
        panel = b.tensor("packed", per_word).at(first * planes * lines)
        offsets = b.tensor("depths") + (axes - 1)
        ahead = b.let(converted(offsets[least(_AHEAD, depth - 1) * axes] - offsets[0], "int64"))
        with b.loop(divide(depth, per_word)) as word, b.loop(divide(width, b.lanes)) as vector:
            with b.loop(per_word) as i, b.loop(terms) as term:
                row = b.tensor("depths") + (word * per_word + i) * axes
                value = _gather(b, row, term, first + vector * b.lanes, ahead)
                (gathered + (i * terms + term) * b.lanes).store(value)
            with b.loop(planes) as plane:
                totals = [b.variable(splat(b, -0.0)) for _ in range(per_word)]
                with b.loop(terms) as term:
                    factor = b.tensor("mix")[plane * terms + term]
                    for i, total in enumerate(totals):
                        value = (gathered + (i * terms + term) * b.lanes).load()
                        total.set(fma(b, factor, value, total.get()))
                if micro.is_paired:  # The factors are [plane][column] and [plane][depth].
                    own = b.tensor("column_factors") + plane * columns + first + vector * b.lanes
                    factor = splat(b, b.tensor("depth_factors")[plane * depth + word])
                    totals[0].set(totals[0].get() * own.load() * factor)
                line = panel + (plane * lines + word * micro.unit.parts) * width + vector * b.lanes
                micro.put_weights(b, line, width, [total.get() for total in totals])


def _gather(b: Builder, depth: Pointer, term: Expr, column: Expr, ahead: Expr) -> Expr:
    """One term for a vector of columns, at the depth whose coordinates lie there."""
    axes, columns = b.shape("columns", 2)
    is_inside, offsets = b.variable(integers(b, 1)), b.variable(integers(b, 0))
    with b.loop(axes) as axis:
        shared = broadcast(b, depth[axis] + b.tensor("terms")[term * axes + axis])
        own = b.let((b.tensor("columns") + axis * columns + column).load() + shared)
        fits = all_of(own >= integers(b, 0), own < broadcast(b, b.tensor("sizes")[axis]))
        is_inside.set(select(b, fits, is_inside.get(), integers(b, 0)))
        offsets.set(own)
    mask = b.let(is_inside.get() > integers(b, 0))
    safe, plain = select(b, mask, offsets.get(), integers(b, 0)), b.tensor("plain")
    places = [b.let(converted(shuffle(b, [safe], [lane]), "int64")) for lane in range(b.lanes)]
    (plain + places[0] + ahead).prefetch()
    values = b.let(tirx.Shuffle([plain[place] for place in places], list(range(b.lanes))))
    floats = _widened(b, values) if plain.dtype == "float16" else converted(values, "float32")
    return select(b, mask, floats - (b.tensor("zeros") + column).load(), 0.0)


def _widened(b: Builder, halves: Expr) -> Expr:
    """Finite ones. It works on their bits, as SSE4 has no instruction for that."""
    bits = b.let(converted(reinterpreted(halves, "int16"), "int32"))
    size = b.let(bits & integers(b, 0x7FFF))
    normal = from_bits(b, (size << integers(b, 13)) + integers(b, (127 - 15) << 23))
    denormal = converted(size, "float32") * splat(b, 2.0**-24)
    magnitude = select(b, size < integers(b, 0x400), denormal, normal)
    return select(b, bits < integers(b, 0), magnitude * splat(b, -1.0), magnitude)
