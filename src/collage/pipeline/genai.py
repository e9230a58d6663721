"""Optimises a folder of onnxruntime-genai's, and writes another that it opens in the same way."""

import json
import shutil
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from collage.bundle.folder import check_destination
from collage.errors import InputError, summary
from collage.files import check_parent, read_text, replacing
from collage.pipeline.api import optimize
from collage.pipeline.narrow_caches import with_narrow_caches
from collage.pipeline.options import Keywords, Options
from collage.pipeline.result import Result
from collage.precision.samples import FEWEST
from collage.runtime import ort
from collage.runtime.manifest import read_manifest

CONFIG = "genai_config.json"

_BUNDLE = "bundle"
_MOST_TOKENS, _MOST_PROMPTS = 129, 16  # The search takes no more.
_MADE_UP = "The prompts were made up: pass --inputs a folder of .txt files to check on real ones."
_LARGEST_COPY = 64 << 20  # bytes of a file beside the model. Larger ones are weights.


@dataclass(frozen=True)
class GenaiFolder:
    path: Path
    config: Any

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / CONFIG).is_file()

    @staticmethod
    def open(path: Path) -> "GenaiFolder":
        try:
            folder = GenaiFolder(path, json.loads(read_text(path / CONFIG, "configuration")))
            parts = [k for k, v in folder.config["model"].items() if isinstance(v, dict)]
            is_optimized = folder.model.parent.name == _BUNDLE
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path / CONFIG} names no decoder's file ({summary(error)}): export it again."
            ) from None
        if others := [
            name for name in parts if name in ("encoder", "embedding", "vision", "speech")
        ]:
            raise InputError(
                f"{path} has a second model ({others[0]}): only decoders can be optimised."
            )
        if is_optimized:
            raise InputError(f"{path} is optimised already: name the folder that it was made from.")
        return folder

    @property
    def decoder(self) -> Any:
        return self.config["model"]["decoder"]

    @property
    def model(self) -> Path:
        return self.path / str(self.decoder["filename"])

    @property
    def presents(self) -> dict[str, str]:
        """The output for each input that is a cache."""
        inputs, outputs = self.decoder["inputs"], self.decoder["outputs"]
        return {
            inputs[f"past_{side}_names"] % layer: outputs[f"present_{side}_names"] % layer
            for layer in range(self.decoder["num_hidden_layers"])
            for side in ("key", "value")
        }


def optimize_folder(
    folder: GenaiFolder, output: Path, *, fallback: bool = True, **keywords: Unpack[Keywords]
) -> Result:
    """Its `inputs` are text files, each of which is a prompt."""
    if keywords.get("shape") or keywords.get("freeze"):
        raise InputError("A decoder's sizes change with each step: leave out --shape and --freeze.")
    keywords["portable"] = True
    threads = Options(**keywords).resolved_target().threads
    _check_output(output)
    given: Any = keywords.get("inputs")
    prompts = _prompts(folder, [given] if isinstance(given, str | PathLike) else given or ())
    samples = list(_samples(folder, prompts or _made_up_prompts(folder), threads))
    keywords["inputs"], result = samples, None
    has_wide_caches = all(samples[0][name].dtype == np.float32 for name in folder.presents)
    if keywords.get("accuracy") is not None and len(samples) >= FEWEST and has_wide_caches:
        result = with_narrow_caches(folder.model, folder.presents, keywords)
    result = result or optimize(folder.model, **keywords)
    result.save(output / _BUNDLE, fallback=fallback)
    _write_beside(folder, output)
    return result if prompts else replace(result, notes=[*result.notes, _MADE_UP])


def _check_output(output: Path) -> None:
    check_parent(output)
    is_ours = (output / _BUNDLE).is_dir()
    if output.is_file() or (output.is_dir() and any(output.iterdir()) and not is_ours):
        raise InputError(
            f"{output} holds something else, and was left untouched: name a new folder."
        )
    check_destination(output / _BUNDLE)


def _prompts(folder: GenaiFolder, sources: Sequence[Any]) -> list[list[int]]:
    paths = [Path(source) for source in sources]
    files = [
        f for p in paths for f in (sorted(p.glob("[!.]*.[tT][xX][tT]")) if p.is_dir() else [p])
    ]
    if sources and not files:
        raise InputError(f"{paths[0]} holds no prompts: save each one as a .txt file.")
    texts = {file: read_text(file, "prompt") for file in files[:_MOST_PROMPTS]}
    if not texts:
        return []
    try:
        import onnxruntime_genai

        tokenizer = onnxruntime_genai.Tokenizer(onnxruntime_genai.Model(str(folder.path)))
    except ImportError:
        raise InputError("Prompts need a tokenizer: pip install onnxruntime-genai.") from None
    except RuntimeError as error:
        raise InputError(f"onnxruntime-genai cannot open {folder.path}: {summary(error)}") from None
    most = min(_MOST_TOKENS, folder.config["model"].get("context_length", _MOST_TOKENS))
    prompts = {file: tokenizer.encode(text)[:most].tolist() for file, text in texts.items()}
    for file in (file for file, tokens in prompts.items() if len(tokens) < 2):
        raise InputError(f"The prompt {file} has under two tokens: write more, or remove it.")
    return list(prompts.values())


def _made_up_prompts(folder: GenaiFolder) -> list[list[int]]:
    count = min(_MOST_TOKENS, folder.config["model"].get("context_length", _MOST_TOKENS))
    words = folder.config["model"].get("vocab_size", 2)
    tokens = np.random.default_rng(0).integers(words, size=count).tolist()
    return [tokens, tokens[count // 3 :]]


def _samples(
    folder: GenaiFolder, prompts: Sequence[list[int]], threads: int
) -> Iterator[ort.Feeds]:
    """Each prompt but for its last token, and then the step for that token, on the real cache."""
    try:
        session = ort.open_session(folder.model, ort.session_options(threads))
        decoder, names = folder.decoder, [output.name for output in session.get_outputs()]
        presents = folder.presents
        types = {argument.name: ort.dtype_of(argument.type) for argument in session.get_inputs()}
        empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]))

        def feeds(tokens: list[int], first: int, cache: ort.Feeds) -> ort.Feeds:
            rows = {"input_ids": tokens[first:], "attention_mask": [1] * len(tokens)}
            rows["position_ids"] = list(range(first, len(tokens)))
            given = {decoder["inputs"].get(key): [row] for key, row in rows.items()} | dict(cache)
            return {name: np.asarray(given[name], dtype) for name, dtype in types.items()}

        for tokens in prompts:
            yield (prompt := feeds(tokens[:-1], 0, dict.fromkeys(presents, empty)))
            outputs = dict(zip(names, session.run(None, prompt), strict=True))
            yield feeds(tokens, len(tokens) - 1, {n: outputs[own] for n, own in presents.items()})
    except Exception as error:
        if not (ort.has_raised(error) or isinstance(error, KeyError | TypeError)):
            raise
        raise InputError(
            f"{folder.model} does not run as {CONFIG} describes it ({summary(error)}): "
            "pass the model itself, with --portable and --inputs of its own."
        ) from None


def _write_beside(folder: GenaiFolder, output: Path) -> None:
    """The tokenizer's files, and last the configuration that names the bundle."""
    for file in folder.path.iterdir():
        is_model = file.name.startswith(folder.model.name) or file.name == CONFIG
        if file.is_file() and not is_model and file.stat().st_size <= _LARGEST_COPY:
            shutil.copyfile(file, output / file.name)
    (step,), config = read_manifest(output / _BUNDLE).steps, deepcopy(folder.config)
    decoder = config["model"]["decoder"]
    decoder["filename"] = f"{_BUNDLE}/{step.file}"
    if step.library:
        decoder.setdefault("session_options", {}).update(
            custom_ops_library=f"{_BUNDLE}/{step.library}",
            graph_optimization_level="ORT_DISABLE_ALL",  # It is optimised already.
            enable_mem_pattern=False,  # No two steps have the same shapes.
        )
    with replacing(output / CONFIG) as partial:
        partial.write_text(json.dumps(config, indent=4), encoding="utf-8")
