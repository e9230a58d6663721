"""How each kind of kernel has fared on this kind of CPU, in this search and in earlier ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from collage.cost.runner import Runner
from collage.files import digest
from collage.plan.candidate import Candidate, Variant

_KIND_KNOBS = ("algorithm", "blocked", "micro_kernel", "rung")  # The others are sizes.
_NEAR = 1.02  # times a layer's best price, which counts as a win
_CONTESTS_A_WIN = 10  # A kind that has had more for each of its wins, and one, is a loser.

Ratios = Mapping[Candidate, float]  # of a measured time to the host's


class Kind(NamedTuple):
    backend: str
    label: str
    knobs: Variant

    @staticmethod
    def of(kernel: Candidate) -> "Kind":
        knobs = tuple(knob for knob in kernel.variant if knob[0] in _KIND_KNOBS)
        return Kind(kernel.backend, kernel.label, knobs)


class Standings:
    """A contest is one layer at one precision, on which several kinds were measured."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._earlier: dict[Kind, tuple[int, int]] = {}
        self._contests: Counter[Kind] = Counter()
        self._wins: Counter[Kind] = Counter()

    def count(self, ratios: Ratios) -> None:
        """Takes all that this search has measured so far."""
        fields: dict[tuple[str, str], dict[Kind, float]] = defaultdict(dict)
        for kernel, ratio in ratios.items():
            field, kind = fields[kernel.region.fingerprint, kernel.rung], Kind.of(kernel)
            field[kind] = min(field.get(kind, ratio), ratio)
        contests = [field for field in fields.values() if len(field) > 1]
        self._contests = Counter(kind for field in contests for kind in field)
        self._wins = Counter(
            kind for own in contests for kind in own if own[kind] <= _NEAR * min(own.values())
        )

    def always_loses(self, kernel: Candidate) -> bool:
        contests, wins = self._tally(Kind.of(kernel))
        return contests >= _CONTESTS_A_WIN * (wins + 1)

    def mostly_wins(self, kernel: Candidate) -> bool:
        contests, wins = self._tally(Kind.of(kernel))
        return 2 * wins > contests

    def keep(self) -> None:
        for kind in self._contests:
            subject = " ".join([kind.backend, kind.label, *(f"{k}={v}" for k, v in kind.knobs)])
            self._runner.cache.put("standing", self._key(kind), subject, self._tally(kind))

    def _tally(self, kind: Kind) -> tuple[int, int]:
        if kind not in self._earlier:
            self._earlier[kind] = self._runner.cache.get("standing", self._key(kind)) or (0, 0)
        contests, wins = self._earlier[kind]
        return contests + self._contests[kind], wins + self._wins[kind]

    def _key(self, kind: Kind) -> str:
        return digest(kind, self._runner.context(kind.backend, kind.label))
