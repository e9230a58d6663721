"""Grows regions by merging neighbours, as far as they go without making a cycle."""

from collections.abc import Callable, Sequence

from collage.graph.order import dependencies, run_order, with_the_rest
from collage.graph.region import Region

# Given two merged regions, each with the position of one of its parts: may they be one?
MayMerge = Callable[[tuple[int, Region], tuple[int, Region]], bool]


def merge_neighbours(
    parts: Sequence[Region], may_merge: MayMerge, fixed: Sequence[Region] = ()
) -> list[list[int]]:
    """Group the positions of disjoint parts, which form no cycle, beside `fixed` regions."""
    units = with_the_rest([*parts, *fixed])
    reads_from = dependencies(units)
    leader = list(range(len(units)))
    merged = list(units)
    # Edges are added as their readers are reached, so a walk sees only what is near.
    readers: list[set[int]] = [set() for _ in units]

    def find(unit: int) -> int:
        while leader[unit] != unit:
            leader[unit] = leader[leader[unit]]
            unit = leader[unit]
        return unit

    def has_detour(source: int, sink: int) -> bool:
        readers[source] = set(map(find, readers[source])) - {source}
        seen = readers[source] - {sink}
        pending = list(seen)
        while pending:
            for reader in map(find, readers[pending.pop()]):
                if reader == sink:
                    return True
                if reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        return False

    for unit in run_order(units):
        for source in reads_from[unit]:
            readers[find(source)].add(unit)
        grew = unit < len(parts)
        while grew:  # One merge can remove the detour that barred another.
            grew = False
            for source in (s for s in reads_from[unit] if s < len(parts)):
                a, b = find(source), find(unit)
                if a != b and may_merge((a, merged[a]), (b, merged[b])) and not has_detour(a, b):
                    leader[b], merged[a] = a, merged[a] | merged[b]
                    readers[a] |= readers[b]
                    grew = True
    groups: dict[int, list[int]] = {}
    for position in range(len(parts)):
        groups.setdefault(find(position), []).append(position)
    return list(groups.values())


def united(regions: Sequence[Region]) -> Region:
    return Region.of(regions[0].graph, (index for region in regions for index in region.indices))
