"""The estimator that asks the cache first."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache

from collage.cost.cache import Cache
from collage.cost.estimator import Estimator, pairs
from collage.files import digest
from collage.plan.candidate import Candidate
from collage.plan.cost import Cost, Invalid, Seconds, Starved, Unknown
from collage.workers.local import OUT_OF_MEMORY

# Release 0.1.0 stored these as failures.
_STARVED = re.compile(rf"it did not finish in|crashed \(Killed|{OUT_OF_MEMORY.pattern}")


@dataclass
class CachedEstimator:
    """Asks another estimator only for what the cache lacks."""

    inner: Estimator
    cache: Cache
    context: Callable[
        [str, str], object
    ]  # for a backend and a label, all else that costs depend on
    # The budget, and all that competes for it. A run that repeats them would get no further.
    search_terms: object = None
    is_disturbed: Callable[[], bool] = bool  # From then on, answers hold for this run only.
    hits: int = 0  # distinct candidates that an earlier run priced, not counting the host's
    _known: dict[str, Cost | None] = field(default_factory=dict, init=False, repr=False)

    def estimate(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, Cost]]:
        known, context = self._known, cache(self.context)
        for candidate in candidates:
            if candidate.key not in known:
                own = context(candidate.backend, candidate.label)
                found = known[candidate.key] = self._look_up(candidate, own)
                self.hits += isinstance(found, Seconds | Invalid) and not candidate.on_host
        yield from ((c, cost) for c in candidates if (cost := known[c.key]) is not None)
        missing = [candidate for candidate in candidates if known[candidate.key] is None]
        for candidate, cost in pairs(self.inner.estimate(missing) if missing else ()):
            if known[candidate.key] != cost:  # A second measurement replaces the first.
                self._keep(candidate, cost, context(candidate.backend, candidate.label))
            yield candidate, cost

    def _keep(self, candidate: Candidate, cost: Cost, context: object) -> None:
        is_open = isinstance(cost, Unknown) and not cost.settled
        if is_open and self.search_terms is None:
            return
        self._known[candidate.key] = cost
        if not (isinstance(cost, Starved) or self.is_disturbed()):
            shared, own = _keys(candidate, context)
            key = shared if isinstance(cost, Seconds) else own
            key = digest(key, self.search_terms) if is_open else key
            self.cache.put("cost", key, _subject(candidate), asdict(cost))

    def _look_up(self, candidate: Candidate, context: object) -> Cost | None:
        shared, own = _keys(candidate, context)
        # A failure here outranks another model's time, which in turn outranks a skip.
        verdict = self.cache.get("cost", own)
        if verdict and "settled" not in verdict:
            if not _STARVED.search(verdict["reason"]):
                return Invalid(**verdict)
            verdict = None
        if seconds := self.cache.get("cost", shared):
            return Seconds(**seconds)
        verdict = verdict or self.cache.get("cost", digest(own, self.search_terms))
        return Unknown(**verdict) if verdict else None


def _keys(candidate: Candidate, context: object) -> tuple[str, str]:
    """Where a time is kept, and where a failure or a skip is: those depend on the model."""
    shared = digest(candidate.key, context)
    return shared, digest(shared, candidate.region.graph.sha256)


def _subject(candidate: Candidate) -> str:
    ops: Iterable[str] = [node.op for node in candidate.region.nodes[:4]]
    knobs = (f"{name}={value}" for name, value in candidate.variant)
    more = ["..."] * (len(candidate.region) > 4)
    return " ".join([f"{candidate.backend}:", *ops, *more, *knobs])
