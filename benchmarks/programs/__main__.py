"""Runs unchanged programs under `collage exec`, and checks and times them against themselves.

    python -m benchmarks.programs [LIBRARY ...] [--rounds 5]

Each library gets an environment of its own under build/programs, without Collage. A program is
recorded on one half of Python's manual, as text or printed, and is timed on the other. Libraries
that take a `session` are also given Collage's.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import collage
from benchmarks.menagerie.corpus import passages_of, printed
from benchmarks.menagerie.published import RAPIDOCR
from benchmarks.programs.environments import python_with
from benchmarks.sections import table

ROOT = Path("build/programs").absolute()
APP, SESSIONS = (Path(__file__).with_name(name) for name in ("app.py", "sessions.py"))
TAKE_SESSIONS = ("rapidocr", "optimum")
REQUIREMENTS = {
    "rapidocr": [RAPIDOCR, "onnxruntime"],
    "fastembed": ["fastembed"],
    "optimum": ["optimum[onnxruntime]"],
    "chromadb": ["chromadb", "tokenizers<1"],  # It calls what that version removed.
}
COLLAGE = [sys.executable, "-m", "collage"]
_MINILM_FILES = ["onnx/model.onnx", "config.json", "vocab.txt", "special_tokens_map.json"]
_MINILM_FILES += ["tokenizer.json", "tokenizer_config.json"]
_PAGES, _TEXTS = (8, 3), (96, 48)  # recorded, and timed
_COSINE, _SAME = 0.999, 1e-4
_OFFLINE = {"HF_HUB_OFFLINE": "1", "ANONYMIZED_TELEMETRY": "False", "ORT_DISABLE_TELEMETRY": "1"}


def minilm_folder() -> Path:
    (folder := ROOT / "minilm").mkdir(parents=True, exist_ok=True)
    for file in _MINILM_FILES:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), folder / Path(file).name)
    return folder


def inputs_in(folder: Path, half: int) -> Path:
    folder.mkdir()
    generator = np.random.default_rng(half)
    widths = generator.integers(150, 700, _TEXTS[half]).tolist()
    texts = map(textwrap.shorten, passages_of(half, _TEXTS[half]), widths)
    (folder / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    for number, passage in enumerate(passages_of(half, _PAGES[half])):
        size = 736, int(generator.integers(740, 1000))
        page = printed(passage, size, int(generator.integers(40, 70)), generator)
        pixels = ((page.transpose(1, 2, 0) + 1) * 127.5).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def agreement(found: np.ndarray, expected: np.ndarray, *, is_exact: bool) -> tuple[str, bool]:
    """In words, and whether it is what was asked for. Under a budget, a line may read otherwise."""
    if expected.dtype.kind == "U":
        same = len(set(expected) & set(found))
        is_met = not is_exact or np.array_equal(found, expected)
        return f"{same} of {len(set(expected))} lines", is_met
    if is_exact:
        error = np.abs(found - expected).max() / np.abs(expected).max()
        return f"error {error:.0e}", error < _SAME
    norms = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    cosine = np.mean(np.sum(found * expected, axis=1) / norms)
    return f"cosine {cosine:.5f}", cosine >= _COSINE


def measure(library: str, rounds: int, work: Path) -> tuple[list[str], bool]:
    python = python_with(ROOT / library, REQUIREMENTS[library])
    minilm, output = minilm_folder(), work / "results.npz"

    def run(program: list[object], inputs: Path, **variables: str) -> dict[str, np.ndarray]:
        command = [*program, library, inputs, minilm, output]
        subprocess.run(list(map(str, command)), check=True, env=os.environ | _OFFLINE | variables)
        return dict(np.load(output))

    # The detector's blank rows have no cosine. This is the error that such a cosine allows.
    budget = "error=0.045" if library == "rapidocr" else f"cosine={_COSINE}"
    stores = {work / "exact": [], work / "lowered": ["--accuracy", budget]}
    run([*COLLAGE, "record", work / "recorded", "--", python, APP], inputs_in(work / "seen", 0))
    for store, options in stores.items():
        shutil.copytree(work / "recorded", store)
        command = [*COLLAGE, "optimize", store, "--cache", ROOT / "cache", *options]
        subprocess.run(command, check=True, stdout=sys.stderr)

    unseen = inputs_in(work / "unseen", 1)
    prefixes = [[], *([*COLLAGE, "exec", store, "--"] for store in stores)]
    runs: list[list[dict[str, np.ndarray]]] = [[] for _ in prefixes]
    for number in range(rounds):
        for turn in random.Random(number).sample(range(len(prefixes)), len(prefixes)):
            runs[turn].append(run([*prefixes[turn], python, APP], unseen))
    plain, *served = runs
    share = median(own["in_models"] / own["seconds"] for own in plain)
    cells = [library, f"{median(float(own['seconds']) for own in plain):.2f}", f"{share:.0%}"]
    is_right = True
    for own, is_exact in zip(served, (True, False), strict=True):
        ratios, in_models = (
            np.array([a[key] / b[key] for a, b in zip(plain, own, strict=True)])
            for key in ("seconds", "in_models")
        )
        words, is_met = agreement(own[0]["results"], plain[0]["results"], is_exact=is_exact)
        cells += [f"**{median(ratios):.2f}x** ({min(ratios):.2f}-{max(ratios):.2f})"]
        cells += [f"{median(ratios / in_models):.0%}", words]
        is_right &= is_met
    if library in TAKE_SESSIONS:
        source = str(Path(collage.__file__).parents[1])
        given = run([python, SESSIONS, work / "exact"], unseen, PYTHONPATH=source)
        words, is_met = agreement(given["results"], plain[0]["results"], is_exact=True)
        print(f"{library} with a session of Collage's: {words}")
        is_right &= is_met
    return cells, is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=", ".join(REQUIREMENTS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, lines, verdicts = parser.parse_args(), [], []
    if unknown := set(arguments.libraries) - REQUIREMENTS.keys():
        parser.error(f"there is no program for {min(unknown)}")
    for library in arguments.libraries or REQUIREMENTS:
        with tempfile.TemporaryDirectory() as work:
            cells, is_right = measure(library, arguments.rounds, Path(work))
        lines.append(cells)
        verdicts.append(is_right)
    served = (own for name in ("In fp32", "Under a budget") for own in (name, "Kept", "Agreement"))
    print(table(["", "Plain, s", "In models", *served], lines))
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
