"""What a plan records of a search under an accuracy budget."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.errors import InputError


@dataclass(frozen=True)
class Score:
    """One output against one rule of the budget."""

    output: str  # empty for the user's own distance, which sees all outputs
    metric: str
    limit: float
    value: float | None = None  # None where it was not measured
    bound: float | None = None  # the worst to expect of as many other samples


@dataclass(frozen=True)
class Tradeoff:
    """A point of the frontier, as the search predicts it."""

    limit: float | None  # of the tightest rule, that would buy it. None for the exact plan.
    cost: float
    lowered: int  # regions
    chosen: bool = False


@dataclass(frozen=True)
class Accuracy:
    scores: tuple[Score, ...]  # the tightest rule first
    calibration_samples: int
    held_out_samples: int
    frontier: tuple[Tradeoff, ...] = ()


@dataclass(frozen=True, eq=False)
class Channels:
    """What calibration found in a layer's input: each channel's mean and standard deviation."""

    means: NDArray[Any]
    spreads: NDArray[Any]

    def to_text(self) -> str:
        return base64.b64encode(np.stack([self.means, self.spreads]).astype("<f4").data).decode()

    @staticmethod
    def from_text(text: str) -> "Channels":
        try:
            means, spreads = table = np.frombuffer(base64.b64decode(text), "<f4").reshape(2, -1)
        except ValueError:
            table = np.array(np.nan)
        if not np.isfinite(table).all():
            raise InputError("The plan's calibration is damaged: run `collage partition` again.")
        return Channels(means, spreads)
