"""One rule of accuracy for every contender, with a measure that suits the model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from collage.confirm.accuracy import error
from collage.confirm.reference import NOISE_FACTOR, disturbed_outputs
from collage.runtime.ort import Feeds

Outputs = Sequence[Sequence[NDArray[Any]]]  # of each sample

_FRAME, _HOP = 1024, 256  # audio samples


def cosine_distance(found: NDArray[Any], expected: NDArray[Any]) -> float:
    a, b = (x.astype(np.float64).ravel() for x in (found, expected))
    return max(1 - float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b))), 0.0)


def spectral_distance(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """Between magnitude spectrograms, over the expected one's norm. A drift in phase is free."""
    frames = (sliding_window_view(x.ravel(), _FRAME)[::_HOP] for x in (found, expected))
    a, b = (np.abs(np.fft.rfft(each * np.hanning(_FRAME))) for each in frames)
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


@dataclass(frozen=True)
class Measure:
    name: str
    distance: Callable[[NDArray[Any], NDArray[Any]], float]
    least_limit: float

    def between(self, found: Outputs, expected: Outputs) -> float:
        """The worst over all samples and outputs."""
        pairs = (
            pair
            for sample in zip(found, expected, strict=True)
            for pair in zip(*sample, strict=True)
        )
        with np.errstate(all="ignore"):
            distances = [self.distance(a, b) if a.shape == b.shape else math.inf for a, b in pairs]
        return float(np.max(np.nan_to_num(distances, nan=math.inf, posinf=math.inf)))

    def limit(self, host_noise: float) -> float:
        return max(self.least_limit, NOISE_FACTOR * host_noise)


PEAK = Measure("peak", error, 1e-2)
COSINE = Measure("1 - cosine", cosine_distance, 1e-3)
SPECTRAL = Measure("spectral", spectral_distance, 1e-2)
# These amplify rounding: one tipped quantiser, or a drift in phase, is a large part of the peak.
MEASURES: Mapping[str, Measure] = {
    "resnet50_int8": COSINE,
    "minilm_int8": COSINE,
    "piper": SPECTRAL,
    "kokoro": SPECTRAL,
}


def host_noise(
    measure: Measure, model: Path, samples: Sequence[Feeds], expected: Outputs, threads: int
) -> float:
    """ONNX Runtime against itself."""
    proto = onnx.load(model, load_external_data=False)
    runs = disturbed_outputs(proto, model.parent, samples, threads)
    return max(measure.between(outputs, expected) for outputs in runs)
