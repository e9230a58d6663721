"""A region: a set of a graph's nodes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from collage.files import digest
from collage.graph.graph import Graph, Node, Value


@dataclass(frozen=True)
class Region:
    graph: Graph
    # A bitset: bit i stands for node `first + i`, and bit 0 is set. Small regions of large
    # graphs thus stay small numbers.
    first: int
    bits: int

    @staticmethod
    def of(graph: Graph, indices: Iterable[int]) -> Region:
        members = set(indices)
        first = min(members, default=0)
        return Region(graph, first, sum(1 << (index - first) for index in members))

    @staticmethod
    def whole(graph: Graph) -> Region:
        return Region(graph, 0, (1 << len(graph.nodes)) - 1)

    def __or__(self, other: Region) -> Region:
        first = min(self.first, other.first)
        bits = self.bits << (self.first - first) | other.bits << (other.first - first)
        return Region(self.graph, first, bits)

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __str__(self) -> str:
        if len(self) == 1:
            return f"{self.nodes[0].op} {self.nodes[0].name!r}"
        return f"{len(self)} nodes from {self.nodes[0].name!r} to {self.nodes[-1].name!r}"

    @cached_property
    def indices(self) -> tuple[int, ...]:
        # Scanned in C, since a few nodes may lie thousands apart.
        ones = re.finditer("1", f"{self.bits:b}"[::-1])
        return tuple(self.first + one.start() for one in ones)

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self.indices)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self.graph.nodes[index] for index in self.indices)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        """All values from outside, constants too, in order of first use."""
        made = {value for node in self.nodes for value in node.outputs}
        return tuple(dict.fromkeys(v for node in self.nodes for v in node.reads if v not in made))

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(value for value in self.reads if not value.is_constant)

    @cached_property
    def outputs(self) -> tuple[Value, ...]:
        """The values that are used outside."""
        graph = self.graph
        return tuple(
            value
            for node in self.nodes
            for value in node.outputs
            if value.name in graph.output_names
            or not self.members.issuperset(graph.readers[value.name])
        )

    @property
    def exits(self) -> frozenset[int]:
        """The nodes whose output is used outside."""
        return frozenset(self.graph.producers[value.name].index for value in self.outputs)

    @property
    def has_taps(self) -> bool:
        """Whether an exit also feeds a node inside."""
        return any(not self.members.isdisjoint(self.graph.successors[i]) for i in self.exits)

    @property
    def depth(self) -> int:
        """The number of nodes on the longest path."""
        depths: dict[int, int] = {}
        for index in self.indices:
            before = (depths.get(other, 0) for other in self.graph.predecessors[index])
            depths[index] = 1 + max(before, default=0)
        return max(depths.values(), default=0)

    @cached_property
    def is_convex(self) -> bool:
        """Whether no path leaves the region and comes back, so that it can run as one call."""
        # Either direction finds such a path. Take the one that avoids a wide fan.
        edges = min(
            self.graph.successors,
            self.graph.predecessors,
            key=lambda edges: sum(len(edges[index]) for index in self.indices),
        )
        members, last = self.members, self.indices[-1]
        pending = [other for i in self.indices for other in edges[i] if other not in members]
        seen = set()
        while pending:
            index = pending.pop()
            if index in members:
                return False
            if self.first < index < last and index not in seen:
                seen.add(index)
                pending += edges[index]
        return True

    @cached_property
    def fingerprint(self) -> str:
        """Equal for regions that differ only in names and in the values of their weights."""
        numbers: dict[Value | None, int] = {}
        wiring = [
            [numbers.setdefault(value, len(numbers)) for value in (*node.inputs, *node.outputs)]
            for node in self.nodes
        ]
        signatures = [self.graph.signatures[index] for index in self.indices]
        return digest(signatures, wiring, [numbers[value] for value in self.outputs])
