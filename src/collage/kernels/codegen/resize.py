"""Resizes images in the host's blocked layout, linearly or to the pixel in front. No knobs.

Two lines of the input are blended into one, and each output pixel blends two pixels of that.
Coordinates are worked out in float32, step by step as the host does, so that they round alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import Expr, all_of, any_of, choose, divide_up, equal, least
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import converted, fma, splat
from collage.kernels.codegen.view import LONGEST_RESIZED
from collage.kernels.sizes import ceil_div

_TASK_PIXELS = 2048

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
        blocks = ceil_div(self.channels, b.lanes)
        new, scales = self._sizes(b, batch, old)
        b.require(equal(channels, blocks * b.lanes), *(size > 0 for size in (*old, *new)))
        b.require(*(size < LONGEST_RESIZED for size in (*old, *new)))
        is_copy = b.let(all_of(*map(equal, old, new)))  # The host then ignores the scales.
        tall, wide = ((*own, is_copy) for own in zip(scales, old, new, strict=True))
        (height, width), shape = new, [batch, channels, *new]
        epilogue = self.epilogue.bind(b, shape)
        columns, weights = b.allocate("int64", 2 * width), b.allocate("float32", 2 * width)
        blended = b.allocate("float32", old[1] * b.lanes)
        rows, at_once = b.let(batch * blocks * height), b.let(divide_up(_TASK_PIXELS, width))
        b.launch(divide_up(rows, at_once), output=shape)

        with b.when(b.claim_scratch(0)), b.loop(width) as x:
            for side, (column, weight) in enumerate(self._neighbours(b, x, *wide)):
                columns[2 * x + side], weights[2 * x + side] = column * b.lanes, weight
        with b.loop(b.task * at_once, least(rows, (b.task + 1) * at_once)) as row:
            image, block, y = b.split(row, [batch, blocks, height])
            plane = b.tensor("input").at((image * blocks + block) * old[0] * old[1] * b.lanes)
            (line, above), (lower, below) = (
                (plane.at(own * old[1] * b.lanes), weight)
                for own, weight in self._neighbours(b, y, *tall)
            )
            if self.is_linear:
                with b.loop(old[1]) as x:
                    upper = (line + x * b.lanes).load() * splat(b, above)
                    (blended + x * b.lanes).store(
                        fma(b, (lower + x * b.lanes).load(), below, upper)
                    )
                line = blended
            output = b.tensor("output").at(row * width * b.lanes)
            operands = epilogue.rows([image, block * b.lanes, y, 0])
            for x in b.unrolled(width, epilogue.ways):
                value = (line + columns[2 * x]).load()
                if self.is_linear:
                    right = (line + columns[2 * x + 1]).load()
                    value = fma(b, right, weights[2 * x + 1], value * splat(b, weights[2 * x]))
                value = epilogue.apply(value, epilogue.moved(operands, -1, x), 0)
                (output + x * b.lanes).store(value)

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
