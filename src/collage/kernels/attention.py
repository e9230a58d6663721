"""Attention as one kernel: softmax(f(Q K^T)) V, where f is any scaling and masking.

A head's keys and values are packed once. A block of queries then gets all its scores, their
softmax and the weighted values while they are in the cache. Transposes around the products cost
nothing: they become strides. The knob `block` is the number of queries.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collage import rules
from collage.graph.graph import Graph, Node, Value
from collage.graph.region import Region
from collage.kernels.broadcast import BoundEpilogue, Epilogue, epilogue_of, strides_of
from collage.kernels.builder import Builder, Expr, Pointer, divide_up, dot, equal, least
from collage.kernels.family import Call, Family, Knobs, need, only_output, round_up, shape_of
from collage.kernels.tile import LINE, Tile, for_row_groups, tile_shapes
from collage.kernels.transcendental import exp_of_negative
from collage.kernels.translate import Translation, is_elementwise, softmax_axis
from collage.kernels.vector import first_lane, larger, peak, select, splat, total, transpose
from collage.plan.target import Target

_QUERIES, _KEYS, _VALUES, _SCORING = range(4)
_KEYS_AT_ONCE = 256  # Their values stay in the first-level cache.

Permutation = tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    # The axes of each tensor in the order that the products want: [heads..., rows, columns].
    queries: Permutation
    keys: Permutation
    values: Permutation
    output: Permutation  # as the Transpose behind the second product states it
    key_size: int
    value_size: int
    scoring: Epilogue
    rows: int
    vectors: int
    block: int

    def emit(self, b: Builder) -> None:
        _Emitter(self, b).emit()


class _Emitter:
    def __init__(self, kernel: Attention, b: Builder) -> None:
        self.kernel, self.b, self.width = kernel, b, kernel.vectors * b.lanes

    def emit(self) -> None:
        b, kernel, width = self.b, self.kernel, self.width
        shapes, strides = [], []
        for position, order in enumerate((kernel.queries, kernel.keys, kernel.values)):
            sizes = b.shape(position, len(order))
            steps = strides_of(b, sizes)
            shapes.append([sizes[axis] for axis in order])
            strides.append([steps[axis] for axis in order])
        heads, queries, self.keys = shapes[0][:-2], shapes[0][-2], shapes[1][-1]
        tails = [
            (queries, kernel.key_size),
            (kernel.key_size, self.keys),
            (self.keys, kernel.value_size),
        ]
        for shape, tail in zip(shapes, tails, strict=True):
            b.require(*map(equal, shape, [*heads, *tail]), self.keys > 0)
        scoring = kernel.scoring.bind(b, _SCORING, [*heads, queries, self.keys])
        result = [*heads, queries, kernel.value_size]
        shape = [result[axis] for axis in kernel.output]
        steps = strides_of(b, shape)
        strides.append([steps[kernel.output.index(axis)] for axis in range(len(shape))])

        self.panels = b.let(divide_up(self.keys, width))
        self.padded_keys = b.let(self.panels * width)
        self.score_row = b.let((divide_up(self.padded_keys, 2 * LINE) * 2 + 1) * LINE)
        self.sum_row = round_up(kernel.value_size, width)
        self.packed_keys = b.scratch
        self.packed_values = (
            b.scratch + self.padded_keys * round_up(kernel.key_size, b.lanes)
        ).held()
        self.scores = (self.packed_values + self.padded_keys * self.sum_row).held()
        self.sums = (self.scores + kernel.block * self.score_row).held()
        self.packed_queries = self.sums + kernel.block * self.sum_row
        self.totals = self.packed_queries + kernel.block * round_up(kernel.key_size, b.lanes)
        blocks = b.let(divide_up(queries, kernel.block))
        b.launch(shape, math.prod(heads, start=blocks), self.totals.offset + kernel.block)

        head, block = b.split(b.task, [0, blocks])
        place, first = b.split(head, heads), b.let(block * kernel.block)
        positions = (_QUERIES, _KEYS, _VALUES, _SCORING + len(kernel.scoring.operands))
        q, k, v, output = (
            (b.tensor(position) + dot(place, steps[:-2])).held()
            for position, steps in zip(positions, strides, strict=True)
        )
        with b.unless_scratch_holds(head):
            self._pack_keys(k, *strides[_KEYS][-2:])
            self._pack_panels(
                v, strides[_VALUES][-2], self.keys, kernel.value_size, self.packed_values
            )
        rows = b.let(least(kernel.block, queries - first))
        self._score(q + first * strides[_QUERIES][-2], strides[_QUERIES][-2], rows)
        with b.loop(rows) as row:
            self._softmax(row, scoring, scoring.rows([*place, first + row, 0]))
        self._weigh(rows)
        with b.loop(rows) as row:
            factor = b.let(splat(b, 1.0 / self.totals[row]))
            for column, mask in b.vectors(kernel.value_size):
                value = (self.sums + row * self.sum_row + column).load() * factor
                (output + (first + row) * strides[-1][-2] + column).store(value, mask)

    def _pack_panels(
        self,
        data: Pointer,
        stride: Expr,
        rows: Expr,
        columns: Expr,
        into: Pointer,
        depth: Expr = None,
    ) -> None:
        """From rows of columns to [panel][row][width], padded with zeros."""
        b, width = self.b, self.width
        depth = rows if depth is None else depth
        with b.loop(rows) as row, b.loop(divide_up(columns, width)) as panel:
            for start in range(0, width, b.lanes):
                mask = b.mask(0, columns - panel * width - start)
                value = (data + row * stride + panel * width + start).load(mask)
                (into + (panel * depth + row) * width + start).store(value)

    def _pack_keys(self, keys: Pointer, size_stride: Expr, key_stride: Expr) -> None:
        b, kernel, lanes = self.b, self.kernel, self.b.lanes
        depth = round_up(kernel.key_size, lanes)
        if kernel.keys[-1] == len(kernel.keys) - 1:
            self._pack_panels(
                keys, size_stride, kernel.key_size, self.keys, self.packed_keys, depth
            )
            return
        with b.loop(self.panels * kernel.vectors) as group:
            panel, vector = b.split(group, [0, kernel.vectors])
            into = (self.packed_keys + panel * (depth * self.width) + vector * lanes).held()
            rows = [
                (keys + least(group * lanes + lane, self.keys - 1) * key_stride).held()
                for lane in range(lanes)
            ]
            for column, mask in b.vectors(kernel.key_size):
                for i, value in enumerate(
                    transpose(b, [(row + column).load(mask) for row in rows])
                ):
                    (into + (column + i) * self.width).store(value)

    def _score(self, queries: Pointer, stride: Expr, rows: Expr) -> None:
        b, kernel = self.b, self.kernel
        depth = round_up(kernel.key_size, b.lanes)
        with b.loop(rows) as row:
            for column, mask in b.vectors(kernel.key_size):
                value = (queries + row * stride + column).load(mask)
                (self.packed_queries + row * depth + column).store(value)
        steps = math.gcd(kernel.key_size, 4)

        def multiply(group: Expr, first: Expr, height: int) -> None:
            left = (self.packed_queries + first * depth).held()
            weights = (self.packed_keys + panel * (depth * self.width)).held()
            Tile(height, kernel.vectors, steps).multiply(
                b,
                lambda row, turn, step: left + row * depth + turn * steps + step,
                weights,
                kernel.key_size // steps,
                lambda row: self.scores + (first + row) * self.score_row + panel * self.width,
                prefetch=lambda turn: (
                    weights + (depth + group * (kernel.key_size // steps) + turn) * self.width
                ).prefetch(),
            )

        with b.loop(self.panels) as panel:
            for_row_groups(b, rows, kernel.rows, multiply)

    def _softmax(self, row: Expr, scoring: BoundEpilogue, operands: Sequence[Pointer]) -> None:
        """Leaves the row's weights, and their total."""
        b = self.b
        scores = (self.scores + row * self.score_row).held()
        largest = b.variable(splat(b, -math.inf))
        for column, mask in b.vectors(self.keys):
            value = scoring.apply((scores + column).load(), operands, column, mask)
            value = value if mask is None else select(b, mask, value, -math.inf)
            (scores + column).store(value)
            largest.set(larger(b, largest.get(), value))
        shift, weights = peak(b, largest.get()), b.variable(splat(b, 0.0))
        with b.loop(divide_up(self.keys, b.lanes)) as vector:
            place = scores + vector * b.lanes
            weight = exp_of_negative(b, b.let(place.load() - shift))
            place.store(weight)
            weights.set(weights.get() + weight)
        self.totals[row] = first_lane(b, total(b, weights.get()))

    def _weigh(self, rows: Expr) -> None:
        b, kernel = self.b, self.kernel

        def multiply(group: Expr, first: Expr, height: int) -> None:
            left = (self.scores + first * self.score_row + start).held()
            Tile(height, kernel.vectors, 1).multiply(
                b,
                lambda row, turn, step: left + row * self.score_row + turn,
                (self.packed_values + (panel * self.keys + start) * self.width).held(),
                least(_KEYS_AT_ONCE, self.keys - start),
                lambda row: self.sums + (first + row) * self.sum_row + panel * self.width,
                is_first=equal(part, 0),
            )

        with b.loop(divide_up(self.keys, _KEYS_AT_ONCE)) as part:
            start = b.let(part * _KEYS_AT_ONCE)
            with b.loop(self.sum_row // self.width) as panel:
                for_row_groups(b, rows, kernel.rows, multiply)


def _permutation(node: Node) -> Permutation:
    rank = len(shape_of(node.outputs[0]))
    return tuple(node.attributes.get("perm", reversed(range(rank))))


def _source(region: Region, value: Value | None) -> tuple[Value, Permutation]:
    """The tensor behind the region's Transpose of it, if there is one, and that permutation."""
    rank = len(shape_of(value))
    assert value is not None
    producer = region.graph.producers.get(value.name)
    if producer is None or producer.index not in region.members:
        return value, tuple(range(rank))
    need(producer.op == "Transpose", "it is not attention")
    return producer.reads[0], _permutation(producer)


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    products = [node for node in region.nodes if node.op == "MatMul"]
    softmaxes = [node for node in region.nodes if node.op == "Softmax"]
    need(len(products) == 2 and len(softmaxes) == 1, "it is not attention")
    (scores, weighing), softmax, output = products, softmaxes[0], only_output(region)
    rank = len(shape_of(output))
    need(output.dtype == np.float32 and rank >= 3, "it is not float32 with heads")
    need(softmax_axis(softmax) in (-1, rank - 1), "its softmax is not over the keys")
    (q, q_order), (k, k_order), (v, v_order) = (
        _source(region, value) for value in (*scores.inputs, weighing.inputs[1])
    )
    last = region.nodes[-1]
    order = _permutation(last) if last.op == "Transpose" else tuple(range(rank))
    is_contiguous = q_order[-1] == v_order[-1] == order[-1] == rank - 1 and rank - 1 in k_order[-2:]
    need(is_contiguous, "a head's elements are not side by side")
    shapes = [shape_of(value) for value in (*scores.inputs, weighing.inputs[1])]
    need(len({shape[:-2] for shape in shapes}) == 1, "its heads are shared")
    need(shapes[0][-1] and shapes[2][-1], "its heads are empty")
    between = [
        n for n in region.nodes if scores.index < n.index < softmax.index and n.op != "Transpose"
    ]
    translation = Translation(scores.outputs[0])
    scoring = epilogue_of(translation, between, scores.outputs[0], softmax.reads[0], blocked=False)
    rows, vectors = tile_shapes(target.instructions)[0]
    sizes = shapes[0][-1], shapes[2][-1]
    kernel = Attention(
        q_order, k_order, v_order, order, *sizes, scoring, rows, vectors, knobs["block"]
    )
    return Call(kernel, [q, k, v, *translation.operands])


def _variants(region: Region, target: Target) -> list[Knobs]:
    variants: list[Knobs] = [{"block": 48}, {"block": 24}]
    _call(region, variants[0], target)
    return variants


def _scores(graph: Graph, value: Value | None, steps: int = 4) -> Iterator[frozenset[int]]:
    """A pattern: the product of queries and keys, and a few element-wise nodes behind it."""
    yield from rules.op("MatMul", _TRANSPOSED, _TRANSPOSED)(graph, value)
    node = graph.producers.get(value.name) if value else None
    if steps and node is not None and is_elementwise(node):
        for earlier in node.reads:
            for match in _scores(graph, earlier, steps - 1):
                yield match | {node.index}


_TRANSPOSED = rules.optional("Transpose", rules.anything)
_WEIGHTS = rules.op("Softmax", _scores)
_KEPT_WEIGHTS = rules.either(
    _WEIGHTS, *(rules.op(op, _WEIGHTS, where=is_elementwise) for op in ("Cast", "Identity"))
)
_PATTERN = rules.optional("Transpose", rules.op("MatMul", _KEPT_WEIGHTS, _TRANSPOSED))

FAMILY = Family(
    "attention", rules.pattern(_PATTERN, lambda region: len(region.outputs) == 1), _variants, _call
)
