"""Finds what makes a plan fail although each of its regions passes, and keeps the rest."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Problem = TypeVar("Problem")


def without_faults(
    regions: Sequence[T],
    problem: Problem,
    check: Callable[[list[T]], Problem | None],
    may_go_on: Callable[[], bool],
) -> tuple[list[T], dict[T, Problem]]:
    """Regions that pass together, and why each that was found at fault is.

    All of `regions` together fail with `problem`. Halves are added while they pass, so the first
    have the best chance where errors add up. Those not tried while it may go on are left out.
    """
    kept: list[T] = []
    faults: dict[T, Problem] = {}

    def add(group: Sequence[T], known: Problem | None = None) -> bool:
        """Whether the whole group was kept."""
        if not (known or may_go_on()):
            return False
        if not (found := known or check([*kept, *group])):
            kept.extend(group)
            return True
        if len(group) == 1:
            faults[group[0]] = found
        else:
            is_innocent = add(group[: len(group) // 2])
            add(group[len(group) // 2 :], found if is_innocent else None)
        return False

    add(regions, problem)
    return kept, faults
