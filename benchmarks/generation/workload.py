"""What each model is recorded on, timed on and judged on. The last two are unseen by the search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.generation.contender import SPEECH
from benchmarks.generation.exports import MODELS
from benchmarks.menagerie import build, corpus

_NEW = 32  # tokens
_LONGEST_TRANSCRIPT = 200


class Call(NamedTuple):
    prompt: Any
    count: int
    forced: Sequence[int] = ()


@dataclass(frozen=True)
class Workload:
    texts: Sequence[str]
    recorded: Sequence[Call]
    timed: Sequence[Call]
    free: Sequence[Call]  # whose tokens are compared
    continued: Sequence[Call]  # with the text's own next tokens
    words: Callable[[Sequence[int]], list[str]]

    def forced(self, exact: Callable[[Call], Any]) -> list[Call]:
        """Where a text has no continuation of its own, the exact model's stands in."""
        outputs = ((call, exact(call)[0]) for call in self.free)
        return list(self.continued) or [Call(c.prompt, len(own), own) for c, own in outputs]


def workload_of(model: str) -> Workload:
    from transformers import AutoTokenizer

    (repo, task), texts = MODELS[model], corpus.passages_of(0, 8)
    tokenizer = AutoTokenizer.from_pretrained(repo)

    def words(tokens: Sequence[int]) -> list[str]:
        text = tokenizer.decode(tokens, skip_special_tokens=True).lower()
        return "".join(x for x in text if x.isalnum() or x.isspace()).split()

    if task == SPEECH:
        seen, unseen = (
            [
                Call(*np.load(file)["input_features"], _LONGEST_TRANSCRIPT)
                for file in sorted(folder.iterdir())
            ]
            for folder in corpus.samples_of(build("whisper"))
        )
        return Workload((), seen, [unseen[3], unseen[6]], unseen, (), words)
    seen, unseen = ([tokenizer.encode(x) for x in corpus.passages_of(half, 8)] for half in (0, 1))
    long = [token for tokens in unseen for token in tokens]
    continued = [Call(tokens[:64], 64, tokens[64:128]) for tokens in unseen]
    return Workload(
        texts,
        [Call(tokens[: 100 + 20 * number], 12) for number, tokens in enumerate(seen)],
        [Call(long[:256], 1), *(Call(long[: context - _NEW], _NEW) for context in (128, 1024))],
        [Call(tokens[:64], _NEW) for tokens in unseen[:4]],
        continued if task == "text-generation" else (),
        words,
    )
