"""Scores a whole model against the host, a sample at a time. These run in a worker."""

import pickle
from collections.abc import Sequence
from pathlib import Path

from collage.confirm.race import Contender, seeded
from collage.errors import summary
from collage.plan.accuracy import Score
from collage.precision.budget import Budget
from collage.precision.metrics import Array
from collage.runtime.ort import Feeds


def write_expected(
    host: Contender, samples: Sequence[Feeds], path: Path, threads: int
) -> str | None:
    """The host's outputs, for all the plans to come. Gives why it cannot run a sample, if so."""
    with seeded(host, threads) as run, path.open("wb") as file:
        for feeds in samples:
            try:
                outputs = run(feeds)
            except Exception as error:
                return summary(error)
            pickle.dump(outputs, file, pickle.HIGHEST_PROTOCOL)
    return None


def scores_of(
    contender: Contender, path: Path, samples: Sequence[Feeds], budget: Budget, threads: int
) -> list[Score]:
    """Against the outputs in that file. A sample on which the contender raises fails it."""
    tallies: list[list[Array | None]] = []
    with seeded(contender, threads) as run, path.open("rb") as file:
        for feeds in samples:
            expected = pickle.load(file)
            try:
                actual = run(feeds)
            except Exception:
                tallies.append([None] * len(budget.rules))
            else:
                tallies.append(budget.tallies(actual, expected))
    return budget.scores(tallies)
