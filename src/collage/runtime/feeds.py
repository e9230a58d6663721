"""Checks that feeds fit a bundle, so that no engine or kernel sees ones that do not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from collage.errors import InputError, suggestion
from collage.runtime.manifest import Argument, Manifest
from collage.runtime.ort import Feeds, dtype_of


class FeedError(InputError, InvalidArgument, RuntimeError):  # type: ignore[misc]
    """It is also each error that the host raises for bad feeds, so its handlers catch it."""


def shape_text(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def check_names(feeds: Feeds, needed: Sequence[Argument], optional: Sequence[Argument]) -> None:
    names = [argument.name for argument in (*needed, *optional)]
    for name in feeds:
        if name not in names:
            raise FeedError(f"The model has no input {name!r}. {suggestion(str(name), names)}")
    for argument in needed:
        if argument.name not in feeds and not argument.type.startswith("optional"):
            raise FeedError(f"Input {argument.name!r} is missing: give every input a value.")


def check_shape(argument: Argument, shape: Sequence[int]) -> None:
    declared = argument.shape
    # ONNX Runtime shows a scalar and a tensor of unknown rank alike, and takes any shape for both.
    if declared and (
        len(declared) != len(shape)
        or any(isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True))
    ):
        raise FeedError(
            f"Input {argument.name!r} has the shape {shape_text(shape)}, "
            f"but the model takes {shape_text(declared)}."
        )


def checked(feeds: Feeds, manifest: Manifest) -> Feeds:
    """The feeds with lists made arrays, as ONNX Runtime takes them too."""
    if not isinstance(feeds, Mapping):
        raise FeedError(f"The feeds are a {type(feeds).__name__}: pass a dict by input name.")
    check_names(feeds, manifest.inputs, manifest.overridable)
    arrays: dict[str, Any] = dict(feeds)
    tensors = [
        (argument, dtype)
        for argument in (*manifest.inputs, *manifest.overridable)
        if argument.name in feeds and (dtype := dtype_of(argument.type)) is not None
    ]
    for argument, dtype in tensors:
        value = feeds[argument.name]
        if hasattr(value, "is_tensor"):  # an OrtValue
            value = value.numpy()
        array = np.asarray(value, dtype if isinstance(value, list) else None)
        if array.dtype != dtype and not (dtype.kind == "O" and array.dtype.kind in "SU"):
            raise FeedError(
                f"Input {argument.name!r} is {array.dtype}, but the model takes {dtype}: "
                "convert it with astype."
            )
        arrays[argument.name] = array
    if manifest.frozen is not None:
        _check_frozen(arrays, manifest.frozen)
    for argument, _ in tensors:
        check_shape(argument, arrays[argument.name].shape)
    return arrays


def _check_frozen(feeds: Feeds, served: Sequence[dict[str, list[int]]]) -> None:
    given = {name: list(feeds[name].shape) for name in served[0]}
    if given not in served:
        *listed, got = (
            ", ".join(f"{name}={shape_text(shape)}" for name, shape in shapes.items())
            for shapes in (*served, given)
        )
        raise FeedError(
            f"This bundle is frozen to {' or '.join(listed)}, but got {got}: "
            "optimise the model without --freeze to serve other shapes."
        )
