"""The nodes that give a kernel its layouts, and the removal of those that undo each other.

On x86 the host keeps 2-D convolutions in the very blocks that kernels use. A kernel then goes in
between the host's reorders, and is followed by a marker: a 1x1 MaxPool, which changes nothing but
which the host blocks. So the host sees a blocked tensor, and goes on fusing.

Elsewhere the reorders are kernels too, and the host never sees a tensor in blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx
from onnx import helper

from collage.graph.graph import Value, op_of
from collage.graph.host import replace_all
from collage.graph.simplify import drop_unused, post_order
from collage.kernels.sizes import round_up

BLOCKED = "com.microsoft.nchwc"  # the domain of the host's ops on its blocked layout
CONTRIB = "com.microsoft"
OWN_REORDER = "collage/reorder/"  # starts the name of such a node

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_CODES = onnx.TensorProto.UINT8, onnx.TensorProto.INT8

Dims = Sequence[int | str | None]


class Layout(Protocol):
    """Both get a free name, and give the one under which the kernel has the laid-out value."""

    def enter(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        """Adds the nodes that lay a kernel's input out."""

    def leave(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        """Adds those that make a kernel's output plain."""


class ChannelsLast:
    """The host itself cancels transposes between quantised ops."""

    def enter(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        graph.node.append(
            helper.make_node("Transpose", [value.name], [name], perm=_TO_CHANNELS_LAST)
        )
        return name

    def leave(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        batch, channels, *pixels = _dims(value)
        _declare(graph, name, value, [batch, *pixels, channels])
        graph.node.append(
            helper.make_node("Transpose", [name], [value.name], perm=_TO_CHANNELS_FIRST)
        )
        return name


@dataclass(frozen=True)
class HostBlocks:
    block: int

    def enter(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        graph.node.append(helper.make_node("ReorderInput", [value.name], [name], domain=BLOCKED))
        return name

    def leave(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        channels = value.observed[0][1]
        # The host blocks a pool only if its channels fill the blocks.
        plain = value.name if channels % self.block else f"{name}/plain"
        _declare(graph, name, value, _dims(value, self.block))
        graph.node.append(
            helper.make_node("ReorderOutput", [name], [plain], domain=BLOCKED, channels=channels)
        )
        if plain != value.name:
            _declare(graph, plain, value, _dims(value))
            marker = helper.make_node("MaxPool", [plain], [value.name], kernel_shape=[1, 1])
            graph.node.append(marker)
        return name


@dataclass(frozen=True)
class OwnBlocks:
    """All kernels of a graph know a value's blocked form by one name."""

    block: int
    scope: str  # keeps a body's names apart from those around it
    # (whether into blocks, source, result, channels) -> the node
    reorder: Callable[[bool, str, str, int], onnx.NodeProto]

    def enter(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        name = self._declared(graph, value)
        graph.node.append(self.reorder(True, value.name, name, value.observed[0][1]))
        return name

    def leave(self, graph: onnx.GraphProto, value: Value, name: str) -> str:
        name = self._declared(graph, value)
        graph.node.append(self.reorder(False, name, value.name, value.observed[0][1]))
        return name

    def _declared(self, graph: onnx.GraphProto, value: Value) -> str:
        name = f"collage/blocks/{self.scope}/{value.name}"
        if all(info.name != name for info in graph.value_info):
            _declare(graph, name, value, _dims(value, self.block))
        return name


def _dims(image: Value, block: int = 1) -> Dims:
    batch, _, height, width = image.dims or [None] * 4
    return [batch, round_up(image.observed[0][1], block), height, width]


def _declare(graph: onnx.GraphProto, name: str, like: Value, dims: Dims) -> None:
    element = like.type.tensor_type.elem_type
    graph.value_info.append(helper.make_tensor_value_info(name, element, dims))


def is_own_reorder(name: str) -> bool:
    return name.startswith(OWN_REORDER)


def without_repeated_reorders(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """A value enters Collage's own blocks once, and not at all if a kernel has left it there."""
    makers: dict[tuple[str, ...], onnx.NodeProto] = {}
    for node in nodes:
        if tuple(node.output) not in makers or not is_own_reorder(node.name):
            makers[tuple(node.output)] = node
    return list(makers.values())


def pool_channels_last(graph: onnx.GraphProto) -> None:
    """Between quantised kernels. The host does so only if it has such a convolution of its own."""
    producers = {name: node for node in graph.node for name in node.output}
    codes = {info.name for info in graph.value_info if info.type.tensor_type.elem_type in _CODES}
    for node in (node for node in graph.node if _transposes(node, _TO_CHANNELS_LAST)):
        pool = producers.get(node.input[0])
        if not (pool and op_of(pool) == "MaxPool" and (source := producers.get(pool.input[0]))):
            continue
        if _transposes(source, _TO_CHANNELS_FIRST) and source.input[0] in codes:
            name = f"{pool.name}/{node.output[0]}"
            own = helper.make_node("NhwcMaxPool", source.input, node.output, name, domain=CONTRIB)
            own.attribute.extend(a for a in pool.attribute if a.name != "storage_order")
            node.CopyFrom(own)


def _transposes(node: onnx.NodeProto, order: Sequence[int]) -> bool:
    return op_of(node) == "Transpose" and [list(a.ints) for a in node.attribute] == [order]


def drop_idle_reorders(graph: onnx.GraphProto, block: int) -> None:
    """After the host has optimised the graph. The markers go too."""
    producers = {name: node for node in graph.node for name in node.output}
    same_as: dict[str, str] = {}
    for node in graph.node:  # The host saves them sorted.
        replace_all(node.input, (same_as.get(name, name) for name in node.input))
        source = producers.get(node.input[0]) if node.input else None
        if source is None:
            continue
        if _is_reorder(node, "Input") and _is_reorder(source, "Output"):
            same_as[node.output[0]] = source.input[0]
        elif op_of(node) == "Shape" and _keeps_shape(source, block):
            node.input[0] = source.input[0]
        elif op_of(node) == f"{BLOCKED}.MaxPool" and _changes_nothing(node):
            same_as[node.output[0]] = node.input[0]
    kept = {tuple(node.output) for node in post_order(graph.node, [v.name for v in graph.output])}
    replace_all(graph.node, (node for node in graph.node if tuple(node.output) in kept))
    drop_unused(graph)


def _keeps_shape(node: onnx.NodeProto, block: int) -> bool:
    """Whether it is a reorder of channels that fill the blocks."""
    is_reorder = _is_reorder(node, "Output") or is_own_reorder(node.name)
    return is_reorder and helper.get_node_attr_value(node, "channels") % block == 0


def _is_reorder(node: onnx.NodeProto, direction: str) -> bool:
    is_channels_last = any(a.name == "channels_last" and a.i for a in node.attribute)
    return op_of(node) == f"{BLOCKED}.Reorder{direction}" and not is_channels_last


def _changes_nothing(pool: onnx.NodeProto) -> bool:
    neutral = {"kernel_shape": 1, "strides": 1, "pads": 0}
    return all(set(a.ints) <= {neutral[a.name]} for a in pool.attribute if a.name in neutral)
