"""The backends' offers as candidates, less those that a check, a failure or a wrong result bars."""

from collections.abc import Container, Mapping, Sequence

from collage import rules
from collage.backends.backend import Backends, is_exact, rungs_of
from collage.graph.graph import Graph
from collage.graph.region import Region
from collage.plan.candidate import Candidate, Variant
from collage.plan.cost import Invalid, Rejected
from collage.plan.target import HOST
from collage.rules import Offer


def host_only(graph: Graph) -> set[int]:
    """An input's default stays with the host, and so do the nodes that read it."""
    return {index for argument in graph.overridable for index in graph.readers[argument.name]}


class Offers:
    def __init__(
        self,
        graph: Graph,
        backends: Backends,
        pinned: Mapping[int, str],
        lowerable: frozenset[int] = frozenset(),
    ) -> None:
        """`lowerable` are the nodes that may run in a lower precision."""
        self.graph, self.backends, self.pinned, self.lowerable = graph, backends, pinned, lowerable
        self.rules = {
            name: rules.only_valid(
                backend.rule(), max_depth=backend.spec.max_depth, max_exits=backend.spec.max_exits
            )
            for name, backend in backends.items()
        }
        self.refused: dict[Candidate, Invalid] = {}
        self._offers: dict[tuple[str, Region], list[Offer]] = {}
        self._candidates: dict[tuple[str, Offer], list[Candidate]] = {}
        self._rungs: dict[tuple[str, Offer], Sequence[Variant]] = {}
        self._host_only = host_only(graph)

    def of(self, backend: str, taken: Container[int] = ()) -> list[Offer]:
        """What a backend offers of the nodes that are not taken or pinned elsewhere."""
        scope = Region.of(
            self.graph,
            (
                index
                for index in range(len(self.graph.nodes))
                if index not in taken and not self.why_barred(backend, index)
            ),
        )
        if (backend, scope) not in self._offers:
            self._offers[backend, scope] = list(dict.fromkeys(self.rules[backend].offers(scope)))
        return self._offers[backend, scope]

    def candidates(self, backend: str, offer: Offer) -> list[Candidate]:
        """One for each variant that is not refused. The backend checks the region first."""
        if (backend, offer) not in self._candidates:
            reason = self.backends[backend].check(offer)
            variants = [] if reason else self.backends[backend].variants(offer)
            if reason:
                self.refused[Candidate(offer.region, backend, offer.label)] = Rejected(reason)
            self._candidates[backend, offer] = [
                Candidate(offer.region, backend, offer.label, variant) for variant in variants
            ]
        return [c for c in self._candidates[backend, offer] if c not in self.refused]

    def rungs(self, backend: str, offer: Offer) -> list[Candidate]:
        """Likewise in lower precisions, for an offer that has passed its check."""
        if not self.lowerable.issuperset(offer.region.indices):
            return []
        if (backend, offer) not in self._rungs:
            self._rungs[backend, offer] = rungs_of(self.backends[backend], offer)
        found = (
            Candidate(offer.region, backend, offer.label, v) for v in self._rungs[backend, offer]
        )
        return [candidate for candidate in found if candidate not in self.refused]

    def rungs_beside(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those of the same offers, and those of the offers that have nothing else."""
        offered = [(c.backend, Offer(c.region, c.label)) for c in candidates]
        for name, backend in self.backends.items():
            if self.lowerable and (backend.kind == "gpu" or not is_exact(backend)):
                exact = set(range(len(self.graph.nodes))) - self.lowerable
                passing = (offer for offer in self.of(name, exact) if not backend.check(offer))
                offered += [(name, offer) for offer in passing if not backend.variants(offer)]
        return [rung for own in dict.fromkeys(offered) for rung in self.rungs(*own)]

    def why_barred(self, backend: str, index: int) -> str | None:
        """Why a backend is not even asked about a node."""
        if backend != HOST and index in self._host_only:
            return "it reads an input with a default, which only the host can supply"
        is_free = self.pinned.get(index, backend) == backend
        return None if is_free else f"it is pinned to {self.pinned[index]}"

    def why_not(self, backend: str, index: int) -> str:
        """Why a node cannot go to a backend."""
        if reason := self.why_barred(backend, index):
            return reason
        for candidate, refusal in reversed(self.refused.items()):
            if candidate.backend == backend and index in candidate.region.members:
                return f"its region was refused: {refusal.reason}"
        if any(index in offer.region.members for offer in self.of(backend)):
            return f"each region that {backend} offers with it clashes with another"
        return f"{backend} offers no region with it"
