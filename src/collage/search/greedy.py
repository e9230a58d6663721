"""Classic partitioning, the baseline: each node goes to the first backend that supports it."""

from collections.abc import Sequence

from collage.errors import InputError
from collage.graph.order import disjoint_and_acyclic
from collage.plan.candidate import Candidate
from collage.plan.target import HOST
from collage.rules import Offer
from collage.search.join import joined, joins
from collage.search.offers import Offers


def greedy_cover(offers: Offers) -> list[Candidate]:
    """Regions grow as far as they can without a cycle. The host's nodes stay apart."""
    cover = _in_order(offers, [])
    if _first_gap(offers, cover) is not None:
        # A pinned node may be offered only together with nodes that an earlier backend took.
        cover = []
        for backend in dict.fromkeys(offers.pinned.values()):
            free = offers.of(backend, _nodes(cover))
            needed = [o for o in free if not offers.pinned.keys().isdisjoint(o.region.indices)]
            cover += _take(offers, backend, needed, cover)
        cover = _in_order(offers, cover)
    if (gap := _first_gap(offers, cover)) is not None:
        node, backend = offers.graph.nodes[gap], offers.pinned.get(gap, HOST)
        advice = " Change or remove the pin." if gap in offers.pinned else ""
        reason = offers.why_not(backend, gap)
        raise InputError(
            f"{node.op} {node.name!r} cannot be placed on {backend}: {reason}.{advice}"
        )
    return sorted(cover, key=lambda candidate: candidate.region.first)


def _in_order(offers: Offers, cover: list[Candidate]) -> list[Candidate]:
    for backend in offers.backends:
        cover = cover + _take(offers, backend, offers.of(backend, _nodes(cover)), cover)
    return cover


def _take(
    offers: Offers, backend: str, offered: Sequence[Offer], cover: Sequence[Candidate]
) -> list[Candidate]:
    fixed = [candidate.region for candidate in cover]
    chosen = disjoint_and_acyclic(
        [offer.region for offer in offered],
        lambda position: bool(offers.candidates(backend, offered[position])),
        fixed,
    )
    parts = [offers.candidates(backend, offered[position])[0] for position in chosen]
    return parts if backend == HOST else joined(parts, joins(parts, offers, fixed))


def _nodes(cover: Sequence[Candidate]) -> set[int]:
    return {index for candidate in cover for index in candidate.region.indices}


def _first_gap(offers: Offers, cover: Sequence[Candidate]) -> int | None:
    return min(set(range(len(offers.graph.nodes))) - _nodes(cover), default=None)
