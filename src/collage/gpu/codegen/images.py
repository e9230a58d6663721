"""Kernels that write channels-last images, with a thread for each vector of a pixel."""

import math
from dataclasses import dataclass

from collage.gpu.codegen.operands import Shape, View, kernel, row_start, stores, vector_for
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div

_THREADS = 128

Pair = tuple[int, ...]  # along the height and the width


@dataclass(frozen=True)
class Window:
    taps: Pair
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    before: Pair = (0, 0)  # the padding
    after: Pair = (0, 0)


def _for_each_vector(signature: Signature, pixels: int, channels: int, work: str) -> Recipe:
    """`work` fills `x` for the pixel `row`, from the channel `column` on."""
    vector = vector_for(channels, signature)
    lanes = channels // vector
    body = f"""constexpr int VECTOR = {vector};
KERNEL({_THREADS}, 1) {{
  const unsigned thread = blockIdx.x * {_THREADS} + threadIdx.x;
  const int row = thread / {lanes}, column = thread % {lanes} * VECTOR;
  await_inputs();
  if (row >= {pixels}) return;
  float x[VECTOR];
  {work}
  {stores("x", (pixels, channels), View("output", (channels, 1)), vector, signature)}
}}"""
    return kernel(signature, body, ceil_div(pixels * lanes, _THREADS), _THREADS)


@dataclass(frozen=True)
class Padding:
    """Adds channels of zeros, as tensor cores read 16 bytes of a pixel at once."""

    shape: Shape  # channels first, like the view
    source: View
    channels: int

    def recipe(self, signature: Signature) -> Recipe:
        images, own, *extent = self.shape
        start = row_start((images, *extent, own), self.source.permuted((0, 2, 3, 1)))
        element = f"converted<float>(t.input[{start} + (column + i) * {self.source.strides[1]}])"
        work = f"EACH(i, VECTOR) x[i] = column + i < {own} ? {element} : 0;"
        return _for_each_vector(signature, images * math.prod(extent), self.channels, work)


@dataclass(frozen=True)
class Pool:
    mode: str  # "max", "mean" or "mean_with_pads"
    shape: Shape  # of the input, channels first
    extent: Pair  # of the output
    window: Window

    def recipe(self, signature: Signature) -> Recipe:
        (images, channels, height, width), (rows, columns), w = self.shape, self.extent, self.window
        is_max = self.mode == "max"
        in_padding = f"y < {height + w.after[0]} && z < {width + w.after[1]}"
        work = f"""EACH(i, VECTOR) x[i] = {"-INFINITE" if is_max else 0};
  const int top = row / {columns} % {rows} * {w.strides[0]} - {w.before[0]};
  const int left = row % {columns} * {w.strides[1]} - {w.before[1]};
  int count = 0;
  _Pragma("unroll 9") for (int tap = 0; tap < {math.prod(w.taps)}; ++tap) {{
    const int y = top + tap / {w.taps[1]} * {w.dilations[0]};
    const int z = left + tap % {w.taps[1]} * {w.dilations[1]};
    const bool is_real = unsigned(y) < {height} && unsigned(z) < {width};
    const int pixel = is_real ? (row / {rows * columns} * {height} + y) * {width} + z : 0;
    float own[VECTOR];
    load<1, true>(own, t.input + pixel * {channels} + column);
    count += {in_padding if self.mode == "mean_with_pads" else "is_real"};
    if (is_real) EACH(i, VECTOR) x[i] = {"larger(x[i], own[i])" if is_max else "x[i] + own[i]"};
  }}
  if (!count) *t.flag = 1;
  {"" if is_max else "EACH(i, VECTOR) x[i] /= count;"}"""
        return _for_each_vector(signature, images * rows * columns, channels, work)
