"""Drops offers before anything is measured.

Offers compete only with those of the same backend and label, so a kernel survives inside a
stretch that an engine takes whole. Of each such family the largest are kept, and the largest
that leave the backend's other families whole. A layer that has taken in the nodes in front of it is
kept without them too. A cover always remains, because the search is also given the greedy cover.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

from collage.graph.order import disjoint
from collage.graph.region import Region
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS
from collage.plan.candidate import Candidate
from collage.rules import Offer
from collage.search.offers import Offers


def pruned(offers: Offers, backend: str, taken: Container[int] = ()) -> list[Candidate]:
    families: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers.of(backend, taken):
        families[offer.label].append(offer)

    def largest(family: Sequence[Offer]) -> list[Offer]:
        chosen = disjoint(
            [o.region for o in family], lambda i: bool(offers.candidates(backend, family[i]))
        )
        return [family[position] for position in chosen]

    kept = [offer for family in families.values() for offer in largest(family)]
    holders: dict[int, list[Offer]] = defaultdict(list)
    for offer in kept:
        for index in offer.region.indices:
            holders[index].append(offer)

    def cuts_into_another(offer: Offer) -> bool:
        others = {
            o for index in offer.region.indices for o in holders[index] if o.label != offer.label
        }
        return not all(_contains(offer.region, other.region) for other in others)

    if len(families) > 1:
        for family in families.values():
            kept += largest([offer for offer in family if not cuts_into_another(offer)])
    offered = set(offers.of(backend, taken))
    kept += [part for offer in kept if (part := _without_prologue(offer)) in offered]
    return [c for offer in dict.fromkeys(kept) for c in offers.candidates(backend, offer)]


def _without_prologue(offer: Offer) -> Offer:
    region, graph = offer.region, offer.region.graph
    layers = [node.index for node in region.nodes if node.op in MULTIPLY_ACCUMULATE_OPS]
    if not layers or not offer.label:
        return offer
    feeding = set(graph.predecessors[layers[-1]])
    for index in (index for index in reversed(region.indices) if index in feeding):
        feeding.update(graph.predecessors[index])
    return Offer(Region.of(graph, region.members - feeding), offer.label)


def _contains(outer: Region, inner: Region) -> bool:
    return outer | inner == outer
