"""An 8-bit depthwise convolution in 2-D, with the channels last.

Its sums are small enough to be exact in floats. So a task turns a band of the input into floats, a
vector of channels at a time, and the float kernel's strips do the rest. The last vector goes back
over the one before. `filters`, `bias` and `scales` are laid out by those vectors.
"""

from dataclasses import dataclass
from functools import partial

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.depthwise import Depthwise
from collage.kernels.codegen.gemm.words import to_codes
from collage.kernels.codegen.indices import Expr, divide, divide_up, equal, least, most
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.vector import converted, splat, unary
from collage.kernels.sizes import LINE_BYTES, ceil_div

_BAND_PIXELS = 600  # of the input, whose floats stay in the first-level cache


@dataclass(frozen=True)
class CodeDepthwise:
    channels: int
    part: Depthwise
    input_zero: int
    output_zero: int

    def emit(self, b: Builder) -> None:
        batch, height, width, channels = b.shape("input", 4)
        b.require(equal(channels, self.channels))
        bound, tall = self.part.bind(b, [batch, channels, height, width]), self.part.windows[0]
        (rows, columns), blocks = bound.pixels, ceil_div(self.channels, b.lanes)
        band = b.let(least(rows, most(4, divide(_BAND_PIXELS, width * tall.stride))))
        # Threads that shared the channels of a pixel would write to one cache line.
        even = divide_up(divide_up(rows, band), b.threads) * b.threads
        bands = b.let(least(even, rows))
        stage = b.allocate("float32", b.let((band * tall.stride + tall.extent) * width * b.lanes))
        b.launch(batch * bands, output=[batch, rows, columns, channels])

        image, number = b.split(b.task, [batch, bands])
        first, end = (b.let(divide(rows * (number + i), bands)) for i in (0, 1))
        top = b.let(most(0, first * tall.stride - tall.before(height)))
        bottom = least(height, (end - 1) * tall.stride - tall.before(height) + tall.extent)
        with b.loop(blocks) as block:
            channel = b.let(least(block * b.lanes, self.channels - b.lanes))
            codes = b.tensor("input").at((image * height + top) * width * self.channels + channel)
            for pixel in b.unrolled(most(0, bottom - top) * width, 4):
                (codes + pixel * self.channels + LINE_BYTES).prefetch()
                floats = converted((codes + pixel * self.channels).load(), "float32")
                (stage + pixel * b.lanes).store(floats - splat(b, self.input_zero))
            bias, scales = (
                (b.tensor(name) + block * b.lanes).load() for name in ("bias", "scales")
            )
            with b.loop(first, end) as row:
                output = b.tensor("output").at(
                    (image * rows + row) * columns * self.channels + channel
                )
                store = partial(self._store, b, output, bias, scales)
                bound.run(
                    *(block, [image, row, 0], columns, store),
                    line_at=lambda y: stage + (y - top) * width * b.lanes,
                )

    def _store(
        self, b: Builder, line: Pointer, bias: Expr, scales: Expr, column: Expr, sums: Expr
    ) -> None:
        steps = b.let((sums + bias) * scales)
        if self.output_zero:
            steps = unary(b, "rint", steps) + splat(b, self.output_zero)
        (line + column * self.channels + LINE_BYTES).prefetch(to_write=True)
        (line + column * self.channels).store(to_codes(b, [steps], line.dtype))
