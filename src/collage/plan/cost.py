"""What an estimator says of a candidate."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Seconds:
    """The time that a candidate adds to one pass over the samples, its cuts included."""

    value: float
    spread: float = 0.0  # how far the value may be off


@dataclass(frozen=True)
class Invalid:
    """The candidate is refused, and never chosen. Unless a subclass says more, it fails."""

    reason: str
    kind: ClassVar[str] = "failed"  # as a plan records it


@dataclass(frozen=True)
class Rejected(Invalid):
    """Its backend's own check does not let the region pass."""

    kind = "rejected"


@dataclass(frozen=True)
class Wrong(Invalid):
    """Its results differ from the host's."""

    kind = "wrong"


@dataclass(frozen=True)
class Starved(Invalid):
    """The candidate ran out of time or memory. That bars it from this run only."""

    kind = "starved"


@dataclass(frozen=True)
class Unknown:
    """The candidate was not priced. It is chosen only where nothing priced can stand in."""

    reason: str
    settled: bool = False  # skipped on purpose, so another run on this model would skip it too


Cost = Seconds | Invalid | Unknown
