"""Types and shapes: those that inference proves, and those that the samples show."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from collage.errors import InputError, summary
from collage.graph.graph import Value
from collage.graph.host import literal_session, with_outputs
from collage.graph.weights import detached
from collage.plan.plan import Shape
from collage.runtime.manifest import Argument
from collage.runtime.ort import Feeds

Shapes = Mapping[str, tuple[Shape, ...]]


def arguments(node_args: Iterable[Any]) -> list[Argument]:
    return [Argument(arg.name, arg.type, list(arg.shape)) for arg in node_args]


def inferred_types(model: onnx.ModelProto, folder: Path) -> dict[str, onnx.TypeProto]:
    """Every value's type, by the host's own inference, which also knows its private ops.

    It takes the model's declarations on trust.
    """
    graph = model.graph
    names = [name for node in graph.node for name in node.output if name]
    inferred = arguments(literal_session(with_outputs(model, names), folder).get_outputs())
    # The host shows a scalar and a tensor of unknown rank alike. ONNX tells them apart.
    standard = onnx.shape_inference.infer_shapes(model).graph
    scalars = {
        info.name
        for info in (*standard.value_info, *standard.output)
        if info.type.tensor_type.HasField("shape") and not info.type.tensor_type.shape.dim
    }
    types = {
        a.name: _parse(a.type, a.shape if a.shape or a.name in scalars else None) for a in inferred
    }
    types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    return types | {value.name: value.type for value in graph.input}


def values_of(
    model: onnx.ModelProto, types: Mapping[str, onnx.TypeProto], folder: Path
) -> dict[str, Value]:
    inputs = {value.name for value in model.graph.input}
    constants = {t.name: detached(t) for t in model.graph.initializer if t.name not in inputs}
    return {name: Value(name, own, (), constants.get(name), folder) for name, own in types.items()}


def _parse(name: str, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    kind, _, inner = name.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse(inner, None))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse(inner, None))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_element(key), _parse(value.strip(), None))
    return helper.make_tensor_type_proto(_element(inner or kind), shape)


def _element(name: str) -> int:
    return int(dict(TensorProto.DataType.items()).get(name.upper(), TensorProto.UNDEFINED))


def observed_shapes(
    model: onnx.ModelProto,
    names: Sequence[str],
    samples: Sequence[Feeds],
    folder: Path,
    threads: int,
) -> Shapes:
    """Run the samples, which also proves that they can be run, and note these tensors' shapes."""
    probes = [f"collage/shape/{position}" for position in range(len(names))]
    probed = with_outputs(model, probes)
    probed.graph.node.extend(
        helper.make_node("Shape", [name], [probe])
        for name, probe in zip(names, probes, strict=True)
    )
    if not any(opset.domain in ("", "ai.onnx") for opset in probed.opset_import):
        probed.opset_import.add(domain="", version=17)
    session = literal_session(probed, folder, threads)
    runs = []
    for number, feeds in enumerate(samples, 1):
        try:
            runs.append(session.run(None, dict(feeds))[len(model.graph.output) :])
        except Exception as error:
            raise InputError(
                f"The model fails on sample {number}: pass --inputs that it can run. "
                f"ONNX Runtime says: {summary(error)}"
            ) from None
    return {name: tuple(tuple(run[i].tolist()) for run in runs) for i, name in enumerate(names)}
