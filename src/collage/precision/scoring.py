"""Scores a whole model against the host, a sample at a time. This runs in a worker."""

from collections.abc import Sequence

from collage.confirm.race import Contender, seeded
from collage.errors import summary
from collage.plan.accuracy import Score
from collage.precision.budget import Budget
from collage.precision.metrics import Array
from collage.runtime.ort import Feeds


def scores_of(
    contender: Contender, host: Contender, samples: Sequence[Feeds], budget: Budget, threads: int
) -> list[Score] | str:
    """Or why the host cannot run a sample. A sample on which the contender raises fails it."""
    tallies: list[list[Array | None]] = []
    with seeded(host, threads) as reference, seeded(contender, threads) as run:
        for feeds in samples:
            try:
                expected = reference(feeds)
            except Exception as error:
                return summary(error)
            try:
                actual = run(feeds)
            except Exception:
                tallies.append([None] * len(budget.rules))
            else:
                tallies.append(budget.tallies(actual, expected))
    return budget.scores(tallies)
