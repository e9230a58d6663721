"""Sets the flag where floats hold NaN or huge values, on which libraries part from the host."""

import math
from dataclasses import dataclass

from collage.gpu.codegen.operands import kernel
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div
from collage.runtime.guard import HUGE

_THREADS = 256


@dataclass(frozen=True)
class Watch:
    size: int
    may_be_mask: bool  # with values down to minus infinity

    def recipe(self, signature: Signature) -> Recipe:
        vector = math.gcd(self.size, 8)
        magnitude = "x[i]" if self.may_be_mask else "fabsf(x[i])"
        body = f"""KERNEL({_THREADS}, 1) {{
  const int first = (blockIdx.x * {_THREADS} + threadIdx.x) * {vector};
  await_inputs();
  float x[{vector}];
  load<1, true>(x, t.input + least(first, {self.size - vector}));
  EACH(i, {vector}) if (!({magnitude} < {HUGE!r}f)) *t.flag = 1;
}}"""
        return kernel(signature, body, ceil_div(self.size, vector * _THREADS), _THREADS)
