"""Reads a convolution's attributes as one window for each spatial axis."""

from collections.abc import Sequence
from typing import Any

from collage.graph.graph import Node
from collage.kernels.codegen.window import Window
from collage.kernels.family import need


def windows_of(node: Node, kernel: Sequence[int]) -> list[Window]:
    attributes, data = node.attributes, node.inputs[0]
    rank, transposed = len(kernel), node.op == "ConvTranspose"
    auto_pad = attributes.get("auto_pad", "NOTSET")
    proven = data.dims[2:] if data and data.dims else (None,) * rank
    need("output_shape" not in attributes, "it states its output's shape")
    need(list(attributes.get("kernel_shape", kernel)) == list(kernel), "its weights do not fit")

    def listed(name: str, default: int, count: int = rank) -> Any:
        return attributes.get(name) or [default] * count

    windows = []
    for axis, (taps, size) in enumerate(zip(kernel, proven, strict=True)):
        stride, dilation = listed("strides", 1)[axis], listed("dilations", 1)[axis]
        before, after = listed("pads", 0, 2 * rank)[axis::rank] if auto_pad == "NOTSET" else (0, 0)
        extent, live = (taps - 1) * dilation + 1, tuple(range(taps))
        if auto_pad.startswith("SAME"):
            need(not transposed and dilation == 1, "its padding has a rare form")
            if stride > 1 and not isinstance(size, int):
                windows.append(Window(taps, stride, 1, (0, 0), False, live, auto_pad=auto_pad))
                continue
            padding = max(0, extent - 1 - ((size - 1) % stride if isinstance(size, int) else 0))
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        need(not transposed or dilation == 1, "it is both transposed and dilated")
        if isinstance(size, int) and not transposed and size < extent:
            starts = range(-before, size + after - extent + 1, stride)
            live = (
                tuple(t for t in live if any(0 <= s + t * dilation < size for s in starts)) or live
            )
        after -= listed("output_padding", 0)[axis]
        is_bound = len(live) < taps or (auto_pad.startswith("SAME") and stride > 1)
        only = size if is_bound and isinstance(size, int) else None
        windows.append(Window(taps, stride, dilation, (before, after), transposed, live, only))
    return windows
