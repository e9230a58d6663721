"""Dataflow patterns. A pattern describes a value by the nodes that compute it."""

from collections.abc import Callable, Iterator, Sequence

from collage.graph.graph import Graph, Node, Value

_COMMUTATIVE = frozenset({"Add", "And", "Equal", "Max", "Min", "Mul", "Or", "Xor"})

# Yields the indices of the matched nodes, once for each way to match.
Pattern = Callable[[Graph, Value | None], Iterator[frozenset[int]]]


def anything(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
    """Matches any value, and takes no node."""
    yield frozenset()


def constant(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
    """Matches a constant."""
    if value is not None and value.is_constant:
        yield frozenset()


def op(name: str, *inputs: Pattern, where: Callable[[Node], bool] = lambda _: True) -> Pattern:
    """Matches a node whose first inputs match `inputs`, in either order if the op commutes."""

    def match(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
        node = graph.producers.get(value.name) if value else None
        if node is None or node.op != name or not where(node):
            return
        values = [node.input(position) for position in range(max(len(inputs), len(node.inputs)))]
        swaps = name in _COMMUTATIVE and len(values) == 2
        for order in (values, values[::-1]) if swaps else (values,):
            for taken in _match_all(graph, inputs, order):
                yield taken | {node.index}

    return match


def either(*patterns: Pattern) -> Pattern:
    """Matches whatever one of the patterns matches."""

    def match(graph: Graph, value: Value | None) -> Iterator[frozenset[int]]:
        for pattern in patterns:
            yield from pattern(graph, value)

    return match


def optional(name: str, first: Pattern, *others: Pattern) -> Pattern:
    """Matches `op(name, first, *others)`, and `first` alone."""
    return either(op(name, first, *others), first)


def _match_all(
    graph: Graph, patterns: Sequence[Pattern], values: Sequence[Value | None]
) -> Iterator[frozenset[int]]:
    if not patterns:
        yield frozenset()
        return
    for first in patterns[0](graph, values[0]):
        for rest in _match_all(graph, patterns[1:], values[1:]):
            yield first | rest
