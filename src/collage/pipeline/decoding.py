"""Chooses a decoder's samples. It has two workloads: a prompt, and the many steps that follow it.

Only a few are taken, and short ones, so that a long context does not lengthen the search.
"""

from collections.abc import Sequence

import numpy as np

from collage.cost.timing import Weighted
from collage.precision.samples import FEWEST, spread
from collage.runtime.ort import Feeds

_STEPS_A_PROMPT = 32  # With more, the noise of the steps hides what a variant saves the prompt.
_MOST_TOKENS = 128  # of a prompt
_MOST_PROMPTS, _MOST_STEPS = 16, 64
_STEP_BYTES, _ALL_STEPS_BYTES = 64 << 20, 256 << 20


def timed_calls(samples: Sequence[Feeds]) -> list[Feeds]:
    """A usual step and a usual prompt, each with its weight."""
    kinds = [
        (own, weight)
        for own, weight in zip(_sorted(samples), (_STEPS_A_PROMPT, 1), strict=True)
        if own
    ]
    mean = np.mean([weight for _, weight in kinds])
    return [Weighted(own[len(own) // 2], float(weight / mean)) for own, weight in kinds]


def other_calls(samples: Sequence[Feeds], timed: Sequence[Feeds]) -> list[Feeds]:
    """A step and a prompt of other sizes, to check on. Their inputs' sizes depend on each other."""
    known = set(map(_bytes, timed))
    steps, prompts = _sorted(samples)
    kinds = steps, [_shortened(feeds, max(_tokens(feeds) // 3, 1)) for feeds in prompts]
    unknown = ([feeds for feeds in own if _bytes(feeds) not in known] for own in kinds)
    return [own[0] for own in unknown if own]


def judged_calls(samples: Sequence[Feeds]) -> list[Feeds]:
    """For an accuracy budget. Prompts come first, as they also show what a lowered cache does."""
    steps, prompts = _sorted(samples)
    prompts = spread(prompts[::-1], _MOST_PROMPTS)
    is_mostly_prompts = sum(map(_tokens, prompts)) >= 4 * _MOST_TOKENS
    room = _ALL_STEPS_BYTES // max([1, *map(_bytes, steps)])
    wanted = min(room, len(prompts) if is_mostly_prompts else _MOST_STEPS)
    return [*prompts, *spread(steps, max(wanted, 2 * FEWEST))]


def _sorted(samples: Sequence[Feeds]) -> tuple[list[Feeds], list[Feeds]]:
    """The steps and the prompts, by size."""
    by_size = sorted(samples, key=_bytes)
    steps = [feeds for feeds in by_size if not _is_prompt(feeds)]
    small = sum(_bytes(feeds) <= _STEP_BYTES for feeds in steps)
    prompts = [_shortened(feeds) for feeds in by_size if _is_prompt(feeds)]
    return steps[: max(small, FEWEST)], prompts


def _bytes(feeds: Feeds) -> int:
    return sum(np.asarray(x).nbytes for x in feeds.values())


def _tokens(feeds: Feeds) -> int:
    """The new ones. Masks also cover the past."""
    rows = (x for x in map(np.asarray, feeds.values()) if x.ndim == 2 and x.dtype.kind == "i")
    return min((x.shape[1] for x in rows), default=1)


def is_first(feeds: Feeds) -> bool:
    return not all(map(np.size, feeds.values()))


def _is_prompt(feeds: Feeds) -> bool:
    return is_first(feeds) or _tokens(feeds) > 1


def _shortened(feeds: Feeds, most: int = _MOST_TOKENS) -> Feeds:
    """A prompt's start is a prompt too, if it is only rows of tokens and an empty past."""
    tokens, filled = _tokens(feeds), {name: x for name, x in feeds.items() if np.size(x) > 1}
    if not is_first(feeds) or any(np.shape(x)[1:] != (tokens,) for x in filled.values()):
        return feeds
    return {
        **feeds,
        **{name: np.ascontiguousarray(x[:, :most]) for name, x in filled.items()},
    }
