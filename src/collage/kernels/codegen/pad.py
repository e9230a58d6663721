"""Pads images in the host's blocked layout with their own pixels: mirrored, or the edge's."""

from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.epilogue import Epilogue
from collage.kernels.codegen.indices import Expr, divide_up, equal, least, most

_TASK_PIXELS = 2048


@dataclass(frozen=True)
class Pad:
    channels: int  # with the spare ones
    pads: tuple[int, ...]  # top, left, bottom and right
    reflects: bool
    epilogue: Epilogue

    def emit(self, b: Builder) -> None:
        batch, channels, *old = b.shape("input", 4)
        b.require(equal(channels, self.channels))
        b.require(*(n > self.reflects * max(self.pads[i::2]) for i, n in enumerate(old)))
        height, width = (b.let(n + sum(self.pads[i::2])) for i, n in enumerate(old))
        epilogue = self.epilogue.bind(b, shape := [batch, channels, height, width])
        grid = [batch, self.channels // b.lanes, height]
        rows, at_once = b.let(batch * grid[1] * height), b.let(divide_up(_TASK_PIXELS, width))
        b.launch(divide_up(rows, at_once), output=shape)

        with b.loop(b.task * at_once, least(rows, (b.task + 1) * at_once)) as row:
            image, block, y = b.split(row, grid)
            line = (image * grid[1] + block) * old[0] + self._inside(y - self.pads[0], old[0])
            source = b.tensor("input").at(line * old[1] * b.lanes)
            output = b.tensor("output").at(row * width * b.lanes)
            operands = epilogue.rows([image, block * b.lanes, y, 0])
            for x in b.unrolled(width, epilogue.ways):
                value = (source + self._inside(x - self.pads[1], old[1]) * b.lanes).load()
                moved = epilogue.moved(operands, -1, x)
                (output + x * b.lanes).store(epilogue.apply(value, moved, 0))

    def _inside(self, place: Expr, size: Expr) -> Expr:
        nearest = least(most(place, 0), size - 1)
        return 2 * nearest - place if self.reflects else nearest
