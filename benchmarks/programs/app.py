"""Ordinary programs on four libraries. Nothing here knows of Collage.

    python app.py LIBRARY INPUTS MINILM RESULTS.npz

Each makes one pass over the inputs to warm up, and one that is timed.
"""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

BATCH = 8


def rapidocr(inputs, minilm):
    from rapidocr import RapidOCR

    return reading(inputs, RapidOCR())


def reading(inputs, engine):
    return lambda: [text for page in sorted(inputs.glob("*.png")) for text in engine(page).txts]


def fastembed(inputs, minilm):
    from fastembed import TextEmbedding

    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=minilm)
    return in_batches(inputs, lambda texts: list(model.embed(texts)))


def optimum(inputs, minilm):
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    model = ORTModelForFeatureExtraction.from_pretrained(minilm, file_name="model.onnx")
    return embedding(inputs, minilm, model)


def embedding(inputs, minilm, model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(minilm)

    def embed(texts):
        tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        return model(**tokens).last_hidden_state[:, 0]

    return in_batches(inputs, embed)


def chromadb(inputs, minilm):
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed = ONNXMiniLM_L6_V2()
    embed.DOWNLOAD_PATH, embed.EXTRACTED_FOLDER_NAME = minilm.parent, minilm.name
    return in_batches(inputs, embed)


def in_batches(inputs, embed):
    texts = (inputs / "texts.txt").read_text(encoding="utf-8").splitlines()
    return lambda: np.concatenate(
        [embed(texts[i : i + BATCH]) for i in range(0, len(texts), BATCH)]
    )


def timed(one_pass):
    """Its results, its seconds, and those of them that its models take."""
    one_pass()
    usual, calls = onnxruntime.InferenceSession.run, []

    def run(*arguments, **keywords):
        start = time.perf_counter()
        outputs = usual(*arguments, **keywords)
        calls.append(time.perf_counter() - start)
        return outputs

    onnxruntime.InferenceSession.run = run
    start = time.perf_counter()
    return {"results": one_pass(), "seconds": time.perf_counter() - start, "in_models": sum(calls)}


PROGRAMS = {program.__name__: program for program in (rapidocr, fastembed, optimum, chromadb)}

if __name__ == "__main__":
    library, *paths, output = sys.argv[1:]
    np.savez(output, **timed(PROGRAMS[library](*map(Path, paths))))
