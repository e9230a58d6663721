"""Samples as users have them, fitted to a model's inputs; made-up ones where there are none."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.errors import InputError, suggestion
from collage.files import StrPath, refuse_lfs_pointer
from collage.runtime.feeds import check_names, check_shape, shape_text
from collage.runtime.manifest import Argument
from collage.runtime.ort import Feeds, dtype_of

SampleSource = Feeds | StrPath


def read_samples(
    sources: SampleSource | Sequence[SampleSource] | None,
    inputs: Sequence[Argument],
    overridable: Sequence[Argument],
) -> list[Feeds]:
    is_one = isinstance(sources, Mapping | str | PathLike | np.ndarray)
    listed: Any = [sources] if is_one else sources or ()
    samples: list[Feeds] = []
    for number, source in enumerate(listed, 1):
        if isinstance(source, Mapping):
            found: Sequence[tuple[object, Feeds]] = [(f"Sample {number}", source)]
        elif isinstance(source, str | PathLike):
            found = list(_read_path(Path(source), [argument.name for argument in inputs]))
        else:
            raise InputError(f"Sample {number} must be a path, or a dict of arrays by input name.")
        if not found:
            raise InputError(f"{source} holds no samples: .npz, .npy or input_N.pb files.")
        for origin, feeds in found:
            try:
                samples.append(_fitted(feeds, inputs, overridable))
            except InputError as error:
                raise InputError(f"{origin} does not fit the model. {error}") from None
    return samples


def _read_path(path: Path, names: Sequence[str]) -> Iterator[tuple[Path, Feeds]]:
    if not path.is_dir():
        is_tensor = path.suffix.lower() == ".pb"
        if is_tensor and len(names) > 1:
            raise InputError(
                f"{path} holds one tensor, but the model's inputs are {', '.join(names)}: "
                "pass the folder that has an input_N.pb for each."
            )
        yield path, _read_tensors([path], names) if is_tensor else _read_arrays(path, names)
    elif tensors := _in_natural_order(path.glob("input_*.pb")):
        yield path, _read_tensors(tensors, names)
    else:
        for entry in _in_natural_order(path.glob("[!.]*")):
            if entry.suffix.lower() in (".npz", ".npy") or entry.name.startswith("test_data_set_"):
                yield from _read_path(entry, names)


def _in_natural_order(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(12), path.name))


def _read_arrays(path: Path, names: Sequence[str]) -> Feeds:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read the sample {path}: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        refuse_lfs_pointer(path)
        raise InputError(
            f"{path} is damaged, is not an .npz or .npy file, or holds pickled objects, which "
            "are never read: save plain arrays with numpy.savez(path, input_name=array)."
        ) from None
    if list(arrays) != ["arr_0"] or "arr_0" in names:
        return arrays
    if len(names) != 1:
        raise InputError(
            f"{path} holds one unnamed array, but the model's inputs are {', '.join(names)}: "
            "save them with numpy.savez(path, input_name=array, ...)."
        )
    return {names[0]: arrays["arr_0"]}


def _read_tensors(paths: Sequence[Path], names: Sequence[str]) -> Feeds:
    """By their own names where those are the model's, and otherwise by position."""
    arrays = list(map(_read_proto, paths))
    given = {name for name, _ in arrays}
    if given <= set(names) or given >= set(names):
        return dict(arrays)
    return {name: array for name, (_, array) in zip(names, arrays, strict=False)}


def _read_proto(path: Path) -> tuple[str, NDArray[Any]]:
    import onnx  # An install for serving lacks it.
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except OSError as error:
        raise InputError(f"Cannot read the sample {path}: {error.strerror}.") from None
    except (DecodeError, ValueError, TypeError, KeyError):
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is not an ONNX tensor: save the sample as .npz.") from None


def _fitted(feeds: Feeds, inputs: Sequence[Argument], overridable: Sequence[Argument]) -> Feeds:
    check_names(feeds, inputs, overridable)
    fitted = dict(feeds)
    for argument in (*inputs, *overridable):
        if argument.name in feeds and (dtype := dtype_of(argument.type)) is not None:
            fitted[argument.name] = _converted(
                argument.name, np.asarray(feeds[argument.name]), dtype
            )
            check_shape(argument, fitted[argument.name].shape)
    return fitted


def _converted(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array as `dtype`, if that loses no more than a float's last digits."""
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind in "SU"):
        return np.asarray(array.astype(str) if array.dtype.kind == "S" else array, order="C")
    if array.dtype.kind in "biuf" and dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C")
        if array.dtype.kind == dtype.kind == "f":
            if np.array_equal(np.isfinite(array), np.isfinite(converted)):
                return converted
        elif np.array_equal(array, converted):
            return converted
    raise InputError(f"Input {name!r} is {array.dtype}, with values that {dtype} cannot hold.")


def made_up_sample(inputs: Sequence[Argument], shapes: Mapping[str, Sequence[int]]) -> Feeds:
    """Noise for floats. Ones for the rest, as they make valid indices, masks and lengths."""
    by_name = {argument.name: argument for argument in inputs}
    named_sizes: dict[int | str | None, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(f"--shape names no input: {name!r}. {suggestion(name, by_name)}")
        check_shape(by_name[name], shape)
        declared = zip(by_name[name].shape, shape, strict=False)
        named_sizes |= {dim: size for dim, size in declared if isinstance(dim, str)}
    random = np.random.default_rng(0)
    feeds = {}
    for argument in inputs:
        dtype = dtype_of(argument.type)
        if dtype is None or dtype.kind not in "biuf":
            raise InputError(
                f"Input {argument.name!r} is a {argument.type}, which cannot be made up: "
                "pass --inputs."
            )
        shape = shapes.get(argument.name) or _guessed_shape(argument, named_sizes)
        data = random.standard_normal(shape) if dtype.kind == "f" else np.ones(shape)
        feeds[argument.name] = np.asarray(data, dtype)
    return feeds


def _guessed_shape(argument: Argument, named_sizes: Mapping[int | str | None, int]) -> list[int]:
    sizes = [dim if isinstance(dim, int) else named_sizes.get(dim) for dim in argument.shape]
    if sizes and sizes[0] is None:  # the batch
        sizes[0] = 1
    example = [128 if size is None else size for size in sizes]
    if None in sizes:
        dim = argument.shape[sizes.index(None)]
        which = f"the open dimension {dim!r}" if dim else "an open dimension"
        raise InputError(
            f"Input {argument.name!r} has {which}: "
            f"pass --inputs or --shape {argument.name}={shape_text(example)}"
        )
    return example
