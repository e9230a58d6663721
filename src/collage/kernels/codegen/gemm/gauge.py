"""Finds the steps that keep floats within a micro-kernel's limits, in each call."""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.scaling import LEAST_STEP, Limits
from collage.kernels.codegen.indices import Expr, negated
from collage.kernels.codegen.tir import tirx
from collage.kernels.codegen.vector import (
    across,
    across_each,
    bits_of,
    from_bits,
    larger,
    shuffle,
    splat,
    square_at,
    sum_of_squares,
    unary,
)

_LARGEST_STEP = 1e30


class Gauge:
    """It is shown vectors, and has each lane's peak and squares.

    Combining the lanes and dividing take long, so they are done for a vector of rows at once.
    """

    def __init__(self, b: Builder, limits: Limits) -> None:
        self.b, self.limits, self.needs_runs = b, limits, limits.half_run_norm < inf
        names = ["peak", *["norm"] * (limits.norm < inf), *["half_run_norm"] * self.needs_runs]
        self.sizes = {name: b.variable(splat(b, 0.0)) for name in names}
        self.kept = {name: b.allocate("float32", b.lanes**2) for name in names}
        self.combine = {"peak": self._larger, "norm": tirx.Add, "half_run_norm": self._larger}

    def add(self, vectors: Sequence[Expr]) -> None:
        """Under a limit on half runs, they are one run."""
        b, squares = self.b, sum_of_squares(self.b, vectors)
        peak = reduce(self._larger, (unary(b, "fabs", x) for x in vectors))
        own = {"peak": peak, "norm": squares}
        for bit in (bit for bit in (1, 4, 8) if bit < b.lanes and self.needs_runs):
            squares = b.let(squares + shuffle(b, [squares], [i ^ bit for i in range(b.lanes)]))
        own["half_run_norm"] = squares
        for name, size in self.sizes.items():
            size.set(self.combine[name](own[name], size.get()))

    def end_row(self, lane: Expr) -> None:
        for name, size in self.sizes.items():
            (self.kept[name] + lane * self.b.lanes).store(size.get())
            size.set(splat(self.b, 0.0))

    def steps_of_rows(self) -> Expr:
        """Once a row has ended in every lane."""
        kept = {name: square_at(self.b, start) for name, start in self.kept.items()}
        return self._steps({n: across_each(self.b, x, self.combine[n]) for n, x in kept.items()})

    def steps_of_lanes(self) -> Expr:
        return self._steps({name: size.get() for name, size in self.sizes.items()})

    def step_of_all(self) -> Expr:
        """In every lane."""
        return self._steps(
            {n: across(self.b, x.get(), self.combine[n]) for n, x in self.sizes.items()}
        )

    def _larger(self, x: Expr, y: Expr) -> Expr:
        """As bits, magnitudes order NaN above all."""
        return from_bits(self.b, tirx.Max(bits_of(self.b, x), bits_of(self.b, y)))

    def _steps(self, sizes: dict[str, Expr]) -> Expr:
        """Declines what is not finite, and a norm that overflows."""
        # The peak comes last, so that a NaN in it stays.
        b, limits = self.b, {name: getattr(self.limits, name) for name in reversed(sizes)}
        needs = (
            (sizes[name] if name == "peak" else unary(b, "sqrt", sizes[name])) * splat(b, 1 / limit)
            for name, limit in limits.items()
            if limit < inf
        )
        steps = reduce(partial(larger, b), needs, LEAST_STEP)
        b.require(negated(b.any_lane(negated(steps < splat(b, _LARGEST_STEP)))))
        return steps
