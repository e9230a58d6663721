"""What a GPU step with open sizes keeps, so that a session can compile it for further shapes.

That is its regions with their variants, and its graph without the large weights. Those are on the
GPU already, as a variant packs them alike at every shape.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from collage.backends.gpu import GpuBackend
from collage.backends.registry import backends_of, with_backends
from collage.bundle.gpu_schedule import WeightFile, linked
from collage.errors import CollageError, DeviceError, InputError, summary
from collage.gpu.compilers import source_version, with_compiled
from collage.gpu.shapes import at_each_shape, at_sample
from collage.graph.extract import described, extract
from collage.graph.graph import Graph, Value
from collage.graph.host import replace_all
from collage.graph.prepare import Model, prepare
from collage.graph.region import Region
from collage.graph.weights import embed, external_bytes, external_tensors
from collage.graph.work import MULTIPLY_ACCUMULATE_OPS, size_in_bytes
from collage.kernels.family import Unsupported
from collage.plan.candidate import Candidate
from collage.plan.target import Target
from collage.runtime.gpu.schedule import MORE_WEIGHTS, Address, Part, Schedule, Template, beside
from collage.runtime.manifest import Argument

_LEFT_OUT_BYTES = 64 << 10


def write_template(
    step: Region, candidates: Sequence[Candidate], weights: Mapping[str, Address], path: Path
) -> Template | None:
    """None if the step's inputs cannot have other shapes."""
    graph = next(iter(at_each_shape(step))).graph
    sizes = [value.name for value in step.inputs if graph.values[value.name].is_constant]
    if not sizes and all(value.static_shape is not None for value in step.inputs):
        return None
    model, names = extract(step), _only_packed(graph, candidates)
    replace_all(
        model.graph.initializer, (t for t in model.graph.initializer if t.name not in names)
    )
    model.graph.input.extend(described(graph.values[name]) for name in names)
    for tensor, _ in external_tensors(model):
        embed(tensor, external_bytes(tensor, step.graph.folder))
    beside(path, "onnx").write_bytes(model.SerializeToString())
    parts = [Part(c.region.names, c.backend, c.label, dict(c.variant)) for c in candidates]
    return Template(source_version(), parts, sizes, weights)


def _only_packed(graph: Graph, candidates: Sequence[Candidate]) -> list[str]:
    """The large constants that are nothing but layers' weights and tables.

    What follows from sizes may be folded into a layer's weights, so such a region keeps them.
    """
    packed: dict[Value, None] = {}
    kept: set[Value] = set()
    for nodes in (replace(candidate.region, graph=graph).nodes for candidate in candidates):
        reads = [(node, value) for node in nodes for value in node.reads if value.is_constant]
        is_by_size = any(value.name in graph.producers for _, value in reads)
        for node, value in reads:
            position = 1 if node.op in MULTIPLY_ACCUMULATE_OPS else 0 if node.op == "Gather" else -1
            if not is_by_size and position >= 0 and node.input(position) is value:
                packed[value] = None
            else:
                kept.add(value)
    return [v.name for v in packed if v not in kept and size_in_bytes(v) >= _LEFT_OUT_BYTES]


def specialise(
    template: Template,
    model: bytes,
    inputs: Sequence[NDArray[Any]],
    loaded: Collection[str],
    path: Path,
    threads: int,
) -> Schedule:
    """Further weights, and the binaries that are not `loaded`, are written beside `path`."""
    if template.version != source_version():
        raise DeviceError("another version of Collage built the bundle: optimise the model again")
    graph = _graph_at(onnx.load_from_string(model), inputs, template.sizes, path.parent, threads)
    candidates = [
        Candidate(
            Region.of(graph, (graph.producers[name].index for name in part.nodes)),
            *(part.backend, part.label, tuple(part.variant.items())),
        )
        for part in template.parts
    ]
    backends = backends_of(with_backends(Target(), [part.backend for part in template.parts]))
    arch = next(own.arch for own in backends.values() if isinstance(own, GpuBackend))
    taken, given = graph.inputs[: len(inputs)], graph.outputs
    try:
        own = linked(Region.whole(graph), candidates, backends)
        with beside(path, "data").open("wb") as file:
            weights = WeightFile(file, MORE_WEIGHTS, template.weights)
            schedule = own.schedule([a.name for a in taken], [a.name for a in given], weights, arch)
        binaries = with_compiled(dict.fromkeys(loaded, b""), own.sources, arch)
    except (KeyError, FileNotFoundError):
        raise DeviceError("its weights are not stored in the order that this needs") from None
    except (Unsupported, CollageError, RuntimeError) as error:  # The last is for a missing NVRTC.
        raise DeviceError(summary(error)) from None
    for name in binaries.keys() - loaded:
        beside(path, name).write_bytes(binaries[name])
    return schedule


def _graph_at(
    model: onnx.ModelProto,
    inputs: Sequence[NDArray[Any]],
    sizes: Collection[str],
    folder: Path,
    threads: int,
) -> Graph:
    """The host finds the shapes, in a run with zeros for the weights that are left out."""
    declared = [Value(own.name, own.type) for own in model.graph.input]
    left_out = declared[len(inputs) :]
    zeros = (np.zeros(value.static_shape or (), value.dtype) for value in left_out)
    feeds = dict(zip((value.name for value in declared), (*inputs, *zeros), strict=True))
    taken, given = (
        [Argument(own.name, "tensor", []) for own in side]
        for side in (model.graph.input, model.graph.output)
    )
    bare = Model(model, taken, [], given, folder, "", frozenset())
    try:
        graph = prepare(bare, [feeds], threads=threads, freeze=False)
    except InputError:  # The values may be at fault, so the shape gets another chance.
        raise ValueError("ONNX Runtime refuses these inputs") from None
    nowhere = onnx.StringStringEntryProto(key="location", value="left out")
    absent = {
        name: onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL, external_data=[nowhere])
        for name in (value.name for value in left_out)
    }
    return at_sample(graph, 0, {name: feeds[name] for name in sizes}, absent)
