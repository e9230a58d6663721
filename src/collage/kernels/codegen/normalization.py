"""Normalises groups of an image's channels, in the host's blocked layout. There are no knobs.

A task takes the fewest blocks that hold whole groups. It reads them once for their moments, a
piece at a time while that is in the cache, and once more to normalise them.
"""

from dataclasses import dataclass
from math import lcm

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import Expr, equal
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.strided import require_stated
from collage.kernels.codegen.vector import converted, fma, splat, summed, unary

_PIECE = 256  # pixels


@dataclass(frozen=True)
class GroupNormalization:
    channels: int
    group: int  # its channels
    epsilon: float
    epilogue: Epilogue
    # Exporters write a Reshape into groups and one back, whose shapes are `grouped` and `whole`.
    # This says of each whether a 0 stands for the batch.
    reshapes: tuple[bool, ...] = ()

    def emit(self, b: Builder) -> None:
        batch, channels, height, width = shape = b.shape("input", 4)
        pixels, span = b.let(height * width), lcm(self.group, b.lanes)
        b.require(equal(channels, self.channels), pixels > 0)
        grouped = [batch, self.channels // self.group, self.group * pixels]
        if self.reshapes:
            require_stated(b, "grouped", grouped, int(self.reshapes[0]))
            require_stated(b, "whole", shape, int(self.reshapes[1]))
        epilogue = self.epilogue.bind(b, shape)
        means, variances = (b.allocate("float32", span) for _ in range(2))
        b.launch(batch * (self.channels // span), output=shape)

        image, part = b.split(b.task, [0, self.channels // span])
        data, output = (b.tensor(name).at(b.task * span * pixels) for name in ("input", "output"))
        with b.loop(span // b.lanes) as block:
            moments = _moments(b, data.at(block * b.lanes * pixels), pixels)
            for target, moment in zip((means, variances), moments, strict=True):
                (target + block * b.lanes).store(moment)
        with b.loop(span // self.group) as group:
            self._pool(b, means.at(group * self.group), variances.at(group * self.group))
        with b.loop(span // b.lanes) as block:
            mean, variance = ((own + block * b.lanes).load() for own in (means, variances))
            factor = b.let(splat(b, 1.0) / unary(b, "sqrt", variance + splat(b, self.epsilon)))
            with b.loop(height) as y:
                start = b.let((block * pixels + y * width) * b.lanes)
                operands = epilogue.rows([image, part * span + block * b.lanes, y, 0])
                for x in b.unrolled(width, epilogue.ways):
                    value = b.let(((data + start + x * b.lanes).load() - mean) * factor)
                    value = epilogue.apply(value, epilogue.moved(operands, -1, x), 0)
                    (output + start + x * b.lanes).store(value)

    def _pool(self, b: Builder, means: Pointer, variances: Pointer) -> None:
        """Gives each of a group's channels the moments of the whole group."""
        mean, variance = (b.variable(converted(0, "float32")) for _ in range(2))
        with b.loop(self.group) as i:
            mean.set(mean.get() + means[i] / float(self.group))
        with b.loop(self.group) as i:
            distance = b.let(means[i] - mean.get())
            variance.set(variance.get() + (variances[i] + distance * distance) / float(self.group))
        with b.loop(self.group) as i:
            means[i], variances[i] = mean.get(), variance.get()


def _moments(b: Builder, plane: Pointer, pixels: Expr) -> tuple[Expr, Expr]:
    """Each lane's mean and variance. Pieces are merged by Chan's formula, which cancels nothing."""
    mean, squares = (b.variable(splat(b, 0.0)) for _ in range(2))
    with b.pieces(pixels, _PIECE) as (first, count):
        start = plane.at(first * b.lanes)
        before, size = (b.let(splat(b, converted(n, "float32"))) for n in (first, count))
        own = b.let(summed(b, count, lambda i: (start + i * b.lanes).load()) / size)

        def squared_distance(i: Expr) -> Expr:
            distance = b.let((start + i * b.lanes).load() - own)
            return distance * distance

        step, share = b.let(own - mean.get()), b.let(size / (before + size))
        within = squares.get() + summed(b, count, squared_distance)
        squares.set(fma(b, step * share * before, step, within))
        mean.set(fma(b, step, share, mean.get()))
    return mean.get(), squares.get() / splat(b, converted(pixels, "float32"))
