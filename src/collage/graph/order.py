"""Regions as a graph of their own. Each may be convex while two still wait for each other."""

import heapq
from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter

from collage.graph.region import Region


def dependencies(regions: Sequence[Region]) -> list[list[int]]:
    """For each of disjoint regions that cover their nodes' inputs, the ones it reads from."""
    owners = {
        index: position for position, region in enumerate(regions) for index in region.indices
    }
    return [
        sorted(
            {owners[p] for i in region.indices for p in region.graph.predecessors[i] if p in owners}
            - {position}
        )
        for position, region in enumerate(regions)
    ]


def find_cycle(regions: Sequence[Region]) -> list[int]:
    """The positions of regions that form a cycle; none if they can all run."""
    try:
        TopologicalSorter(dict(enumerate(dependencies(regions)))).prepare()
    except CycleError as error:
        return list(error.args[1][1:])
    return []


def run_order(regions: Sequence[Region], side: Callable[[int], bool] = lambda _: True) -> list[int]:
    """Positions in an order that can run, which changes `side` as seldom as it can."""
    sorter = TopologicalSorter(dict(enumerate(dependencies(regions))))
    sorter.prepare()
    ready: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
    order, current = [], True
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready[side(position)], (regions[position].first, position))
        current = current if ready[current] else not current
        _, position = heapq.heappop(ready[current])
        order.append(position)
        sorter.done(position)
    return order


def with_the_rest(regions: Sequence[Region]) -> list[Region]:
    """The regions, then each other node as a region of its own."""
    if not regions:
        return []
    graph = regions[0].graph
    taken = {index for region in regions for index in region.indices}
    return [*regions, *(Region(graph, i, 1) for i in range(len(graph.nodes)) if i not in taken)]


def disjoint(regions: Sequence[Region], admits: Callable[[int], bool]) -> list[int]:
    """The positions of admitted regions that do not overlap, the largest and earliest first."""
    taken: set[int] = set()
    chosen = []
    for position in sorted(range(len(regions)), key=lambda p: (-len(regions[p]), regions[p].first)):
        if taken.isdisjoint(regions[position].indices) and admits(position):
            taken.update(regions[position].indices)
            chosen.append(position)
    return sorted(chosen, key=lambda position: regions[position].first)


def disjoint_and_acyclic(
    regions: Sequence[Region],
    admits: Callable[[int], bool] = lambda _: True,
    fixed: Sequence[Region] = (),
) -> list[int]:
    """Like `disjoint`, leaving out those that would close a cycle, also through `fixed` ones."""
    barred: set[int] = set()
    while True:
        chosen = disjoint(regions, lambda position: position not in barred and admits(position))
        cycle = find_cycle(with_the_rest([*(regions[position] for position in chosen), *fixed]))
        if not cycle:
            return chosen
        # Single nodes close no cycle that was not there, so one of these has several.
        culprits = [chosen[i] for i in cycle if i < len(chosen) and len(regions[chosen[i]]) > 1]
        barred.add(min(culprits, key=lambda position: len(regions[position])))
