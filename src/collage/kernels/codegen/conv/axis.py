"""One spatial axis of a convolution, and how it is cut into Winograd tiles.

Every form becomes a plain stride-1 filter of a few taps. The pieces of a long filter and the
phases of a stride are read as more input channels, each at its own offset. The phases of a
transposed convolution are written as more output channels, so no zero is multiplied. A dilation
makes that many interleaved tiles.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from collage.kernels.codegen.conv.winograd import Winograd
from collage.kernels.codegen.indices import Expr, divide_up
from collage.kernels.codegen.window import Window


@dataclass(frozen=True)
class Axis:
    """A window with its tiling. F(1, 1) multiplies every tap directly."""

    window: Window
    transform: Winograd

    @property
    def step(self) -> int:
        """The input's advance for each output."""
        return 1 if self.window.transposed else self.window.stride

    @property
    def phases(self) -> int:
        """The outputs that are written for each one that is computed along the axis."""
        return self.window.stride if self.window.transposed else 1

    @property
    def interleaved(self) -> int:
        """The tiles in a unit, which is the shortest gapless run of outputs."""
        return self.window.dilation if self.transform.size > 1 else 1

    @property
    def unit(self) -> int:
        return self.transform.outputs * self.interleaved

    @property
    def spacing(self) -> int:
        """Between the inputs of a tile."""
        return self.step * self.interleaved

    def padding(self, size: Expr) -> Expr:
        window = self.window
        if window.transposed:
            return window.taps_a_phase - 1 - window.pads[0] // window.stride
        return window.before(size)

    @property
    def cropped(self) -> int:
        """The first phases that fall in front of the output."""
        return self.window.pads[0] % self.phases

    @cached_property
    def first_taps(self) -> list[int]:
        """The first tap of each piece of the filter."""
        window, length = self.window, self.transform.taps
        if window.transposed:
            return list(range(0, window.taps_a_phase, length))
        if length == 1:
            return list(window.live)
        return [tap for tap in range(window.taps) if tap // self.step % length == 0]

    @property
    def offsets(self) -> list[int]:
        return [tap * self.window.dilation for tap in self.first_taps]

    @property
    def source_taps(self) -> tuple[list[int], list[int], list[int]]:
        """The model's tap is the sum of one number for the phase, the piece and the position."""
        window, positions = self.window, range(self.transform.taps)
        if not window.transposed:
            return [0], self.first_taps, [position * self.step for position in positions]
        pieces = [window.stride * (window.taps_a_phase - 1 - first) for first in self.first_taps]
        return list(range(self.phases)), pieces, [-window.stride * p for p in positions]

    @property
    def read_taps(self) -> list[int]:
        """The model's taps that are multiplied."""
        return sorted(set(map(sum, product(*self.source_taps))) & set(range(self.window.taps)))

    def units(self, output_size: Expr) -> Expr:
        return divide_up(output_size + self.cropped, self.unit * self.phases)

    def span(self, units: Expr) -> Expr:
        """The inputs that a run of units reads."""
        extent = (self.transform.taps - 1) * self.spacing + max(self.offsets)
        return (units * self.unit - 1) * self.step + extent + 1
