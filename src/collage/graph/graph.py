"""The prepared model: immutable nodes and values, in an order in which they can run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from collage.files import digest
from collage.graph.custom_ops import custom_ops_in
from collage.graph.weights import read_tensor
from collage.plan.accuracy import Channels
from collage.plan.candidate import Candidate
from collage.plan.plan import Plan, Shape
from collage.runtime.manifest import Argument

_RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: onnx.TypeProto = field(repr=False)  # proven: it holds for every input
    observed: tuple[Shape, ...] = ()  # the shape in each sample; for pricing and tuning only
    tensor: onnx.TensorProto | None = field(default=None, repr=False)  # of a constant
    folder: Path = field(default=Path(), repr=False)  # where a large constant's data lies

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """None for what is not a tensor, such as a sequence."""
        element = self.type.tensor_type.elem_type
        return onnx.helper.tensor_dtype_to_np_dtype(element) if element else None

    @cached_property
    def dims(self) -> tuple[int | str | None, ...] | None:
        """The proven shape, with a name or None for each open size; None if the rank is open."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        return tuple(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
            for dim in self.type.tensor_type.shape.dim
        )

    @cached_property
    def static_shape(self) -> Shape | None:
        sizes = tuple(size for size in self.dims or () if isinstance(size, int) and size >= 0)
        return sizes if sizes == self.dims else None

    @property
    def shape(self) -> Shape | None:
        """The shape in the first sample. Other inputs may give another."""
        return self.observed[0] if self.observed else None

    @property
    def is_constant(self) -> bool:
        return self.tensor is not None

    def array(self) -> NDArray[Any]:
        """A constant's contents."""
        if self.tensor is None:
            raise ValueError(f"{self.name!r} is not a constant")
        return read_tensor(self.tensor, self.folder)


@dataclass(frozen=True, eq=False)
class Node:
    index: int
    proto: onnx.NodeProto = field(repr=False)
    opset: int
    inputs: tuple[Value | None, ...]  # None where an optional one is left out
    outputs: tuple[Value, ...]
    reads: tuple[Value, ...]  # the inputs, and what the node's subgraphs capture

    @property
    def name(self) -> str:
        """The first output's name. Nodes' own names may be empty or repeated."""
        return self.outputs[0].name

    @cached_property
    def op(self) -> str:
        """The op type, behind its domain unless that is the standard one: `com.microsoft.Gelu`."""
        return op_of(self.proto)

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}
        return {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in values.items()
        }

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...] = field(repr=False)
    values: Mapping[str, Value] = field(repr=False)
    inputs: list[Argument]
    overridable: list[Argument]  # inputs with a default
    outputs: list[Argument]
    # The model without nodes and constants: opsets, metadata, declared types, inputs' defaults.
    shell: onnx.ModelProto = field(repr=False)
    folder: Path  # holds the weights; models that refer to them are written here
    sha256: str  # of the model as it was given
    folded: frozenset[str] = frozenset()  # the values that nodes computed from constants alone
    calibration: Mapping[str, Channels] = field(default_factory=dict, repr=False)  # by node
    may_rewrite: bool = False
    # The model before it was rewritten, if that changed it. It is what the host alone runs.
    source: onnx.ModelProto | None = field(default=None, repr=False)
    bodies: tuple["Body", ...] = ()  # those that kernels were found for

    def bodies_of(self, node: Node) -> list["Body"]:
        return [body for body in self.bodies if body.node == node.name]

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {value.name: node for node in self.nodes for value in node.outputs}

    @cached_property
    def readers(self) -> Mapping[str, list[int]]:
        readers: dict[str, list[int]] = {name: [] for name in self.values}
        for node in self.nodes:
            for value in node.reads:
                readers[value.name].append(node.index)
        return readers

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(output.name for output in self.outputs)

    @cached_property
    def successors(self) -> list[list[int]]:
        return [
            sorted({index for value in node.outputs for index in self.readers[value.name]})
            for node in self.nodes
        ]

    @cached_property
    def predecessors(self) -> list[list[int]]:
        producers = self.producers
        return [
            sorted({producers[value.name].index for value in node.reads if value.name in producers})
            for node in self.nodes
        ]

    @cached_property
    def signatures(self) -> list[str]:
        """For each node, all that decides its speed: no names and no weights."""
        return [
            digest(
                node.op,
                node.opset,
                sorted(_attribute_signature(attribute) for attribute in node.proto.attribute),
                [_value_signature(value) for value in (*node.inputs, *node.outputs)],
                *([candidate.key for candidate in body.placed] for body in self.bodies_of(node)),
            )
            for node in self.nodes
        ]

    @cached_property
    def fingerprint(self) -> str:
        returned = sorted(self.producers[n].index for n in self.output_names if n in self.producers)
        return digest(self.signatures, self.predecessors, returned, *custom_ops_in(self.folder))


@dataclass(frozen=True, eq=False)
class Body:
    """Of an If, a Loop or a Scan, with the kernels that may run in it."""

    node: str
    attribute: str
    graph: Graph
    placed: tuple[Candidate, ...]
    plan: Plan

    @property
    def is_lowered(self) -> bool:
        return any(candidate.rung for candidate in self.placed)


def branch_for(condition: Any) -> str:
    return "then_branch" if np.all(condition) else "else_branch"


def op_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A node and all nodes of its subgraphs."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested_nodes(inner)


def draws_numbers(node: onnx.NodeProto) -> bool:
    in_training = node.op_type == "Dropout" and any(node.input[2:])
    return node.op_type in _RANDOM_OPS or in_training


def is_random(node: onnx.NodeProto) -> bool:
    return any(map(draws_numbers, nested_nodes(node)))


def names_read(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in used + [v.name for v in graph.output] if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sources = ([producers[name] for name in names_read(n) if name in producers] for n in nodes)
    return [nodes[index] for index in TopologicalSorter(dict(enumerate(sources))).static_order()]


def _attribute_signature(attribute: onnx.AttributeProto) -> bytes:
    return bytes(attribute.SerializeToString(deterministic=True))


def _value_signature(value: Value | None) -> object:
    if value is None:
        return None
    contents = None
    if value.tensor is not None and value.dtype is not None:
        # Scalars, axes and sizes change the code; weights do not.
        size = np.prod(value.tensor.dims)
        if size <= 1 or (size <= 16 and value.dtype == np.int64):
            contents = value.array().tolist()
    return str(value.dtype), value.observed, value.static_shape, value.is_constant, contents
