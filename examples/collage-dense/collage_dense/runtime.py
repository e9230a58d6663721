"""All that a bundle needs of this package. It imports neither ONNX nor the optimiser."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def load(path: Path, threads: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    with np.load(path) as layer:
        weight, bias, relu = layer["weight"], layer["bias"], bool(layer["relu"])

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        result = inputs[0] @ weight + bias
        return [np.asarray(np.maximum(result, 0) if relu else result)]

    return run
