"""Resizes and pads. Along an axis, a table says which places of the input each place blends.

A thread takes one vector of the output, in the order in which that is stored.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from collage.gpu.codegen.operands import Shape, View, is_packet, kernel, stores, vector_for
from collage.gpu.codegen.program import literal
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div

_THREADS = 128


@dataclass(frozen=True)
class Resample:
    """It reads `places<axis>` and `shares<axis>`, as [place][tap]. A place of -1 is left out."""

    shape: Shape  # of the output
    source: View
    output: View
    taps: Mapping[int, int]  # by axis
    fill: float = 0.0  # where all are left out

    def recipe(self, signature: Signature) -> Recipe:
        order = sorted(
            range(len(self.shape)), key=lambda a: (self.shape[a] > 1, -self.output.strides[a])
        )
        shape, source = tuple(self.shape[axis] for axis in order), self.source.permuted(order)
        vector = 1 if order[-1] in self.taps else vector_for(shape[-1], signature)
        rows, lanes = math.prod(shape[:-1]), shape[-1] // vector
        loops, terms = [], [str(source.offset)]
        for position, (axis, stride) in enumerate(zip(order, source.strides, strict=True)):
            place = f"row / {math.prod(shape[position + 1 : -1])} % {shape[position]}"
            place = "column" if axis == order[-1] else place
            if taps := self.taps.get(axis):
                loops += [
                    f"EACH(tap{axis}, {taps})",
                    f"if (const int entry{axis} = {place} * {taps} + tap{axis},",
                    f"place{axis} = t.places{axis}[entry{axis}]; place{axis} >= 0)",
                ]
            terms.append(f"{f'place{axis}' if taps else place} * {stride}")
        share = " * ".join(f"t.shares{axis}[entry{axis}]" for axis in self.taps)
        form = f"{source.strides[-1]}, {int(is_packet(source, vector))}"
        body = f"""KERNEL({_THREADS}, 1) {{
  const unsigned thread = blockIdx.x * {_THREADS} + threadIdx.x;
  const int row = thread / {lanes}, column = thread % {lanes} * {vector};
  await_inputs();
  if (row >= {rows}) return;
  float x[{vector}], own[{vector}];
  bool is_empty = true;
  EACH(i, {vector}) x[i] = {literal(self.fill)};
  {" ".join(loops)} {{
    load<{form}>(own, t.input + ({" + ".join(terms)}));
    const float share = {share or 1};
    EACH(i, {vector}) x[i] = is_empty ? share * own[i] : fmaf(share, own[i], x[i]);
    is_empty = false;
  }}
  {stores("x", shape, self.output.permuted(order), vector, signature)}
}}"""
        return kernel(signature, body, ceil_div(rows * lanes, _THREADS), _THREADS)
