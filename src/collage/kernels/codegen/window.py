"""How a filter slides along one spatial axis."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.indices import Expr, divide, divide_up, equal, most, remainder


@dataclass(frozen=True)
class Window:
    """An axis as the model states it."""

    taps: int
    stride: int
    dilation: int
    pads: tuple[int, int]  # a transposed convolution's output padding is taken off the second
    transposed: bool
    # The taps that ever meet the input, where the axis is short and its size is proven.
    live: tuple[int, ...]
    size: int | None = None  # the input's, if the pads or the live taps hold for no other
    auto_pad: str = ""  # stands in for the pads where they follow each call's size

    def before(self, size: Expr) -> Expr:
        """The padding in front of an input of this size."""
        if not self.auto_pad:
            return self.pads[0]
        padding = most(0, self.taps - 1 - remainder(size - 1, self.stride))
        return divide(padding + int(self.auto_pad == "SAME_LOWER"), 2)

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def most_pads(self) -> tuple[int, int]:
        return (self.taps // 2,) * 2 if self.auto_pad else self.pads

    def output_size(self, size: Expr) -> Expr:
        if self.auto_pad:
            return divide_up(size, self.stride)
        if self.transposed:
            return (size - 1) * self.stride + self.extent - sum(self.pads)
        return divide(size + sum(self.pads) - self.extent + self.stride, self.stride)

    @property
    def taps_a_phase(self) -> int:
        return -(-self.taps // self.stride)


def output_sizes(b: Builder, windows: Iterable[Window], sizes: Sequence[Expr]) -> list[Expr]:
    """Declines an input that the windows do not fit, or were not worked out for."""
    pairs = list(zip(windows, sizes, strict=True))
    outputs = [b.let(window.output_size(size)) for window, size in pairs]
    b.require(*(size > 0 for size in (*sizes, *outputs)))
    b.require(*(equal(size, window.size) for window, size in pairs if window.size is not None))
    return outputs
