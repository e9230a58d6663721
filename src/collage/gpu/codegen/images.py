"""Kernels that write channels-last images, with a thread for each vector of a pixel."""

import math
from dataclasses import dataclass

from collage.gpu.codegen.operands import Shape, View, kernel, row_start, stores, vector_for
from collage.gpu.codegen.program import Epilogue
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


def _for_each_vector(
    signature: Signature, pixels: int, channels: int, work: str, head: str = ""
) -> Recipe:
    """`work` fills `x` for the pixel `row`, from the channel `column` on."""
    vector = vector_for(channels, signature)
    lanes = channels // vector
    body = f"""{head}constexpr int VECTOR = {vector};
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
        start = row_start(
            (images, *extent, own), self.source.permuted((0, *range(2, len(self.shape)), 1))
        )
        element = f"converted<float>(t.input[{start} + (column + i) * {self.source.strides[1]}])"
        work = f"EACH(i, VECTOR) x[i] = column + i < {own} ? {element} : 0;"
        return _for_each_vector(signature, images * math.prod(extent), self.channels, work)


def _for_each_tap(shape: Shape, extent: Pair, w: Window, work: str) -> str:
    """`work` sees the input's vector `own` at the pixel `y`, `z`, if that `is_real`."""
    (_, channels, height, width), (rows, columns) = shape, extent
    return f"""const int top = row / {columns} % {rows} * {w.strides[0]} - {w.before[0]};
  const int left = row % {columns} * {w.strides[1]} - {w.before[1]};
  _Pragma("unroll 9") for (int tap = 0; tap < {math.prod(w.taps)}; ++tap) {{
    const int y = top + tap / {w.taps[1]} * {w.dilations[0]};
    const int z = left + tap % {w.taps[1]} * {w.dilations[1]};
    const bool is_real = unsigned(y) < {height} && unsigned(z) < {width};
    const int pixel = is_real ? (row / {rows * columns} * {height} + y) * {width} + z : 0;
    float own[VECTOR];
    load<1, true>(own, t.input + pixel * {channels} + column);
    {work}
  }}"""


@dataclass(frozen=True)
class Pool:
    mode: str  # "max", "mean" or "mean_with_pads"
    shape: Shape  # of the input, channels first
    extent: Pair  # of the output
    window: Window

    def recipe(self, signature: Signature) -> Recipe:
        (images, channels, height, width), after = self.shape, self.window.after
        is_max = self.mode == "max"
        in_padding = f"y < {height + after[0]} && z < {width + after[1]}"
        tap = f"""count += {in_padding if self.mode == "mean_with_pads" else "is_real"};
    if (is_real) EACH(i, VECTOR) x[i] = {"larger(x[i], own[i])" if is_max else "x[i] + own[i]"};"""
        work = f"""EACH(i, VECTOR) x[i] = {"-INFINITE" if is_max else 0};
  int count = 0;
  {_for_each_tap(self.shape, self.extent, self.window, tap)}
  if (!count) *t.flag = 1;
  {"" if is_max else "EACH(i, VECTOR) x[i] /= count;"}"""
        return _for_each_vector(signature, images * math.prod(self.extent), channels, work)


@dataclass(frozen=True)
class Depthwise:
    """Its weights are floats, as [tap][channel]."""

    shape: Shape  # of the input, channels first
    extent: Pair
    window: Window
    epilogue: Epilogue

    def recipe(self, signature: Signature) -> Recipe:
        images, channels, *_ = self.shape
        tap = f"""float weights[VECTOR];
    load<1, true>(weights, t.weights + tap * {channels} + column);
    if (is_real) EACH(i, VECTOR) x[i] = fmaf(own[i], weights[i], x[i]);"""
        work = f"""Epilogue epilogue;
  epilogue.fetch(t, row, column);
  EACH(i, VECTOR) x[i] = 0;
  {_for_each_tap(self.shape, self.extent, self.window, tap)}
  epilogue.apply(x);"""
        head = self.epilogue.source(vector_for(channels, signature), signature, is_coarse=False)
        return _for_each_vector(signature, images * math.prod(self.extent), channels, work, head)
