"""Transformers that read English."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from .export import export
from .specimen import Sample, Specimen

TUNE_LENGTH = 128
# Real text seldom has a round length, so only some of these divide by a vector's width.
RACE_LENGTHS = (75, 112, 141, 184)
AXES = {0: "batch", 1: "length"}

TUNE_TEXT = """The ferry left the harbour a little after six, while the fish market was still
hosing down its tables. Most of the passengers were nurses and builders who made the crossing
every day, and they went straight to the warm seats beside the engine room. Marta stayed on deck.
She had not seen the island for eleven years, and she wanted to watch it come out of the fog: first
the radio mast, then the church, and last the row of yellow houses where her grandmother had kept
bees. A deckhand offered her coffee from his flask and asked whether she was on holiday. She said
that she had come to sell a house. He nodded, and told her that everyone said so on the way out, but
that he had carried a good many of them back to fetch their furniture."""

RACE_TEXT = """A town that draws its water from a river has to plan for the driest month, not for
the average year. Engineers begin with the oldest records they can find, which may be no more than
marks painted on a bridge, and work out how low the flow is likely to fall once in a century. They
then compare that figure with what homes, farms and factories use on a hot day. If there is a gap,
the town can build a reservoir, drill for groundwater, or persuade people to use less. The last of
these is usually the cheapest, because old pipes lose as much as a quarter of what they carry, and
mending them needs no new land. Finding the leaks is slow work. Crews go out at night, when the
streets are quiet and the taps are shut, and listen at each valve for the hiss of escaping water.
A good listener can place a crack to within a metre. Newer systems leave microphones in the ground
all year and compare their recordings by computer, but somebody still has to dig the hole, and the
road is always busiest exactly where the pipe has broken."""


def minilm() -> Specimen:
    return _minilm("onnx/model.onnx")


def minilm_int8() -> Specimen:
    return _minilm("onnx/model_quantized.onnx")


def minilm_fused() -> Specimen:
    """After ONNX Runtime's transformer optimiser."""
    from onnxruntime.transformers.optimizer import optimize_model

    plain = minilm()
    return replace(plain, model=optimize_model(plain.model, "bert", 12, 384, opt_level=0).model)


def minilm_fp16() -> Specimen:
    """By ONNX Runtime's converter. Its inputs and outputs keep their types."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel((plain := minilm()).model)
    converted.convert_float_to_float16(keep_io_types=True)
    return replace(plain, model=converted.model)


def minilm_padded() -> Specimen:
    """Batches of 32 texts, each padded to the longest."""

    def batch(sample: Sample) -> Sample:
        longest = sample["input_ids"].shape[1]
        is_text = np.arange(longest) < np.linspace(longest // 8, longest, 32)[:, None]
        return {name: array * is_text for name, array in sample.items()}

    plain = minilm()
    return replace(plain, tune=batch(plain.tune), races=list(map(batch, plain.races[:2])))


def bert() -> Specimen:
    from transformers import AutoModel

    repo = "google-bert/bert-base-uncased"
    module = AutoModel.from_pretrained(repo, add_pooling_layer=False, attn_implementation="eager")
    tune, *races = _samples(repo, "input_ids", "attention_mask", "token_type_ids")
    model = export(module, "last_hidden_state", AXES, tune, _padded_pair(races[0]))
    return Specimen(model, repo, tune, races)


def gpt2() -> Specimen:
    from transformers import AutoModelForCausalLM

    repo = "openai-community/gpt2"
    module = AutoModelForCausalLM.from_pretrained(repo, attn_implementation="eager")
    tune, *races = _samples(repo, "input_ids", "attention_mask")
    model = export(module, "logits", AXES, tune, _padded_pair(races[0]), use_cache=False)
    return Specimen(model, repo, tune, races)


def _minilm(file: str) -> Specimen:
    repo = "Xenova/all-MiniLM-L6-v2"
    tune, *races = _samples(repo, "input_ids", "attention_mask", "token_type_ids")
    return Specimen(onnx.load(hf_hub_download(repo, file)), repo, tune, races)


def _samples(repo: str, *inputs: str) -> list[Sample]:
    """Return the tuning sample, then the races."""
    return encoded(
        repo, inputs, [(TUNE_TEXT, TUNE_LENGTH), *((RACE_TEXT, n) for n in RACE_LENGTHS)]
    )


def encoded(repo: str, inputs: Sequence[str], texts: Iterable[tuple[str, int]]) -> list[Sample]:
    """Return each text, cut to its number of tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()

    def encode(text: str, length: int) -> Sample:
        tokenizer.enable_truncation(length)
        tokens = tokenizer.encode(" ".join(text.split()))
        assert len(tokens) == length, f"the text is shorter than {length} tokens"
        fields = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        return {name: np.array([fields[name]], np.int64) for name in inputs}

    return [encode(*each) for each in texts]


def _padded_pair(sample: Sample) -> Sample:
    """Return a batch of two, one partly masked, to show that a trace froze neither."""
    pair = {name: np.repeat(array, 2, axis=0) for name, array in sample.items()}
    pair["attention_mask"][1, -10:] = 0
    return pair
