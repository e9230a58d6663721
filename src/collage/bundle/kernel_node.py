"""A kernel's call as a node of the custom op, between the nodes that give it its layouts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from collage.backends.backend import Backends, KernelBackend
from collage.bundle.layouts import OWN_REORDER, ChannelsLast, HostBlocks, Layout, OwnBlocks
from collage.bundle.plain_path import add_plain_path
from collage.files import digest
from collage.graph.extract import described
from collage.graph.region import Region
from collage.graph.weights import WeightFile
from collage.kernels.family import Constant, Packed
from collage.kernels.library import Library
from collage.plan.candidate import Candidate


class Constants:
    """The kernels' constant inputs. Each is stored once, and named after its contents."""

    def __init__(self, path: Path) -> None:
        self._file = WeightFile(path)
        self.tensors: dict[str, onnx.TensorProto] = {}
        self._by_contents: dict[str, onnx.TensorProto] = {}

    def add(self, array: NDArray[Any]) -> str:
        return self._tensor(array, may_add=True)

    def twin(self, array: NDArray[Any]) -> onnx.TensorProto | None:
        """A tensor of these numbers, if they are stored. A packer may store floats as halves."""
        if array.dtype == np.float32 and _are_halves(array.flat[:64]) and _are_halves(array):
            return self.twin(array.astype(np.float16)) or self.tensors.get(self._tensor(array))
        return self.tensors.get(self._tensor(array))

    def holding(self, array: NDArray[Any]) -> onnx.TensorProto:
        return self.twin(array) or self.tensors[self.add(array)]

    def _tensor(self, array: NDArray[Any], *, may_add: bool = False) -> str:
        """Its name. Large ones that differ only in their shapes share their bytes."""
        array = np.asarray(array, order="C")
        contents = digest(array.dtype, hashlib.sha256(array.ravel().data).digest())
        name, same = f"collage/{digest(contents, array.shape)}", self._by_contents.get(contents)
        if name not in self.tensors and same and same.external_data:
            self.tensors[name] = own = onnx.TensorProto()
            own.CopyFrom(same)
            own.name, own.dims[:] = name, array.shape
        elif name not in self.tensors and may_add:
            self.tensors[name] = self._by_contents[contents] = self._file.add(name, array)
        return name


def _are_halves(floats: NDArray[Any]) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(floats.astype(np.float16), floats)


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
    packings: list[int] = []  # rows of `Packing` in node.c
    prefix, isa = kernel_name(region), backend.target.instructions

    def reorder(to_blocks: bool, source: str, result: str, channels: int) -> onnx.NodeProto:
        position = positions[call.reorders[0 if to_blocks else 1]]
        operands = [source, constants.add(np.array(channels))]
        node = _node(library, f"{OWN_REORDER}{result}", position, operands, [result])
        node.attribute.append(helper.make_attribute("channels", channels))
        return node

    own_blocks = OwnBlocks(isa.lanes, region.graph.sha256[:8], reorder)
    blocks = own_blocks if call.reorders else HostBlocks(isa.block)
    layouts: dict[str, Layout] = dict.fromkeys(call.channels_last, ChannelsLast())
    layouts |= dict.fromkeys(call.blocked, blocks)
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
        elif name in layouts:
            inputs.append(layouts[name].enter(graph, operand, f"{prefix}/{name}"))
        else:
            inputs.append(operand.name)
    outputs = [
        layouts[name].leave(graph, value, f"{prefix}/{name}") if name in layouts else value.name
        for name, value in call.outputs.items()
    ]
    node = _node(library, prefix, positions[call.code], inputs, outputs, packings)
    node.input.extend(to_pack)
    if linked.has_plain_paths:
        add_plain_path(node, call.rewritten or region, call, blocks.block, constants.holding)
    graph.node.append(node)
    # Without the type of a custom op's output, the host loses the fusions behind it.
    returned = {value.name for value in graph.output}
    graph.value_info.extend(described(v) for v in call.outputs.values() if v.name not in returned)


def _node(
    library: Library,
    name: str,
    position: int,
    inputs: Sequence[str],
    outputs: Sequence[str],
    packings: Sequence[int] = (),
) -> onnx.NodeProto:
    node = helper.make_node("Kernel", inputs, outputs, name, domain=library.domain)
    node.attribute.extend(
        [
            helper.make_attribute("kernel", position),
            helper.make_attribute("inputs", len(inputs)),
            helper.make_attribute("packings", packings, attr_type=onnx.AttributeProto.INTS),
        ]
    )
    return node
