"""Picks slices of a table by their indices. An index out of range declines the call."""

from dataclasses import dataclass

from collage.gpu.codegen.operands import View, kernel, register_type, stores, vector_for
from collage.gpu.recipe import Recipe, Signature
from collage.kernels.sizes import ceil_div

_THREADS = 128


@dataclass(frozen=True)
class Gather:
    """The table is [outer][entries][inner], and the result [outer][picks][inner]."""

    outer: int
    entries: int
    inner: int
    picks: int

    def recipe(self, signature: Signature) -> Recipe:
        vector, rows = vector_for(self.inner, signature), self.outer * self.picks
        lanes, output = self.inner // vector, View("output", (self.inner, 1))
        body = f"""KERNEL({_THREADS}, 1) {{
  const unsigned thread = blockIdx.x * {_THREADS} + threadIdx.x;
  const int row = thread / {lanes}, column = thread % {lanes} * {vector};
  await_inputs();
  if (row >= {rows}) return;
  long long index = t.indices[row % {self.picks}];
  if (index < 0) index += {self.entries};
  if (index < 0 || index >= {self.entries}) *t.flag = 1, index = 0;
  {register_type(signature)} x[{vector}];
  load<1, true>(x, t.table + (row / {self.picks} * {self.entries} + index) * {self.inner} + column);
  {stores("x", (rows, self.inner), output, vector, signature)}
}}"""
        return kernel(signature, body, ceil_div(rows * lanes, _THREADS), _THREADS)
