"""Constant weights as an operand that is packed at load, and the micro-kernels that fit them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Value
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.packer import MOST_WEIGHTS, Gather, Packer, along
from collage.kernels.codegen.gemm.table import fits_float16, micro_kernels
from collage.kernels.family import Packed, Unsupported, need, shape_of
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa

_AT_ONCE = 50_000  # weights that are tested. The first lot usually settles it.

# Many regions share one tensor of weights, and each would read it whole.
_findings: WeakKeyDictionary[Value, dict[object, bool]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Matrix:
    """A tensor of weights, seen as [depth][column]. Its other axes are a convolution's taps."""

    value: Value
    depth_axis: int
    column_axis: int
    zeros: NDArray[Any] | None = field(default=None, compare=False)  # of codes, for each column

    @cached_property
    def shape(self) -> tuple[int, int]:
        shape = shape_of(self.value)
        return shape[self.depth_axis], shape[self.column_axis]

    @property
    def transposed(self) -> "Matrix":
        return replace(self, depth_axis=self.column_axis, column_axis=self.depth_axis)

    def array(self) -> NDArray[Any]:
        """As [depth][column][taps...], less the zeros."""
        array = np.moveaxis(self.value.array(), (self.depth_axis, self.column_axis), (0, 1))
        if self.zeros is None:
            return array
        return np.asarray(array - self.zeros.astype(np.int16).reshape(-1, *[1] * (array.ndim - 2)))

    def passes(self, test: Callable[[NDArray[Any]], bool], *, in_parts: bool = False) -> bool:
        """Remembers what a test says of the weights, with the taps among the columns."""
        findings = _findings.setdefault(self.value, {})
        key = test, self.depth_axis, None if self.zeros is None else self.zeros.tobytes()
        if key not in findings:
            whole = self.array().reshape(self.shape[0], -1)
            step = round_up(1 + _AT_ONCE // whole.shape[1], 4) if in_parts else len(whole)
            findings[key] = all(test(whole[i : i + step]) for i in range(0, len(whole), step))
        return findings[key]

    def fits(self, micro_kernel: MicroKernel) -> bool:
        return micro_kernel.holds is None or self.passes(micro_kernel.holds, in_parts=True)

    def depths(self, positions: Any) -> NDArray[np.int64]:
        return along(self.depth_axis, len(shape_of(self.value)), positions)

    def columns(self, positions: Any) -> NDArray[np.int64]:
        return along(self.column_axis, len(shape_of(self.value)), positions)

    def packed(self, micro_kernel: MicroKernel, gather: Callable[[], Gather]) -> Packed:
        """As they are. A rung's codes come from `rungs.py`."""
        need(prod(shape_of(self.value)) < MOST_WEIGHTS, "it has 2**30 weights or more")
        packer, dtype = Packer(micro_kernel), str(self.value.dtype)
        if dtype == "float32" and self.passes(_are_halves, in_parts=True):  # as in an fp16 model
            dtype = "float16"

        def arrays() -> dict[str, NDArray[Any]]:
            own, plain = gather(), self.value.array().astype(dtype, copy=False)
            if self.zeros is None:
                return packer.arrays(plain, own)
            columns = own.columns[:, self.column_axis].clip(0, len(self.zeros) - 1)
            return packer.arrays(plain, own, self.zeros[columns])

        return Packed(packer.code(dtype), arrays)

    def panels(self, depth: int, widths: Sequence[int]) -> Gather:
        """Padded with zeros to this depth, and to panels of these numbers of columns."""
        return Gather(self.depths(range(depth)), self.columns(range(sum(widths))), widths)

    def in_panels(self, micro_kernel: MicroKernel, depth: int, widths: Sequence[int]) -> Packed:
        return self.packed(micro_kernel, lambda: self.panels(depth, widths))


def _are_halves(weights: NDArray[Any]) -> bool:
    return bool(np.isfinite(weights).all()) and fits_float16(weights)


def micro_kernel_for(
    name: str, isa: Isa, weights: Matrix | None = None, activations: str = "float32"
) -> MicroKernel:
    """The table's row. Give the `weights` if they are multiplied as they are, not transformed."""
    micro_kernel = micro_kernels(isa, activations).get(name)
    if micro_kernel is None:
        raise Unsupported(f"{isa.name} has no micro-kernel {name!r} for {activations}")
    need(is_exact(micro_kernel, weights), f"{name} is not exact for its weights")
    return micro_kernel


def is_exact(micro_kernel: MicroKernel, weights: Matrix | None) -> bool:
    return weights.fits(micro_kernel) if weights else micro_kernel.holds is None


def is_dense(weights: NDArray[Any]) -> bool:
    """Strassen and pairing give each column a share of a whole row's rounding error.

    That would spoil one that reads only a few depths, such as a quiet band of a filter bank.
    """
    sizes = np.abs(weights)
    means = sizes.mean(axis=0)
    return bool(means.max() < 1e30 and (sizes >= means / 8).sum(axis=0).min() * 4 >= len(sizes))
