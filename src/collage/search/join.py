"""Joins neighbouring regions of one backend, where its rule and its check allow."""

from collections.abc import Sequence

from collage.graph.merge import merge_neighbours, united
from collage.graph.region import Region
from collage.plan.candidate import Candidate
from collage.rules import Offer
from collage.search.offers import Offers

Join = tuple[Candidate, list[Candidate]]  # the joined candidate, and its parts


def joins(parts: Sequence[Candidate], offers: Offers, fixed: Sequence[Region] = ()) -> list[Join]:
    """The largest joins that close no cycle. Any of them may be left out."""

    def may_merge(producer: tuple[int, Region], consumer: tuple[int, Region]) -> bool:
        first, second = parts[producer[0]], parts[consumer[0]]
        pair = Offer(producer[1], first.label), Offer(consumer[1], second.label)
        return first.backend == second.backend and offers.rules[first.backend].joins(*pair)

    found = []
    for group in merge_neighbours([part.region for part in parts], may_merge, fixed):
        members = [parts[position] for position in group]
        if len(members) > 1:
            labels = {member.label for member in members}
            offer = Offer(
                united([m.region for m in members]), labels.pop() if len(labels) == 1 else ""
            )
            found += [(c, members) for c in offers.candidates(members[0].backend, offer)[:1]]
    return found


def joined(parts: Sequence[Candidate], chosen: Sequence[Join]) -> list[Candidate]:
    replaced = {part for _, members in chosen for part in members}
    cover = [whole for whole, _ in chosen] + [part for part in parts if part not in replaced]
    return sorted(cover, key=lambda candidate: candidate.region.first)
