"""Generates text with a key-value cache, on a bundle and on ONNX Runtime.

    python -m benchmarks.decoder [distilgpt2|smollm2] [--seconds 60] [--budget 300]

The tokens must be the same. Whole generations then race in interleaved rounds, on a prompt that
the bundle was not tuned on. Each side runs three sessions, as two sessions of one file can differ
by several percent in work that waits for memory. Needs torch and transformers.
"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import collage
from benchmarks.menagerie.specimen import OPSET, Array, Sample
from collage.cost.timing import paired_ratio, race
from collage.runtime import ort

REPOS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
NEW_TOKENS = 48
SESSIONS = 3
TUNE_PROMPT = "The ferry left the harbour a little after six, while"
RACE_PROMPT = "A town that draws its water from a river has to plan for the driest month, because"


class WithPast(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def cache_names(tense: str, cache: list[Array]) -> list[str]:
    return [f"{tense}.{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(cache))]


def feeds_for(tokens: list[int], cache: list[Array]) -> Sample:
    past = cache[0].shape[2]
    return {
        "input_ids": np.array([tokens], np.int64),
        "attention_mask": np.ones((1, past + len(tokens)), np.int64),
        "position_ids": np.arange(past, past + len(tokens), dtype=np.int64)[None],
        **dict(zip(cache_names("past", cache), cache, strict=True)),
    }


def blank_cache(config: Any, length: int) -> list[Array]:
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = 1, heads, length, config.hidden_size // config.num_attention_heads
    return [np.zeros(shape, np.float32) for _ in range(2 * config.num_hidden_layers)]


def export(model: Any, path: Path) -> None:
    cache = blank_cache(model.config, 2)
    example, present = feeds_for([1, 2, 3], cache), cache_names("present", cache)
    axes = {key: {0: "batch", 1: "new"} for key in ["input_ids", "position_ids", "logits"]}
    axes["attention_mask"] = {0: "batch", 1: "all"}
    axes |= {key: {0: "batch", 2: "past"} for key in cache_names("past", cache)}
    axes |= {key: {0: "batch", 2: "all"} for key in present}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # PyTorch's tokens settle these.
        torch.onnx.export(
            WithPast(model).eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(path),
            input_names=list(example),
            output_names=["logits", *present],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )


def generate(session: Any, config: Any, prompt: list[int]) -> list[Sample]:
    """The feeds of each greedy step. The first has an empty past."""
    steps = [feeds_for(prompt, blank_cache(config, 0))]
    for _ in range(NEW_TOKENS):
        logits, *cache = session.run(None, steps[-1])
        steps.append(feeds_for([int(logits[0, -1].argmax())], cache))
    return steps


def tokens_of(steps: list[Sample]) -> list[int]:
    return [int(token) for feeds in steps for token in feeds["input_ids"][0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=REPOS, default="distilgpt2")
    parser.add_argument("--seconds", type=float, default=60, help="of the race; 0 for none")
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--strategy", default="search")
    parser.add_argument("--backends")
    options = vars(parser.parse_args())
    repo, seconds = REPOS[options.pop("model")], options.pop("seconds")
    tokenizer = AutoTokenizer.from_pretrained(repo)
    tune, prompt = map(tokenizer.encode, (TUNE_PROMPT, RACE_PROMPT))
    model = AutoModelForCausalLM.from_pretrained(repo, attn_implementation="eager", dtype="float32")
    with tempfile.TemporaryDirectory() as name:
        path, bundle = Path(name, "model.onnx"), Path(name, "bundle")
        export(model, path)
        steps = generate(ort.open_session(path, ort.session_options(1)), model.config, tune)
        result = collage.optimize(path, inputs=steps[::12], progress=print, **options)
        result.save(bundle)
        print(*result.notes, f"Share of time: {result.shares}", sep="\n")
        threads = result.plan.target.threads
        loaders = {
            "ort": lambda: ort.open_session(path, ort.session_options(threads)),
            "collage": lambda: collage.load(bundle),
        }
        runs = {
            f"{side}{copy}": partial(generate, load(), model.config)
            for copy in range(SESSIONS)
            for side, load in loaders.items()
        }
        ours, hosts = (tokens_of(runs[name](prompt)) for name in ("collage0", "ort0"))
        torchs = model.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, eos_token_id=None
        )
        are_same = ours == hosts == torchs[0].tolist()
        print(repr(tokenizer.decode(ours)))
        print(f"The tokens {'equal' if are_same else 'differ from'} ONNX Runtime's and PyTorch's.")
        if not (are_same and seconds):
            return int(not are_same)
        raced = race(runs, [prompt], seconds)
    times = {
        side: np.mean([raced[f"{side}{copy}"] for copy in range(SESSIONS)], axis=0).tolist()
        for side in loaders
    }
    speedup = paired_ratio(times["ort"], times["collage"])
    for side, rounds in times.items():
        print(f"{side}: {NEW_TOKENS / median(rounds):.1f} tokens a second")
    print(f"Speed-up: {speedup.value:.2f}x (95% interval {speedup.low:.2f}-{speedup.high:.2f})")
    return int(speedup.high < 1)


if __name__ == "__main__":
    sys.exit(main())
