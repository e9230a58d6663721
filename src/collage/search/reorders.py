"""What the blocked layout costs where it is Collage's own, and the host reads only plain tensors.

A value is reordered once if it is written or read in both layouts. So the search's state holds two
bits for each value that a kernel may have in blocks: used plain, and used in blocks.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from collage.backends.backend import Backends, KernelBackend
from collage.graph.graph import Graph, Value
from collage.graph.work import size_in_bytes
from collage.plan.candidate import Candidate

_SECONDS, _BYTES_A_SECOND = 2e-6, 15e9  # of one reorder, about as on two cores of a server
_PLAIN, _IN_BLOCKS = 1, 2


class Reorders:
    def __init__(self, graph: Graph, candidates: Iterable[Candidate], backends: Backends) -> None:
        self._graph = graph
        self._uses = {c: uses for c in candidates if (uses := _kernel_uses(c, backends))}
        blocked = (v for uses in self._uses.values() for v, form in uses if form == _IN_BLOCKS)
        self._values = list(dict.fromkeys(blocked))
        self._shifts = {value: 2 * number for number, value in enumerate(self._values)}
        self._plain_bits = sum(_PLAIN << shift for shift in self._shifts.values())

    def bits(self, candidate: Candidate) -> int:
        """The layouts that it uses its values in. A Shape reads any."""
        if not self._shifts:
            return 0
        region = candidate.region
        read = () if region.nodes[-1].op == "Shape" else region.reads
        uses = self._uses.get(candidate) or [(v, _PLAIN) for v in (*read, *region.outputs)]
        shifted = (form << self._shifts[value] for value, form in uses if value in self._shifts)
        return reduce(or_, shifted, 0)

    def at_the_border(self) -> int:
        """The caller gives and gets plain tensors."""
        graph = self._graph
        inner = graph.producers.keys() - graph.output_names
        return sum(_PLAIN << shift for v, shift in self._shifts.items() if v.name not in inner)

    def still_open(self) -> list[int]:
        """For each first uncovered node, the bits of the values that a later candidate may use."""
        graph, masks = self._graph, [0] * (len(self._graph.nodes) + 1)
        for value, shift in self._shifts.items():
            last = max(graph.readers[value.name] or [graph.producers[value.name].index])
            masks[last] |= (_PLAIN | _IN_BLOCKS) << shift
        for index in reversed(range(len(graph.nodes))):
            masks[index] |= masks[index + 1]
        return masks

    def seconds(self, before: int, after: int) -> float:
        """Of the reorders that these further uses make necessary."""
        needed, seconds = after & after >> 1 & ~(before & before >> 1) & self._plain_bits, 0.0
        while needed:
            shift = needed.bit_length() - 1
            value, needed = self._values[shift // 2], needed ^ 1 << shift
            seconds += _SECONDS * len(value.observed) + size_in_bytes(value) / _BYTES_A_SECOND
        return seconds

    def seconds_of(self, cover: Iterable[Candidate]) -> float:
        return self.seconds(0, reduce(or_, map(self.bits, cover), self.at_the_border()))


def _kernel_uses(candidate: Candidate, backends: Backends) -> list[tuple[Value, int]]:
    """Empty unless it has something in Collage's own blocks."""
    backend = backends[candidate.backend]
    if not isinstance(backend, KernelBackend) or backend.target.instructions.shares_blocks:
        return []
    if candidate.bodies or not (call := backend.call(candidate)).reorders:
        return []
    operands = {**call.inputs, **call.outputs}.items()
    return [
        (value, _IN_BLOCKS if name in call.blocked else _PLAIN)
        for name, value in operands
        if isinstance(value, Value)
    ]
