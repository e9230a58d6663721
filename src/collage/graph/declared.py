"""The shapes that a model declares. Only its inputs' are enforced, so the others prove nothing.

They are often left over from before the inputs were opened by hand.
"""

from collections.abc import Iterator, Mapping

import onnx

from collage.graph.graph import Value, nested_nodes, subgraphs


def open_negative_sizes(graph: onnx.GraphProto) -> None:
    """Some exporters write -1 for an open size."""
    for info in (*graph.input, *_unenforced(graph)):
        for dim in _dims(info):
            if dim.dim_value < 0:
                dim.ClearField("dim_value")


def without_declared_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that keeps the types and ranks, which every backend checks in each call."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for info in _unenforced(copy.graph):
        _open(info)
    return copy


def open_stale_sizes(graph: onnx.GraphProto, values: Mapping[str, Value]) -> None:
    """The host optimises by declared sizes, so it keeps those that were written for open inputs."""
    inner, outputs = list(graph.value_info), list(graph.output)
    known = (info for info in (*inner, *outputs) if info.name in values)
    if any(_is_contradicted(info, values[info.name]) for info in known):
        stale = [*inner, *outputs]
    elif any(values[info.name].static_shape is None for info in graph.input):
        stale = [info for info in inner if all(dim.HasField("dim_value") for dim in _dims(info))]
    else:
        return
    for info in stale:
        _open(info)


def _is_contradicted(info: onnx.ValueInfoProto, value: Value) -> bool:
    """Whether it fixes a size that has a name among the inputs', or that a sample does not have."""
    return any(
        dim.HasField("dim_value") and size not in (None, dim.dim_value)
        for shape in (value.dims or (), *value.observed)
        for dim, size in zip(_dims(info), shape, strict=False)
    )


def _unenforced(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    inputs = {info.name for info in graph.input}
    yield from (info for info in (*graph.value_info, *graph.output) if info.name not in inputs)
    for node in (inner for outer in graph.node for inner in nested_nodes(outer)):
        for body in subgraphs(node):
            yield from (*body.input, *body.value_info, *body.output)


def _dims(info: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(info.type.tensor_type.shape.dim)


def _open(info: onnx.ValueInfoProto) -> None:
    for dim in _dims(info):
        dim.Clear()
