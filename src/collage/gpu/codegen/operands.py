"""How a kernel reads and writes its tensors. It sees each as rows, and takes vectors of columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from collage.gpu.recipe import Recipe, Signature, Source

Shape = tuple[int, ...]

C_TYPES = {
    "bfloat16": "bfloat16",
    "bool": "boolean",
    "float16": "half",
    "float32": "float",
    "int32": "int",
    "int64": "long long",
}


@dataclass(frozen=True)
class View:
    """An operand's strides along the axes that a kernel goes through, in elements."""

    name: str
    strides: tuple[int, ...]
    offset: int = 0

    def permuted(self, order: Sequence[int]) -> "View":
        return replace(self, strides=tuple(self.strides[axis] for axis in order))


def merged(shape: Shape, views: Sequence[View]) -> tuple[Shape, list[View]]:
    """With as few axes as say the same, and at least one."""
    sizes, axes = [1], [[0] * len(views)]
    for axis, size in enumerate(shape):
        strides = [view.strides[axis] for view in views]
        if size > 1:
            if sizes[-1] == 1 or axes[-1] == [stride * size for stride in strides]:
                size, _ = size * sizes.pop(), axes.pop()
            sizes.append(size)
            axes.append(strides)
    own = zip(views, zip(*axes, strict=True), strict=True)
    return tuple(sizes), [replace(view, strides=strides) for view, strides in own]


def row_start(shape: Shape, view: View) -> str:
    """Where the row of the variable `row` starts."""
    sizes, (own,) = merged(shape[:-1], [view])
    terms = [str(view.offset)]
    for axis, stride in enumerate(own.strides):
        position = f"unsigned(row) / {math.prod(sizes[axis + 1 :])}" + f" % {sizes[axis]}" * (
            axis > 0
        )
        terms += [f"int({position}) * {stride}"] * bool(stride)
    return " + ".join(terms)


def is_packet(view: View, vector: int) -> bool:
    *outer, last = view.strides
    return last == 1 and not any(stride % vector for stride in (*outer, view.offset))


def access(verb: str, array: str, shape: Shape, view: View, vector: int) -> str:
    """A load or a store of one vector, at the variables `row` and `column`."""
    stride = view.strides[-1]
    address = f"t.{view.name} + ({row_start(shape, view)} + column * {stride})"
    return f"{verb}<{stride}, {int(is_packet(view, vector))}>({array}, {address});"


def stores(array: str, shape: Shape, view: View, vector: int, signature: Signature) -> str:
    copies = (replace(view, name=name) for name in signature.copies(view.name))
    return " ".join(access("store", array, shape, own, vector) for own in copies)


def vector_for(columns: int, signature: Signature) -> int:
    """As many elements as make 16 bytes of a half, if the kernel has one."""
    dtypes = {*signature.inputs.values(), *(t for own in signature.outputs.values() for t in own)}
    return math.gcd(columns, 8 if dtypes & {"float16", "bfloat16"} else 4)


def register_type(signature: Signature) -> str:
    """Whole numbers are only ever moved, and must not pass through floats."""
    written = {dtype for dtypes in signature.outputs.values() for dtype in dtypes}
    return "long long" if written & {"int32", "int64"} else "float"


def constants(numbers: Mapping[str, int]) -> str:
    return "".join(f"constexpr int {name} = {int(value)};\n" for name, value in numbers.items())


def kernel(
    signature: Signature,
    body: str,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    head: str = "",
) -> Recipe:
    fields = [f"const {C_TYPES[dtype]}* {name};" for name, dtype in signature.inputs.items()]
    for output in signature.outputs:
        fields += [f"{C_TYPES[dtype]}* {name};" for name, dtype in signature.copies(output).items()]
    tensors = f"struct Tensors {{ {' '.join(fields)} boolean* flag; }};"
    text = f'{head}#include "common.cuh"\n{tensors}\n{body}'
    config = {"blocks": blocks, "threads": threads, "shared_bytes": shared_bytes}
    return Recipe("kernel", config, Source("nvrtc", text))
