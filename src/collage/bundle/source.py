"""The model for plain ONNX Runtime. It reads the weights that the steps have stored already."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

from collage.graph.extract import source_model
from collage.graph.graph import Graph
from collage.graph.host import replace_all
from collage.graph.weights import Bytes, WeightFile, external_bytes, external_tensors
from collage.runtime.manifest import Step

SOURCE = "source.onnx"


def write_source(graph: Graph, steps: Sequence[Step], folder: Path) -> list[str]:
    """Returns the names of the steps' files that it reads."""
    stored = defaultdict(list)
    for step in (step for step in steps if step.loader is None):
        for tensor, _ in external_tensors(onnx.load(folder / step.file, load_external_data=False)):
            stored[_glimpse(external_bytes(tensor, folder))].append(tensor)
    model = source_model(graph)
    own, shared = WeightFile(folder / f"{SOURCE}.data"), set()
    for tensor, _ in external_tensors(model):
        data = external_bytes(tensor, graph.folder)
        alike = stored[_glimpse(data)] if len(data) else ()
        if copy := next(
            (t for t in alike if np.array_equal(external_bytes(t, folder), data)), None
        ):
            replace_all(tensor.external_data, copy.external_data)
            shared.add(ExternalDataInfo(copy).location)
        else:
            own.store(tensor, data)
    (folder / SOURCE).write_bytes(model.SerializeToString())
    return sorted(shared)


def _glimpse(data: Bytes) -> tuple[int, bytes]:
    return len(data), bytes(data[:256])
