"""Follows open sizes through the ops where ONNX's inference loses them.

Two sizes of one name are equal in every call. Broadcasting several gives a size that is named after
the set of them, as their order and any repeats make no difference.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from math import prod

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from collage.files import digest
from collage.graph.graph import op_of

Size = int | str | None
Dims = Sequence[Size]

_BROADCASTING = frozenset(
    {"Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum", "Where"}
    | {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Xor"}
)


class OpenSizes:
    def __init__(self) -> None:
        self._sets: dict[str, frozenset[str]] = {}

    def dims(
        self, node: onnx.NodeProto, shapes: Sequence[Dims | None], lists: Sequence[Dims | None]
    ) -> Dims | None:
        """Of its output, from each input's shape and, for a list of sizes, its contents."""
        op, known = op_of(node), [shape for shape in shapes if shape is not None]
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        match op, shapes, lists:
            case _ if op in _BROADCASTING and len(known) == len(shapes):
                return self._broadcast(known)
            case "MatMul", [[*left, rows, _], [*right, _, columns]], _:
                return [*self._broadcast([left, right]), rows, columns]
            case "Expand", [[*dims], _], [_, [*wanted]]:
                return self._broadcast([dims, wanted])
            case "Reshape", [[*dims], _], [_, [*wanted]]:
                return self._reshaped(dims, wanted, bool(attributes.get("allowzero")))
            case "ConstantOfShape", _, [[*wanted]]:
                return wanted
            case "Range", _, [[0], [str(end)], [1]]:
                return [end]
            case "Slice", [[*dims], *_], [_, _, _, [*axes], *_] if are_numbers(axes):
                return [None if {i, i - len(dims)} & {*axes} else n for i, n in enumerate(dims)]
            case "Resize", _, [_, _, _, [*wanted]] if _is_stretched(attributes):
                return wanted
            case "Conv", [[_, _, *pixels], [_, _, *taps], *_], _ if len(pixels) == len(taps):
                kept = (n if _keeps(attributes, taps, i) else None for i, n in enumerate(pixels))
                return [None, None, *kept]
        return None

    def _members(self, size: Size) -> frozenset[str]:
        return self._sets.get(size, frozenset([size])) if isinstance(size, str) else frozenset()

    def _broadcast(self, shapes: Sequence[Dims]) -> list[Size]:
        axes = zip_longest(*map(reversed, shapes), fillvalue=1)
        return [self._joint({*sizes} - {1}) for sizes in axes][::-1]

    def _joint(self, sizes: set[Size]) -> Size:
        if numbers := [size for size in sizes if isinstance(size, int)]:
            return numbers[0]
        if len(sizes) <= 1 or None in sizes:
            return None if None in sizes else next(iter(sizes), 1)
        members = frozenset[str]().union(*map(self._members, sizes))
        self._sets[name := digest(sorted(members))] = members
        return name

    def _reshaped(self, dims: Dims, wanted: Dims, allows_zero: bool) -> Dims:
        """A wanted size that is 0 in some call then stands for the size that the axis has."""

        def size_of(axis: int) -> Size:
            size = wanted[axis]
            if allows_zero or axis >= len(dims):
                return size
            if isinstance(size, str):
                return size if self._members(size) <= self._members(dims[axis]) else None
            return size or dims[axis]

        result = [size_of(axis) for axis in range(len(wanted))]
        return [_quotient(dims, result) if size == -1 else size for size in result]


def _quotient(dims: Dims, result: Dims) -> Size:
    """The size that a Reshape works out for the -1 among the others."""
    names, taken = (Counter(s for s in own if not isinstance(s, int)) for own in (dims, result))
    whole, part = (prod(s for s in own if isinstance(s, int) and s >= 0) for own in (dims, result))
    if None in names or taken - names or not part or whole % part:
        return None
    match list((names - taken).elements()):
        case []:
            return whole // part
        case [name] if whole == part:
            return name
    return None


def are_numbers(sizes: ArrayLike | Dims) -> bool:
    return not any(isinstance(size, str) for size in np.array(sizes, object).flat)


def _is_stretched(attributes: dict[str, object]) -> bool:
    policy = attributes.get("keep_aspect_ratio_policy", b"stretch")
    return policy == b"stretch" and "axes" not in attributes


def _keeps(attributes: dict[str, Sequence[int]], taps: Dims, axis: int) -> bool:
    stride, dilation = (attributes.get(n, [1] * len(taps))[axis] for n in ("strides", "dilations"))
    mode, count = attributes.get("auto_pad", b"NOTSET"), taps[axis]
    padding = sum(attributes.get("pads", ())[axis :: len(taps)]) if mode == b"NOTSET" else 0
    is_same = mode in (b"SAME_LOWER", b"SAME_UPPER")
    return stride == 1 and isinstance(count, int) and (is_same or padding == dilation * (count - 1))
