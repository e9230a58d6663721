"""What a recipe returns: a model and its samples, still in memory."""

from dataclasses import dataclass
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

OPSET = 17
SEEDED = "seeded"

Array = NDArray[Any]
Sample = dict[str, Array]


@dataclass(frozen=True)
class Specimen:
    model: onnx.ModelProto
    weights: str  # a Hugging Face repo id, or SEEDED
    tune: Sample
    races: list[Sample]  # never the tuning sample, nor its length where the model has one


def run(model: onnx.ModelProto, *samples: Sample) -> list[Array]:
    """Return the model's first output for each sample."""
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return [session.run(None, sample)[0] for sample in samples]
