"""Which kernels' prices are worth a second measurement."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from collage.graph.region import Region
from collage.graph.work import operations
from collage.plan.candidate import Candidate

_LUCK = 0.1  # the share by which one measurement of a price may well be off
_MOST_FINALISTS = 3  # for one layer


def heaviest(region: Region) -> int:
    return max(region.nodes, key=operations).index


def finalists(
    kernels: Sequence[list[Candidate]],
    prices: Mapping[str, Sequence[float]],
    on_host: Callable[[Candidate], float],
) -> list[list[Candidate]]:
    """Those that are, or with other luck would be, a layer's best of a rung, and are not sure yet.

    A kernel is given as its instances. `prices` has all that were measured for each key.
    """

    def gain(candidate: Candidate, luck: float = 0.0) -> float:
        return on_host(candidate) - median(prices[candidate.key]) * (1 - luck)

    rivals: dict[tuple[int, str], list[Candidate]] = defaultdict(list)
    for instances in kernels:
        for candidate in instances if prices.get(instances[0].key) else ():
            rivals[heaviest(candidate.region), candidate.rung].append(candidate)
    close: set[str] = set()
    for field in rivals.values():
        leaders = sorted(field, key=gain, reverse=True)[:_MOST_FINALISTS]
        close.update(c.key for c in leaders if gain(c, _LUCK) >= max(gain(leaders[0]), 0))
    return [each for each in kernels if each[0].key in close and not _is_sure(prices[each[0].key])]


def _is_sure(prices: Sequence[float]) -> bool:
    return len(prices) > 2 or (len(prices) == 2 and max(prices) <= (1 + 2 * _LUCK) * min(prices))
