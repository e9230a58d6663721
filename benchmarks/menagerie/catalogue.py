"""The models by name, and their folders on disk."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from . import detector, published, speech, text, vision
from .specimen import Specimen

DEFAULT_ROOT = Path("build/menagerie")

RECIPES: dict[str, Callable[[], Specimen]] = {
    "resnet18": vision.resnet18,
    "resnet50": vision.resnet50,
    "resnext50": vision.resnext50,
    "mobilenetv2": vision.mobilenetv2,
    "dcgan": vision.dcgan,
    "resnet50_3d": vision.resnet50_3d,
    "resnet50_int8": vision.resnet50_int8,
    "bert": text.bert,
    "gpt2": text.gpt2,
    "minilm": text.minilm,
    "minilm_int8": text.minilm_int8,
    "whisper": speech.whisper,
    "piper": speech.piper,
    "kokoro": speech.kokoro,
}
NAMES = tuple(RECIPES)

# These have much besides plain products and convolutions, or come in another form.
_SHIPPED: dict[str, Callable[[], Specimen]] = {
    "ocr_detector": published.ocr_detector,
    "ocr_recognizer": published.ocr_recognizer,
    "silero_vad": published.silero_vad,
    "detr": vision.detr,
    "vit": vision.vit,
    "yolo": detector.yolo,
    "minilm_fused": text.minilm_fused,
    "minilm_fp16": text.minilm_fp16,
    "minilm_padded": text.minilm_padded,
}
SHIPPED = tuple(_SHIPPED)
RECIPES |= _SHIPPED | {"mnist": vision.mnist}  # That is for quick tests, and too small to time.


@dataclass(frozen=True)
class Entry:
    """A built model. Samples are .npz files keyed by input name."""

    name: str
    model: Path
    tune: Path
    races: tuple[Path, ...]
    weights: str  # a Hugging Face repo id, or "seeded"


def build(name: str, root: Path = DEFAULT_ROOT) -> Entry:
    """Return the model in `root / name`, building it first if that folder does not exist."""
    if name not in RECIPES:
        raise ValueError(f"No model named {name!r}: choose from {', '.join(RECIPES)}")
    folder = root / name
    if not folder.exists():
        _write(RECIPES[name](), folder)
    return Entry(
        name=name,
        model=folder / "model.onnx",
        tune=folder / "tune.npz",
        races=tuple(sorted(folder.glob("race_*.npz"))),
        weights=(folder / "weights.txt").read_text().strip(),
    )


def _write(specimen: Specimen, folder: Path) -> None:
    """Write the folder whole or not at all, so that its presence means that it is complete."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        onnx.save(specimen.model, draft / "model.onnx")
        (draft / "weights.txt").write_text(specimen.weights + "\n")
        np.savez(draft / "tune.npz", allow_pickle=False, **specimen.tune)
        for index, sample in enumerate(specimen.races):
            np.savez(draft / f"race_{index}.npz", allow_pickle=False, **sample)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another process got there first
                raise
