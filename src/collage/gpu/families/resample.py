"""Generated resizes and pads. The host shows how a Resize blends, so all its modes come alike."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from collage import rules
from collage.gpu.call import Call, Family, Tensor, Weights
from collage.gpu.codegen.resample import Resample
from collage.gpu.layout import ghost_of, image_shape, operand, usual, view_of
from collage.graph.graph import Graph, Node
from collage.graph.host import literal_session
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output, shape_of
from collage.kernels.matching.translate import scalar

_LONGEST_RESIZED = 2048  # The host is shown as many images.
_MOST_TAPS = 8


class _Table(NamedTuple):
    """As [place][tap]."""

    places: NDArray[Any]
    shares: NDArray[Any]


def _call(region: Region, tables: Mapping[int, _Table], fill: float = 0.0) -> list[Call]:
    data, output = (usual(region.graph, v) for v in (region.nodes[0].reads[0], only_output(region)))
    inputs: dict[str, Tensor | Weights] = {"input": operand(data)}
    for axis, (places, shares) in tables.items():
        inputs[f"places{axis}"] = Weights(places.copy, places.size, "int32")
        inputs[f"shares{axis}"] = Weights(shares.copy, shares.size)
    views = view_of("input", ghost_of(data)), view_of("output", ghost_of(output))
    taps = {axis: table.places.shape[1] for axis, table in tables.items()}
    return [Call(Resample(shape_of(output.value), *views, taps, fill), inputs, {"output": output})]


def _is_plain(node: Node) -> bool:
    is_fixed = all(value.is_constant for value in node.inputs[1:] if value)
    return is_fixed and node.opset >= 11 and node.outputs[0].dtype == np.float32


def _pad(region: Region, knobs: Knobs) -> list[Call]:
    node = region.nodes[0]
    shape, stated = shape_of(node.reads[0]), node.input(3)
    need(shape and _is_plain(node), "its pads are computed, or it is old or not float32")
    axes = stated.array() % len(shape) if stated else range(len(shape))
    mode, tables = node.attributes.get("mode", "constant"), {}
    for axis, pads in zip(axes, node.reads[1].array().reshape(2, -1).T, strict=True):
        if pads.any():
            kept = np.arange(max(-pads[0], 0), shape[axis] + min(pads[1], 0))
            need(mode == "constant" or pads.max() < len(kept), "its pads are wider than its input")
            options = {"constant_values": -1} if mode == "constant" else {}
            places = np.pad(kept, pads.clip(0), mode, **options)[:, None]
            need(len(places) == shape_of(node.outputs[0])[axis], "its pads have a rare form")
            tables[int(axis)] = _Table(places, np.ones(places.shape))
    return _call(region, tables, scalar(node.input(2)) or 0.0)


def _resize(region: Region, knobs: Knobs) -> list[Call]:
    node, attributes = region.nodes[0], region.nodes[0].attributes
    need(_is_plain(node), "its sizes are computed, or it is old or not float32")
    is_usual = "axes" not in attributes and not attributes.get("antialias")
    is_usual &= attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_usual &= attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    need(is_usual, "it has a rare form")
    old, new = image_shape(node.reads[0]), image_shape(node.outputs[0])
    need(old[:2] == new[:2], "it resizes more than the pixels")
    need(max(old[2:]) <= _LONGEST_RESIZED, f"its image is over {_LONGEST_RESIZED} pixels long")
    axes = range(2, len(shape_of(node.reads[0]))) if old != new else ()
    return _call(region, {axis: _blending(region.graph, node, axis) for axis in axes})


@lru_cache(maxsize=64)
def _blending(graph: Graph, node: Node, axis: int) -> _Table:
    """From the host's resizing of images in which one line is lit."""
    shape, has_sizes = shape_of(node.reads[0]), node.input(3) is not None
    # Across, one pixel becomes two. The host would copy an image whose size stays.
    old = [1, shape[axis], *(size if a == axis else 1 for a, size in enumerate(shape[2:], 2))]
    stated = node.reads[-1].array()
    wanted = np.array([*(old[:2] if has_sizes else (1, 1)), *[2] * len(old[2:])], stated.dtype)
    wanted[axis] = stated[axis]
    inputs = ["x", "", "", "wanted"] if has_sizes else ["x", "", "wanted"]
    probe = helper.make_graph(
        [helper.make_node("Resize", inputs, ["y"], **node.attributes)],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, old)],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(wanted, "wanted")],
    )
    opsets = [helper.make_opsetid("", max(node.opset, 13))]
    session = literal_session(
        helper.make_model(probe, opset_imports=opsets, ir_version=9), graph.folder
    )
    (lit,) = session.run(None, {"x": np.eye(shape[axis], dtype=np.float32).reshape(old)})
    matrix = np.moveaxis(lit[0], axis - 1, 0).reshape(lit.shape[axis], shape[axis], -1)[..., 0]
    taps = max(np.count_nonzero(matrix, axis=1).max(), 1)
    need(taps <= _MOST_TAPS, f"it blends over {_MOST_TAPS} pixels along an axis")
    places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    shares = np.take_along_axis(matrix, places, axis=1)
    return _Table(np.where(shares == 0, -1, places), shares)


FAMILIES = [
    Family("pad", rules.op_predicate(lambda node: node.op == "Pad"), _pad),
    Family("resize", rules.op_predicate(lambda node: node.op == "Resize"), _resize),
]
