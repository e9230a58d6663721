"""Proposes, prices and covers, again after each refusal, until the best covers stand."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from collage.backends.gpu import GENERATED, gpu_names
from collage.cost.estimator import Estimator, pairs
from collage.graph.region import Region
from collage.graph.work import is_discontinuous
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Unknown
from collage.plan.plan import SearchReport
from collage.plan.target import HOST
from collage.search.cover import Cover, weight, weight_of
from collage.search.greedy import greedy_cover
from collage.search.join import joined, joins
from collage.search.offers import Offers
from collage.search.prune import pruned
from collage.search.reorders import Reorders
from collage.search.transfers import cheapest_with_transfers, transfer_seconds

_CLOSE = 1.15  # A cover that is predicted to cost this much more may still win the race.
_CLOSE_TO_GPU = 2.0  # Likewise, where the best one's copies are only estimated.
_WORTH_LOWERING = 1.04  # times as fast. Less may be luck.

# For those of the candidates that fail or give wrong results, why.
Verify = Callable[[Sequence[Candidate]], Mapping[Candidate, Invalid]]


@dataclass(frozen=True)
class Placement:
    """A cover that can run. `cost` is its total before neighbours were joined, if known."""

    candidates: list[Candidate]
    cost: float | None

    @property
    def placed(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.on_host]


class Search:
    def __init__(
        self, offers: Offers, estimator: Estimator, verify: Verify, *, prune: bool
    ) -> None:
        self.offers, self.estimator, self._verify, self._prune = offers, estimator, verify, prune
        self.costs: dict[Candidate, Cost] = {}
        self.chosen: frozenset[Candidate] = frozenset()  # of the best cover found
        self._exact = True
        self._kept: list[Candidate] = []  # those that the cheapest cover was chosen from
        self._others = [name for name in offers.backends if name != HOST]
        self._gpu = gpu_names(offers.backends)
        self._reorders = Reorders(offers.graph, (), offers.backends)

    def greedy(self) -> Placement:
        while True:
            cover = greedy_cover(self.offers)
            if self._all_valid(cover) and self.all_right(cover):
                self.chosen = frozenset(cover)
                return self._placement(cover, cover)

    def cheapest(self, *, alternatives: bool) -> list[Placement]:
        """The cheapest cover, and if asked a few more that may prove better end to end."""
        while True:  # A refusal changes what pruning keeps, so it starts the search again.
            baseline = greedy_cover(self.offers)
            candidates = list(dict.fromkeys([*self._proposed(), *baseline]))
            self._kept = candidates + self.offers.rungs_beside(candidates)
            if not self._all_valid(self._kept):
                continue
            self._reorders = Reorders(self.offers.graph, self._kept, self.offers.backends)
            covers = self._cheapest_covers(candidates, baseline, alternatives=alternatives)
            placements = [self._placement(self._joined(cover), cover) for cover in covers]
            if self.all_right([c for placement in placements for c in placement.candidates]):
                self.chosen = frozenset(placements[0].candidates)
                return placements

    def _cheapest_covers(
        self, candidates: Sequence[Candidate], baseline: list[Candidate], *, alternatives: bool
    ) -> list[list[Candidate]]:
        costs = {candidate: self.costs[candidate] for candidate in candidates}
        found = self._cheapest_cover(costs)
        self._exact = found is not None and found.exact
        # A beam may miss the baseline.
        best = min(found.candidates, baseline, key=self._total) if found else baseline
        return [best, *(self._alternatives(best, costs) if alternatives else ())]

    def _cheapest_cover(self, costs: Mapping[Candidate, Cost]) -> Cover | None:
        return cheapest_with_transfers(self.offers.graph, costs, self._gpu, self._reorders)

    def faster_rungs(self) -> list[Candidate]:
        """After `cheapest`: each region's best variant of each rung, if that beats exact ones."""
        priced = (c for c in self._kept if isinstance(self.costs[c], Seconds) and not c.on_host)
        best: dict[tuple[Region, str], Candidate] = {}
        for candidate in sorted(priced, key=lambda c: self._weight([c])):
            best.setdefault((candidate.region, candidate.rung), candidate)

        def gains(rung: Candidate) -> bool:
            exact = [self._on_host(rung.region.indices), [best.get((rung.region, ""), rung)]]
            rivals = (self.seconds(other) or math.inf for other in exact if other != [rung])
            return _WORTH_LOWERING * self.known_seconds([rung]) < min(rivals)

        return [candidate for candidate in best.values() if candidate.rung and gains(candidate)]

    def cheapest_with(self, surcharges: Mapping[Candidate, float]) -> list[Candidate]:
        """After `cheapest`: the cover in which these rungs may stand, at so many seconds more."""
        costs = {c: self.costs[c] for c in self._kept if not (c.rung or c in self.offers.refused)}
        costs |= {c: Seconds(self.known_seconds([c]) + more) for c, more in surcharges.items()}
        found = self._cheapest_cover(costs)
        return found.candidates if found else sorted(self.chosen, key=lambda c: c.region.first)

    def choose(self, cover: list[Candidate]) -> Placement:
        self.chosen = frozenset(cover)
        return self._placement(cover, cover)

    def around(self, placed: Sequence[Candidate]) -> Placement:
        """These regions, with all other nodes on the host."""
        taken = {index for candidate in placed for index in candidate.region.indices}
        rest = self._on_host(i for i in range(len(self.offers.graph.nodes)) if i not in taken)
        self._all_valid(rest)
        cover = sorted([*placed, *rest], key=lambda candidate: candidate.region.first)
        return self._placement(cover, cover)

    def alone_on(self, backend: str) -> list[Candidate]:
        """As much of the model as one backend takes and gets right, whatever it costs."""
        backends = {name: self.offers.backends[name] for name in (backend, HOST)}
        offers = Offers(self.offers.graph, backends, self.offers.pinned)
        offers.refused = self.offers.refused
        while True:
            placed = [candidate for candidate in greedy_cover(offers) if not candidate.on_host]
            if self.all_right(placed):
                return placed

    def saving(self, candidate: Candidate) -> float:
        """Against the host. 0 where a cost is unknown."""
        own, host = self.seconds([candidate]), self.seconds(self._on_host(candidate.region.indices))
        return 0.0 if own is None or host is None else host - own

    def _on_host(self, indices: Iterable[int]) -> list[Candidate]:
        return [Candidate(Region(self.offers.graph, index, 1), HOST) for index in indices]

    def report(self) -> SearchReport:
        kept = [candidate for candidate in self.costs if not candidate.on_host]
        extra_variants = len(kept) - len({(c.backend, c.region, c.label) for c in kept})
        listed = {(name, o.region, o.label) for name in self._others for o in self.offers.of(name)}
        listed.update((c.backend, c.region, c.label) for c in kept)
        return SearchReport(
            offered=len(listed) + extra_variants,
            kept=len(kept),
            distinct=len({candidate.key for candidate in kept}),
            measured=len({c.key for c in kept if not isinstance(self.costs[c], Unknown)}),
            exact=self._exact,
        )

    def _proposed(self) -> Iterable[Candidate]:
        offers = self.offers
        # Beside declared backends alone, the host takes just what the greedy cover leaves it.
        listed = offers.backends[HOST].target.backends
        is_last_resort = bool(listed) and all(spec.ops is not None for spec in listed)
        for name in self._others if is_last_resort else [HOST, *self._others]:
            if self._prune and name != HOST:
                yield from (kept := pruned(offers, name))
                if name in self._gpu - {GENERATED} and GENERATED in self._gpu:
                    taken = {index for candidate in kept for index in candidate.region.indices}
                    yield from pruned(offers, GENERATED, taken)  # what that library leaves
            else:
                yield from (c for offer in offers.of(name) for c in offers.candidates(name, offer))

    def _alternatives(
        self, best: list[Candidate], costs: Mapping[Candidate, Cost]
    ) -> list[list[Candidate]]:
        """A cover without engines, a more exact one, and close ones without kernels or the GPU."""
        graph, backends = self.offers.graph, self.offers.backends
        error_sensitive: set[int] = set()  # nodes whose rounding errors may tip a later decision
        for node in reversed(graph.nodes):
            if node.index in error_sensitive or is_discontinuous(node):
                error_sensitive.update(graph.predecessors[node.index])
        # An engine's price rests on a few noisy rounds, so a cover without engines always races.
        # So does the exact one: it is what remains if the others' errors add up past the limit.
        views: list[tuple[Callable[[Candidate], bool], float]] = [
            (lambda c: backends[c.backend].kind != "engine", math.inf),
            (lambda c: c.on_host or error_sensitive.isdisjoint(c.region.indices), math.inf),
            (lambda c: backends[c.backend].kind != "kernel", _CLOSE),
            (lambda c: c.backend not in self._gpu, _CLOSE_TO_GPU),
        ]
        covers = [best]
        for allows, dearest in (view for view in views if not all(map(view[0], best))):
            other = self._cheapest_cover({c: costs[c] for c in costs if allows(c)})
            if other and other.candidates not in covers:
                is_close = self._total(other.candidates) <= dearest * max(self._total(best), 1)
                covers += [other.candidates] * is_close
        return covers[1:]

    def _all_valid(self, candidates: Sequence[Candidate]) -> bool:
        """Price those that are new, and refuse the invalid ones."""
        if new := [candidate for candidate in candidates if candidate not in self.costs]:
            self.costs |= dict.fromkeys(new, Unknown("the estimator did not price it"))
            self.costs.update(pairs(self.estimator.estimate(new)))
        invalid = {c: cost for c in candidates if isinstance(cost := self.costs[c], Invalid)}
        self.offers.refused |= invalid
        return not invalid

    def all_right(self, candidates: Sequence[Candidate]) -> bool:
        """Check the exact ones against the host, and refuse those that are wrong."""
        wrong = self._verify([c for c in dict.fromkeys(candidates) if not (c.on_host or c.rung)])
        self.offers.refused |= wrong
        return not wrong

    def _joined(self, cover: Sequence[Candidate]) -> list[Candidate]:
        found = joins([candidate for candidate in cover if not candidate.on_host], self.offers)
        self._all_valid([whole for whole, _ in found])
        cheaper = [
            (whole, parts)
            for whole, parts in found
            if whole not in self.offers.refused and self._weight([whole]) <= self._weight(parts)
        ]
        return joined(cover, cheaper)

    def _weight(self, cover: Sequence[Candidate]) -> int:
        return sum(weight(candidate, self.costs[candidate]) for candidate in cover)

    def _total(self, cover: Sequence[Candidate]) -> int:
        """The weight of a whole cover, with its reorders and its copies to and from the GPU."""
        between = self._reorders.seconds_of(cover) + transfer_seconds(cover, self._gpu)
        return self._weight(cover) + weight_of(between)

    def _placement(self, cover: list[Candidate], before_joining: Sequence[Candidate]) -> Placement:
        return Placement(cover, self.seconds(before_joining))

    def seconds(self, candidates: Sequence[Candidate]) -> float | None:
        is_known = all(isinstance(self.costs.get(candidate), Seconds) for candidate in candidates)
        return self.known_seconds(candidates) if is_known else None

    def known_seconds(self, candidates: Sequence[Candidate]) -> float:
        costs = map(self.costs.get, candidates)
        return math.fsum(cost.value for cost in costs if isinstance(cost, Seconds))
