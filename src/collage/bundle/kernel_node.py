"""A kernel's call as a node of the custom op, between the nodes that give it its layouts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from collage.backends.backend import Backends, KernelBackend
from collage.bundle.plain_path import BLOCKED, add_plain_path
from collage.files import digest
from collage.graph.extract import described
from collage.graph.graph import Value
from collage.graph.region import Region
from collage.graph.weights import WeightFile
from collage.kernels.family import Call, Constant, Packed
from collage.kernels.library import Library
from collage.plan.candidate import Candidate


class Constants:
    """The kernels' constant inputs. Each is stored once, and named after its contents."""

    def __init__(self, path: Path) -> None:
        self._file = WeightFile(path)
        self.tensors: dict[str, onnx.TensorProto] = {}

    def add(self, array: NDArray[Any]) -> str:
        array = np.asarray(array, order="C")
        contents = hashlib.sha256(array.ravel().data).digest()
        name = f"collage/{digest(array.dtype, array.shape, contents)}"
        if name not in self.tensors:
            self.tensors[name] = self._file.add(name, array)
        return name


def kernel_name(region: Region) -> str:
    return f"collage/{region.nodes[0].name}"


@dataclass(frozen=True)
class Linked:
    """A library, and the backends whose kernels it holds."""

    library: Library
    backends: Backends
    # Without them a declined call is an error, so a check or a timing never sees the host's work.
    has_plain_paths: bool


def add_kernel(
    graph: onnx.GraphProto, candidate: Candidate, linked: Linked, constants: Constants
) -> None:
    region, library, backend = candidate.region, linked.library, linked.backends[candidate.backend]
    assert isinstance(backend, KernelBackend)
    call = backend.call(candidate)
    positions = {code: library.positions[backend.symbol(code)] for code in call.codes}
    inputs: list[str] = []
    to_pack: list[str] = []  # The packers' inputs follow the kernel's own.
    packings: list[int] = []  # rows of `Packing` in custom_op.c
    prefix = kernel_name(region)
    for name, operand in call.inputs.items():
        if isinstance(operand, Packed):
            arrays, packer = operand.arrays(), positions[operand.packer]
            own = [constants.add(arrays[each]) for each, _ in operand.packer.signature.inputs]
            first, key = len(call.inputs) + len(to_pack), int(digest(packer, own)[:15], 16)
            packings += [len(inputs), packer, first, len(own), key, arrays["plain"].nbytes]
            to_pack += own
            inputs.append(own[0])
        elif isinstance(operand, Constant):
            inputs.append(constants.add(operand.array()))
        else:
            inputs.append(_laid_out(graph, call, name, operand, f"{prefix}/{name}"))
    is_plain = {name: name not in call.blocked | call.channels_last for name in call.outputs}
    outputs = [v.name if is_plain[n] else f"{prefix}/{n}" for n, v in call.outputs.items()]
    node = helper.make_node("Kernel", inputs + to_pack, outputs, prefix, domain=library.domain)
    node.attribute.extend(
        [
            helper.make_attribute("kernel", positions[call.code]),
            helper.make_attribute("inputs", len(inputs)),
            helper.make_attribute("packings", packings, attr_type=onnx.AttributeProto.INTS),
        ]
    )
    if linked.has_plain_paths:
        add_plain_path(node, region, call, library.block, constants.add)
    graph.node.append(node)
    for result, (name, output) in zip(outputs, call.outputs.items(), strict=True):
        # Without the type of a custom op's output, the host loses the fusions behind it.
        if all(value.name != output.name for value in graph.output):
            graph.value_info.append(described(output))
        if not is_plain[name]:
            _restore_layout(graph, result, output, library.block if name in call.blocked else 0)


def _laid_out(graph: onnx.GraphProto, call: Call, name: str, value: Value, result: str) -> str:
    if name in call.blocked:
        graph.node.append(helper.make_node("ReorderInput", [value.name], [result], domain=BLOCKED))
    elif name in call.channels_last:
        graph.node.append(helper.make_node("Transpose", [value.name], [result], perm=[0, 2, 3, 1]))
    else:
        return value.name
    return result


def _restore_layout(graph: onnx.GraphProto, result: str, output: Value, block: int) -> None:
    """From blocks of channels, or without a `block` from channels last."""
    batch, _, height, width = output.dims or [None] * 4
    channels = output.observed[0][1]

    def declare(name: str, *shape: int | str | None) -> None:
        element = output.type.tensor_type.elem_type
        graph.value_info.append(helper.make_tensor_value_info(name, element, shape))

    if not block:  # The host itself cancels transposes between quantised ops.
        declare(result, batch, height, width, channels)
        graph.node.append(helper.make_node("Transpose", [result], [output.name], perm=[0, 3, 1, 2]))
        return
    spare = -channels % block
    plain = output.name if spare else f"{result}/plain"
    declare(result, batch, channels + spare, height, width)
    graph.node.append(
        helper.make_node("ReorderOutput", [result], [plain], domain=BLOCKED, channels=channels)
    )
    if not spare:  # The host blocks a pool only if its channels fill the blocks.
        declare(plain, batch, channels, height, width)
        graph.node.append(helper.make_node("MaxPool", [plain], [output.name], kernel_shape=[1, 1]))
