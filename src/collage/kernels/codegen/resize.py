"""Resizes images, linearly or to the pixel in front.

In blocks, two lines of the input are blended into one, and each output pixel blends two pixels of
that. In the plain layout lines are stretched first, as that is scalar work and they serve several.
Coordinates are worked out in float32, step by step as the host does, so that they round alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import BoundEpilogue, Epilogue
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    any_of,
    choose,
    divide_up,
    equal,
    index,
    least,
    negated,
    remainder,
)
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import converted, fma, splat
from collage.kernels.codegen.view import LONGEST_RESIZED
from collage.kernels.sizes import ceil_div

_TASK_FLOATS = 32_768

# By `coordinate_transformation_mode`: from an output's position, the scale and the two lengths.
COORDINATES: Mapping[str, Callable[[Expr, Expr, Expr, Expr], Expr]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: choose(new > 1.0, (x + 0.5) / scale - 0.5, x),
    "align_corners": lambda x, scale, old, new: x * (old - 1.0) / tirx.max(new - 1.0, 1.0),
}


@dataclass(frozen=True)
class Resize:
    channels: int  # without the spare ones
    is_linear: bool
    coordinates: str
    scales: tuple[float, ...]  # of the height and the width. Without them it reads `sizes`.
    epilogue: Epilogue

    def emit(self, b: Builder) -> None:
        batch, channels, *old = b.shape("input", 4)
        lanes = b.lanes if self.epilogue.blocked else 1  # channels of a pixel that lie together
        blocks = ceil_div(self.channels, lanes)
        new, scales = self._sizes(b, batch, old)
        b.require(equal(channels, blocks * lanes), *(size > 0 for size in (*old, *new)))
        b.require(*(size < LONGEST_RESIZED for size in (*old, *new)))
        is_copy = b.let(all_of(*map(equal, old, new)))  # The host then ignores the scales.
        tall, wide = ((*own, is_copy) for own in zip(scales, old, new, strict=True))
        (height, width), shape = new, [batch, channels, *new]
        epilogue = self.epilogue.bind(b, shape)
        columns, weights = b.allocate("int64", 2 * width), b.allocate("float32", 2 * width)
        rows = b.let(batch * blocks * height)
        at_once = b.let(divide_up(_TASK_FLOATS // lanes, width))
        b.launch(divide_up(rows, at_once), output=shape)

        with b.when(b.claim_scratch(0)), b.loop(width) as x:
            for side, (column, weight) in enumerate(self._neighbours(b, x, *wide)):
                columns[2 * x + side], weights[2 * x + side] = column * lanes, weight
        kind = _BlockedLines if self.epilogue.blocked else _PlainLines
        lines = kind(b, _Stretch(old[1], width, columns, weights, self.is_linear), epilogue)
        with b.loop(b.task * at_once, least(rows, (b.task + 1) * at_once)) as row:
            image, block, y = b.split(row, [batch, blocks, height])
            first = b.let((image * blocks + block) * old[0])
            sources = [(b.let(first + own), part) for own, part in self._neighbours(b, y, *tall)]
            output = b.tensor("output").at(row * width * lanes)
            lines.write(output, sources, epilogue.rows([image, block * lanes, y, 0]))

    def _sizes(self, b: Builder, batch: Expr, old: list[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The output's height and width, and their scales."""
        lengths = [converted(size, "float32") for size in old]
        if self.scales:
            scales = [tirx.const(scale, "float32") for scale in self.scales]
            pairs = zip(scales, lengths, strict=True)
            return [b.let(converted(scale * length, "int64")) for scale, length in pairs], scales
        b.require(equal(b.shape("sizes", 1)[0], 4))
        images, channels, *new = (b.tensor("sizes")[axis] for axis in range(4))
        b.require(equal(images, batch), equal(channels, self.channels))
        return new, [b.let(converted(n, "float32") / o) for n, o in zip(new, lengths, strict=True)]

    def _neighbours(
        self, b: Builder, position: Expr, scale: Expr, old: Expr, new: Expr, is_copy: Expr
    ) -> list[tuple[Expr, Expr]]:
        """The inputs on either side of an output, each with its weight."""
        x, *lengths = (b.let(converted(n, "float32")) for n in (position, old, new))
        place = choose(is_copy, x, COORDINATES[self.coordinates](x, scale, *lengths))
        place = b.let(tirx.min(tirx.max(place, 0.0), lengths[0] - 1.0))
        first = b.let(converted(place, "int64"))
        is_alone = b.let(any_of(is_copy, equal(first, old - 1)))  # No infinity meets a weight of 0.
        weight = b.let(choose(is_alone, tirx.const(0.5), place - converted(first, "float32")))
        return [(first, b.let(1.0 - weight)), (b.let(choose(is_alone, first, first + 1)), weight)]


@dataclass(frozen=True)
class _Stretch:
    """Along a line. Each output has two columns of the input, and their weights."""

    old: Expr
    new: Expr
    columns: Pointer
    weights: Pointer
    is_linear: bool


Sources = Sequence[tuple[Expr, Expr]]  # two lines, counted through the input, and their weights


class _BlockedLines:
    def __init__(self, b: Builder, stretch: _Stretch, epilogue: BoundEpilogue) -> None:
        self.b, self.stretch, self.epilogue = b, stretch, epilogue
        self.blended = b.allocate("float32", stretch.old * b.lanes)

    def write(self, output: Pointer, sources: Sources, operands: Sequence[Pointer]) -> None:
        b, stretch, epilogue = self.b, self.stretch, self.epilogue
        (line, above), (lower, below) = (
            (b.tensor("input").at(own * stretch.old * b.lanes), weight) for own, weight in sources
        )
        if stretch.is_linear:
            with b.loop(stretch.old) as x:
                upper = (line + x * b.lanes).load() * splat(b, above)
                (self.blended + x * b.lanes).store(
                    fma(b, (lower + x * b.lanes).load(), below, upper)
                )
            line = self.blended
        columns, weights = stretch.columns, stretch.weights
        for x in b.unrolled(stretch.new, epilogue.ways):
            value = (line + columns[2 * x]).load()
            if stretch.is_linear:
                right = (line + columns[2 * x + 1]).load()
                value = fma(b, right, weights[2 * x + 1], value * splat(b, weights[2 * x]))
            value = epilogue.apply(value, epilogue.moved(operands, -1, x), 0)
            (output + x * b.lanes).store(value)


class _PlainLines:
    """It keeps the last even line and the last odd one, stretched."""

    def __init__(self, b: Builder, stretch: _Stretch, epilogue: BoundEpilogue) -> None:
        self.b, self.stretch, self.epilogue = b, stretch, epilogue
        self.kept, self.numbers = b.allocate("float32", 2 * stretch.new), b.stack_array("int64", 2)
        self.numbers[0] = self.numbers[1] = index(-1)

    def write(self, output: Pointer, sources: Sources, operands: Sequence[Pointer]) -> None:
        b, stretch = self.b, self.stretch
        lines = [(self._stretched(own), part) for own, part in sources[: 1 + stretch.is_linear]]
        (upper, above), (lower, below) = lines[0], lines[-1]
        for x, mask in b.vectors(stretch.new, self.epilogue.ways):
            value = (upper + x).load(mask)
            if stretch.is_linear:
                value = fma(b, (lower + x).load(mask), below, value * splat(b, above))
            (output + x).store(self.epilogue.apply(value, operands, x, mask), mask)

    def _stretched(self, number: Expr) -> Pointer:
        b, stretch, parity = self.b, self.stretch, self.b.let(remainder(number, 2))
        line, kept = b.tensor("input").at(number * stretch.old), self.kept.at(parity * stretch.new)
        with b.when(negated(equal(self.numbers[parity], number))):
            self.numbers[parity] = number
            with b.loop(stretch.new) as x:
                left, right = (line[stretch.columns[2 * x + side]] for side in (0, 1))
                blend = left * stretch.weights[2 * x] + right * stretch.weights[2 * x + 1]
                kept[x] = blend if stretch.is_linear else left
        return kept
