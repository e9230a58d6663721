"""The estimator that measures. It spends the budget where a gain is likeliest."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from collage.backends.backend import EngineBackend, rungs_of
from collage.backends.gpu import gpu_names
from collage.cost.gpu import gpu_prices
from collage.cost.playoff import finalists, heaviest
from collage.cost.runner import Runner
from collage.cost.standings import Kind, Standings
from collage.cost.trials import Instances, Priced, Trials, priced_alike
from collage.graph.graph import Graph
from collage.graph.region import Region
from collage.kernels.matching.blocks import follows_convolution
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Seconds, Unknown
from collage.rules import Offer
from collage.runtime.ort import Feeds

Work = tuple[str, int]  # a backend, and a region's heaviest node

# The least share of the model's time for which a kernel's first, second and later variants are
# measured, and an engine's region. A rung's first variant counts as a second.
_KERNEL_SHARES = (0.001, 0.005, 0.012, 0.02, 0.04, 0.08, 0.3)
_ENGINE_SHARE = 0.1
_SHARE_FOR_LOSERS = 0.1  # from which a layer gets even the kinds of kernel that always lose
# Kernels are so many times as fast as the host, and left no more than this share of the time
# untried. Only the final race, which every engine enters whole, then looks at an engine.
_KERNEL_LEAD, _UNTRIED_SHARE = 1.15, 0.15
_STRETCH_LUCK = 1.15  # how much better an engine may do on a stretch than on the whole
_RUNG_LEAD = 1.15
# Times a rival's time. No further variant of an algorithm makes up for the first, and no other
# sizes of a kind for the second.
_FAR_BEHIND, _BEHIND = 1.3, 1.1
# What measuring a kernel is expected to save of its layer's time: as the first of its precision,
# as the first of a kind that mostly wins, and as another variant, less for the later ones.
_FIRST_GAIN, _FAVOURITE_GAIN, _FURTHER_GAIN = 0.3, 0.12, 0.03
_WORTH_A_TRIAL = 0.004  # of the whole, which its layers must promise, as it takes seconds
_USUAL_TRIAL = 4.0  # seconds. A longer one must promise more.
_PLAYOFFS = 2
_GPU_LEAD = 0.2  # of the host's time. No backend of the CPU comes near that.
_TOO_SMALL = Unknown("it takes too little time to be worth measuring", settled=True)
_HOPELESS = Unknown("its like was measured, and is far behind", settled=True)
_LOSER = Unknown("its kind seldom wins on this CPU", settled=True)
_OUTPACED = Unknown("kernels are far ahead of the host here", settled=True)
# Not settled, as a search without an accuracy budget would measure it.
_OUTCLASSED = Unknown("another precision is faster here")
_BEHIND_GPU = Unknown("the GPU is far ahead here")
OUT_OF_BUDGET = Unknown("the budget ran out before it was measured")


class MeasuredEstimator:
    """A cluster's times are those of a local run on such a machine, so they share their records."""

    cache_key = "measure"

    def __init__(self, graph: Graph, samples: Sequence[Feeds], runner: Runner) -> None:
        self._runner, self._trials = runner, Trials(graph, samples, runner)
        self._ranks: dict[str, int] = {}  # of a variant among its region's of the same rung
        self._ratios: dict[Candidate, float] = {}  # of a measured time to the host's
        self._standings = Standings(runner)
        self._by_region: dict[Region, dict[Candidate, float]] = defaultdict(dict)  # likewise
        self._shares: list[float] = []  # of the time, for each node
        self._taken_by_gpu: set[int] = set()  # the nodes on which it is far ahead

    def _share(self, instances: Instances) -> float:
        return sum(self._shares[index] for own in instances for index in own.region.indices)

    def _weigh_nodes(self) -> None:
        """By the best time so far, so that what stays slow counts for more as the rest gains."""
        seconds = self._best_seconds(c for c in self._ratios if not c.rung)
        total = max(sum(seconds), 1e-9)
        self._shares = [own / total for own in seconds]

    def estimate(self, candidates: Sequence[Candidate]) -> Priced:
        by_key: dict[str, Instances] = defaultdict(list)
        for candidate in candidates:
            if candidate.on_host:
                yield candidate, Seconds(self._trials.on_host(candidate))
            else:
                by_key[candidate.key].append(candidate)
        gpu, pending = gpu_names(self._runner.backends), list(by_key.values())
        self._weigh_nodes()
        pending.sort(key=self._share, reverse=True)
        on_gpu = [instances for instances in pending if instances[0].backend in gpu]
        on_gpu.sort(key=lambda instances: self._rank(instances[0]))
        for candidate, cost in gpu_prices(on_gpu, self._runner, OUT_OF_BUDGET):
            if isinstance(cost, Seconds) and not candidate.rung:
                ratio = cost.value / max(self._trials.on_host(candidate), 1e-9)
                self._taken_by_gpu.update(candidate.region.indices if ratio < _GPU_LEAD else ())
            yield candidate, cost
        others = []
        for instances in (each for each in pending if each[0].backend not in gpu):
            if self._is_behind_gpu(instances):
                yield from priced_alike(instances, _BEHIND_GPU)
            else:
                others.append(instances)
        yield from self._estimate_others(others)

    def _is_behind_gpu(self, instances: Instances) -> bool:
        indices = {index for candidate in instances for index in candidate.region.indices}
        left = sum(self._trials.host_seconds[index] for index in indices - self._taken_by_gpu)
        is_taken = left < _GPU_LEAD * sum(map(self._trials.on_host, instances))
        return is_taken and not self._runner.backends[instances[0].backend].is_device

    def _estimate_others(self, pending: Sequence[Instances]) -> Priced:
        kernels: list[Instances] = []
        engines: list[Instances] = []
        for instances in pending:
            (engines if self._is_engine(instances[0]) else kernels).append(instances)
        largest = {(each[0].backend, each[0].rung): each for each in reversed(engines)}.values()
        others = [instances for instances in engines if instances not in largest]
        on_devices = [each for each in largest if self._runner.backends[each[0].backend].is_device]
        # The likeliest gains come first. One trial prices kernels all over the model.
        for candidate, cost in chain(
            self._time_largest(on_devices),
            self._time_kernels(kernels),
            self._play_off(kernels),
            self._time_largest([each for each in largest if each not in on_devices]),
            self._time_engines(others),
        ):
            if isinstance(cost, Seconds):
                self._ratios[candidate] = cost.value / max(self._trials.on_host(candidate), 1e-9)
                self._by_region[candidate.region][candidate] = self._ratios[candidate]
            yield candidate, cost
        if not self._runner.timer.was_crowded:
            self._count_standings()
            self._standings.keep()

    def _count_standings(self) -> None:
        self._standings.count({c: x for c, x in self._ratios.items() if not self._is_engine(c)})

    def _is_engine(self, candidate: Candidate) -> bool:
        return isinstance(self._runner.backends[candidate.backend], EngineBackend)

    def _time_largest(self, regions: Iterable[Instances]) -> Priced:
        yield from self._runner.workers.side_by_side(
            [self._time_engines([instances]) for instances in regions]
        )

    def _time_engines(self, pending: Iterable[Instances]) -> Priced:
        for instances in pending:
            if self._share(instances[:1]) < _ENGINE_SHARE:
                yield from priced_alike(instances, _TOO_SMALL)
            elif self._is_outpaced(instances[0]):
                yield from priced_alike(instances, _OUTPACED)
            elif self._is_outrun(instances[0]):
                yield from priced_alike(instances, _HOPELESS)
            else:
                cost: Cost = OUT_OF_BUDGET
                if self._trials.has_time():
                    cost = self._trials.engine(instances[0], self._best_of_others(instances[0]))
                yield from priced_alike(instances, cost)

    def _is_outpaced(self, stretch: Candidate) -> bool:
        """Engines differ little on the layers that kernels take. Their rungs and devices may."""
        if stretch.rung or self._runner.backends[stretch.backend].is_device:
            return False
        tried = {i for c in self._ratios if not self._is_engine(c) for i in c.region.indices}
        untried = sum(self._trials.host_seconds[i] for i in stretch.region.members - tried)
        known = self._best_of_others(stretch)
        is_ahead = _KERNEL_LEAD * known < self._trials.on_host(stretch)
        return is_ahead and untried < _UNTRIED_SHARE * known

    def _is_outrun(self, stretch: Candidate) -> bool:
        """Whether others run these nodes well faster than the engine ran its larger regions."""
        rates = [ratio for c, ratio in self._ratios.items() if _is_alike(c, stretch)]
        known = self._best_of_others(stretch)
        return bool(rates) and known * _STRETCH_LUCK < min(rates) * self._trials.on_host(stretch)

    def _best_of_others(self, stretch: Candidate) -> float:
        """About what these nodes cost on the other backends that were measured so far."""
        others = (c for c in self._ratios if c.backend != stretch.backend)
        seconds = self._best_seconds(c for c in others if stretch.rung or not c.rung)
        return sum(seconds[index] for index in stretch.region.indices)

    def _best_seconds(self, measured: Iterable[Candidate]) -> list[float]:
        """About what each node costs on the best of these, or on the host."""
        host = self._trials.host_seconds
        seconds = list(host)
        for candidate in measured:
            for index in candidate.region.indices:
                seconds[index] = min(seconds[index], self._ratios[candidate] * host[index])
        return seconds

    def _skipped(self, instances: Instances, enclosing: Mapping[object, int]) -> Unknown | None:
        """The budget goes where the time is, and where a kernel has a chance."""
        first, share = instances[0], self._share(instances)
        rank, rivals = self._turn(first), self._by_region[first.region]
        if share < _KERNEL_SHARES[: rank + bool(first.rung) + 1][-1]:
            return _TOO_SMALL
        if rank and self._is_outclassed(first, rank):
            return _OUTCLASSED
        if rank and all(enclosing[c.rung, c.label, _work(c)] > len(c.region) for c in instances):
            return Unknown("a larger region with the same work is tuned instead", settled=True)
        tried = [ratio for other, ratio in rivals.items() if _is_alike(other, first)]
        if tried and min(tried) > (2.0 if len(tried) == 1 else 1.2):
            return _HOPELESS
        if self._is_behind(first, _algorithm, _FAR_BEHIND) or self._is_behind(
            first, Kind.of, _BEHIND
        ):
            return _HOPELESS
        if share >= _SHARE_FOR_LOSERS or all(other.rung != first.rung for other in rivals):
            return None
        is_loser = self._standings.always_loses(first) or self._leaves_blocks(first)
        return _LOSER if is_loser else None

    def _is_behind(
        self, candidate: Candidate, like: Callable[[Candidate], object], factor: float
    ) -> bool:
        """Whether its like is, among this region's kernels of the same precision."""
        best: dict[object, float] = defaultdict(lambda: math.inf)
        for other, ratio in self._by_region[candidate.region].items():
            if other.rung == candidate.rung:
                best[like(other)] = min(best[like(other)], ratio)
        return factor * min(best.values(), default=0) < best[like(candidate)] < math.inf

    def _leaves_blocks(self, candidate: Candidate) -> bool:
        """Whether it is plain between convolutions that the host keeps in blocks."""
        region = candidate.region
        if dict(candidate.variant).get("blocked") != 0:
            return False
        is_near = follows_convolution(region.graph, region.nodes[0])
        has_blocked = any(
            dict(other.variant).get("blocked") == 1 for other in self._by_region[region]
        )
        return is_near and has_blocked and self._runner.target.instructions.shares_blocks

    def _is_outclassed(self, candidate: Candidate, rank: int) -> bool:
        """A layer that has a faster rung seldom stays exact. A rung that is no faster is no use."""
        best: dict[str, float] = defaultdict(lambda: math.inf)
        for other, ratio in self._by_region[candidate.region].items():
            best[other.rung] = min(best[other.rung], ratio)
        if candidate.rung:
            return best[""] < best[candidate.rung] < math.inf
        return rank > 1 and _RUNG_LEAD * min(best.values(), default=math.inf) < best[""]

    def _rank(self, candidate: Candidate) -> int:
        if candidate.key not in self._ranks:
            backend, rung = self._runner.backends[candidate.backend], ("rung", candidate.rung)
            offer = Offer(candidate.region, candidate.label)
            variants = backend.variants(offer) if not candidate.rung else rungs_of(backend, offer)
            alike = [variant for variant in variants if rung in variant or not candidate.rung]
            self._ranks[candidate.key] = alike.index(candidate.variant)
        return self._ranks[candidate.key]

    def _is_favourite(self, candidate: Candidate) -> bool:
        """Whether its kind mostly wins on this CPU, and has yet to be tried on this layer."""
        tried = map(Kind.of, self._by_region[candidate.region])
        return self._standings.mostly_wins(candidate) and Kind.of(candidate) not in tried

    def _turn(self, candidate: Candidate) -> int:
        """A layer that occurs once gets few trials, so a favourite comes second at the latest."""
        rank = self._rank(candidate)
        return 1 if rank and self._is_favourite(candidate) else rank

    def _order(self, instances: Instances) -> tuple[int, bool, int]:
        first = instances[0]
        return self._turn(first), not self._is_favourite(first), self._rank(first)

    def _time_kernels(self, pending: list[Instances]) -> Priced:
        """Each trial swaps in all that fit: a repeated layer tries several variants at once."""
        enclosing = _largest_uncontested(list(chain(*pending)))
        small: list[Instances] = []  # They wait, as their kind may become a favourite.
        while (pending or small) and self._trials.has_time():
            self._count_standings()
            self._weigh_nodes()
            waiting, pending, small = sorted(pending + small, key=self._order), [], []
            for instances in waiting:
                if not (cost := self._skipped(instances, enclosing)):
                    pending.append(instances)
                elif cost is _TOO_SMALL:
                    small.append(instances)
                else:
                    yield from priced_alike(instances, cost)
            if not pending or (self._ratios and not self._is_worth_a_trial(pending)):
                small, pending = small + pending, []
                break
            priced, pending = self._trials.next_kernels(pending, "Measuring kernels")
            yield from priced
        yield from priced_alike(list(chain(*small)), _TOO_SMALL)
        yield from priced_alike(list(chain(*pending)), OUT_OF_BUDGET)

    def _expected_gain(self, candidate: Candidate) -> float:
        rank = 1 if candidate in self._ratios else self._rank(candidate)
        if not rank:
            return _FIRST_GAIN
        return (
            _FAVOURITE_GAIN if self._is_favourite(candidate) else _FURTHER_GAIN / max(rank / 2, 1)
        )

    def _is_worth_a_trial(self, pending: Iterable[Instances]) -> bool:
        gains: dict[Work, float] = defaultdict(float)
        for candidate in chain(*pending):
            gain = self._expected_gain(candidate) * self._share([candidate])
            gains[_work(candidate)] = max(gains[_work(candidate)], gain)
        return sum(gains.values()) >= _WORTH_A_TRIAL * max(self._trials.longest / _USUAL_TRIAL, 1)

    def _play_off(self, kernels: Sequence[Instances]) -> Priced:
        """The least of many noisy prices is often a lucky one, so the close ones run again."""
        for _ in range(_PLAYOFFS):
            weighty = [each for each in kernels if self._share(each) >= _KERNEL_SHARES[1]]
            pending = finalists(weighty, self._trials.prices, self._trials.on_host)
            while self._is_worth_a_trial(pending) and self._trials.has_time():
                priced, pending = self._trials.next_kernels(
                    pending, "Measuring the best kernels again"
                )
                yield from priced


def _largest_uncontested(kernels: Sequence[Candidate]) -> Mapping[object, int]:
    """The size of the largest region with each work, by rung and family.

    Where two layers can take in one node, such as their sum, one of them must do without it.
    """
    claims: dict[object, set[Work]] = defaultdict(set)
    for c, work in zip(kernels, map(_work, kernels), strict=True):
        for index in c.region.indices:
            claims[c.rung, c.label, (c.backend, index)].add(work)
    sizes: dict[object, int] = defaultdict(int)
    for c in kernels:
        keys = [(c.rung, c.label, (c.backend, index)) for index in c.region.indices]
        if all(len(claims[key]) == 1 for key in keys):
            sizes |= {key: max(sizes[key], len(c.region)) for key in keys}
    return sizes


def _is_alike(one: Candidate, other: Candidate) -> bool:
    return (one.backend, one.rung) == (other.backend, other.rung)


def _algorithm(candidate: Candidate) -> tuple[str, object]:
    return candidate.backend, dict(candidate.variant).get("algorithm")


def _work(candidate: Candidate) -> Work:
    return candidate.backend, heaviest(candidate.region)
