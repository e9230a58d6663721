"""Between covers of a graph and plans, which name their nodes."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from collage.backends.backend import Backend, Backends, KernelBackend, rungs_of
from collage.errors import InputError, suggestion
from collage.graph.graph import Graph
from collage.graph.order import find_cycle, run_order
from collage.graph.prepare import kept_shapes
from collage.graph.region import Region
from collage.plan.candidate import BODIES, Candidate
from collage.plan.cost import Invalid, Wrong
from collage.plan.plan import Plan, PlannedRegion, Refusal, SearchReport, placement_digest
from collage.plan.target import HOST
from collage.rules import Offer, Rule
from collage.search.join import joins
from collage.search.offers import host_only
from collage.search.search import Placement, Search
from collage.search.survey import survey_of


def plan_of(placement: Placement, search: Search, report: SearchReport, *, frozen: bool) -> Plan:
    offers, cover = search.offers, placement.candidates
    parts = {candidate: [candidate] for candidate in cover}
    others = [candidate.region for candidate in cover if not candidate.on_host]
    for whole, members in joins([c for c in cover if c.on_host], offers, others):
        for member in members:
            del parts[member]
        parts[whole] = members
    candidates = list(parts)
    ordered = [candidates[position] for position in run_order([c.region for c in candidates])]
    regions = tuple(
        PlannedRegion(c.backend, c.region.names, c.label, dict(c.variant), search.seconds(parts[c]))
        for c in ordered
    )
    return Plan(
        offers.graph.sha256,
        offers.backends[HOST].target,
        regions,
        placement.cost,
        frozen,
        report,
        _refusals(offers.refused),
        kept_shapes(offers.graph),
        survey=survey_of(search, report, placement_digest(regions)),
        rewritten=offers.graph.source is not None,
        bodies={
            c.region.names[0]: {b.attribute: b.plan for b in c.bodies} for c in cover if c.bodies
        },
    )


def _refusals(refused: Mapping[Candidate, Invalid]) -> tuple[Refusal, ...]:
    """The largest first, less those whose nodes are all listed already for the same reason."""
    listed: dict[tuple[str, Invalid], set[int]] = defaultdict(set)
    refusals = []
    for candidate in sorted(refused, key=lambda c: (-len(c.region), c.region.first)):
        nodes = listed[candidate.backend, refused[candidate]]
        if not nodes.issuperset(candidate.region.indices):
            nodes.update(candidate.region.indices)
            why = refused[candidate]
            refusals.append(
                Refusal(
                    candidate.backend, candidate.region.names, why.reason, why.kind, candidate.label
                )
            )
    return tuple(refusals)


def first_wrong_region(plan: Plan, graph: Graph) -> list[str]:
    """A note on the earliest region that failed its check, if any did."""
    wrong = [refusal for refusal in plan.refused if refusal.kind == Wrong.kind]
    wrong.sort(key=lambda refusal: graph.producers[refusal.nodes[0]].index)
    return [
        f"The first region that went wrong starts at {first.nodes[0]!r} on {first.backend}, and "
        f"is not used: {first.reason}."
        for first in wrong[:1]
    ]


def cover_of(plan: Plan, graph: Graph, backends: Backends) -> list[Candidate]:
    """A plan's regions in an order that can run, after checking all that an edit can break."""
    indices = {node.name: node.index for node in graph.nodes}
    owners: dict[str, int] = {}
    # A plan may be from a release that folded fewer constants.
    listed = [
        replace(planned, nodes=tuple(name for name in planned.nodes if name not in graph.folded))
        for planned in plan.regions
    ]
    for number, planned in enumerate(listed, 1):
        if planned.backend not in backends:
            hint = suggestion(planned.backend, backends)
            raise InputError(f"The plan's target has no backend {planned.backend!r}. {hint}")
        for name in planned.nodes:
            if name not in indices:
                raise InputError(f"The model has no node {name!r}. {suggestion(name, indices)}")
            if name in owners:
                raise InputError(
                    f"The plan has an overlap: {name!r} is in regions {owners[name]} and {number}. "
                    "Keep it in one."
                )
            owners[name] = number
    if gap := [name for name in indices if name not in owners]:
        raise InputError(f"The plan has a gap: {gap[0]!r} is in no region. Add it to one.")
    kept = [planned for planned in listed if planned.nodes]
    regions = [Region.of(graph, (indices[name] for name in planned.nodes)) for planned in kept]
    if cycle := find_cycle(regions):
        waiting = "; ".join(str(regions[position]) for position in cycle[:4])
        raise InputError(
            f"The plan has a cycle: these regions wait for each other: {waiting}. "
            "Split one of them."
        )
    check = (
        _checked_or_on_host if plan.survey.placement == placement_digest(plan.regions) else _checked
    )
    return [check(kept[i], regions[i], backends[kept[i].backend]) for i in run_order(regions)]


def as_covered(plan: Plan, cover: Sequence[Candidate]) -> Plan:
    """The plan, with the regions that `cover_of` has given back to the host."""
    on_host = {name for candidate in cover if candidate.on_host for name in candidate.region.names}
    regions = tuple(
        PlannedRegion(HOST, r.nodes) if r.backend != HOST and on_host & {*r.nodes} else r
        for r in plan.regions
    )
    return replace(plan, regions=regions)


def _checked_or_on_host(planned: PlannedRegion, region: Region, backend: Backend) -> Candidate:
    """For a plan that nobody has edited. A backend may since have been found wrong on a region."""
    try:
        return _checked(planned, region, backend)
    except InputError:
        message = (
            f"{backend.name} no longer takes {region}, which goes to {HOST}: "
            "run `collage optimize` again for a faster plan."
        )
        warnings.warn(message, stacklevel=2)
        return Candidate(region, HOST)


def _checked(planned: PlannedRegion, region: Region, backend: Backend) -> Candidate:
    candidate = Candidate(region, backend.name)
    if candidate.on_host:
        return candidate
    limits = {"max_depth": region.depth, "max_exits": len(region.exits)}
    offered = list(backend.rule().offers(region))
    # An edited plan may have no label, and a joined region is made of several offers.
    exact = [offer for offer in offered if offer.region == region]
    exact.sort(key=lambda offer: offer.label != planned.label)
    offer = exact[0] if exact else Offer(region, planned.label)
    reason = _unsupported(offer, offered, backend.rule()) if not exact else None
    for key, found in limits.items():
        if found > (getattr(backend.spec, key) or found):
            reason = f"it is over its {key}"
    if not host_only(region.graph).isdisjoint(region.indices):
        reason = "it reads an input with a default, which only the host can supply"
    if reason := reason or backend.check(offer):
        raise InputError(f"The plan puts {candidate}, but {reason}. Put it on {HOST!r}.")
    variant, variants = tuple(sorted(planned.variant.items())), backend.variants(offer)
    variants = [*variants, *(rungs_of(backend, offer) if planned.rung else ())]
    if not variants:
        raise InputError(f"The plan puts {candidate}, but names no rung. Put it on {HOST!r}.")
    if variant and isinstance(backend, KernelBackend) and offer.label != BODIES:
        variant = backend.upgraded(offer.label, variant)
    if variant and variant not in variants:
        message = f"{candidate}: the variant {planned.variant} is not offered; using the default."
        warnings.warn(message, stacklevel=2)
    return replace(
        candidate, label=offer.label, variant=variant if variant in variants else variants[0]
    )


def _unsupported(whole: Offer, offered: Sequence[Offer], rule: Rule) -> str | None:
    """Why a region that is not offered as such cannot have been joined from offers either."""
    region = whole.region
    supported = {index for offer in offered for index in offer.region.indices}
    for node in region.nodes:
        if node.index not in supported:
            return f"it does not offer {node.op} {node.name!r}"
    for last in (offer for offer in offered if region.indices[-1] in offer.region.members):
        rest = Offer(Region.of(region.graph, region.members - last.region.members), whole.label)
        if rule.joins(rest, last):
            return None
    return "it does not take these nodes as one region"
