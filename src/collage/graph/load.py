"""Reads a model as users have it, and says what is wrong with one that cannot be read."""

import hashlib
import re
from os import PathLike
from pathlib import Path, PurePath

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx.external_data_helper import ExternalDataInfo

from collage.errors import InputError
from collage.files import LFS_POINTER, StrPath, refuse_lfs_pointer
from collage.graph.weights import (
    Bytes,
    WeightFile,
    embed,
    external_bytes,
    external_tensors,
    inline_weights,
)

ModelSource = StrPath | bytes | onnx.ModelProto

MAX_NESTING = 24
TOO_DEEP = f"nests subgraphs or functions over {MAX_NESTING} deep, the limit: flatten it"

_CONVERT = "convert the model to ONNX"
# By a pattern for their first bytes.
_LOOKALIKES = {
    b"....ORTM": (
        "is in ONNX Runtime's .ort format, which Collage does not read: "
        "pass the .onnx file that it was converted from"
    ),
    b"....TFL3": f"is a TensorFlow Lite model: {_CONVERT}",
    b"GGUF": f"is a GGUF file: {_CONVERT}",
    b"\x89HDF": f"is an HDF5 file, as Keras saves: {_CONVERT}",
    b'....\0\0\0\0{"': f"is a safetensors file, which holds only weights: {_CONVERT}",
    rb"<\?xml[^>]*>\s*<net ": "is in OpenVINO's format: pass the .onnx file that it was made from",
    rb'[\s<{]*"?ir_version"?:': "is ONNX as text: load it, and save it as .onnx with onnx.save",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed: unpack it first",
    b"\x93NUMPY": "is a NumPy array, not a model: pass samples with --inputs",
    LFS_POINTER: "is a Git LFS pointer, not the model: run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, as PyTorch saves: export the model with torch.onnx.export",
    b"\x80": "is a pickle, as PyTorch saves: export the model with torch.onnx.export",
}


def load_model(source: ModelSource, weights: WeightFile) -> tuple[onnx.ModelProto, str]:
    """The model with its large initializers moved to `weights`, and its SHA-256."""
    path = Path(source) if isinstance(source, str | PathLike) else None
    data = _read(source)
    model = _parse(data, str(path or "The model"))
    checksum = hashlib.sha256(data)
    del data

    def side_data(tensor: onnx.TensorProto) -> Bytes:
        contents = _read_side_file(tensor, path)
        checksum.update(contents if isinstance(contents, bytes) else contents.data)
        return contents

    inline = inline_weights(model)
    for tensor, is_weight in external_tensors(model):
        (weights.store if is_weight else embed)(tensor, side_data(tensor))
    for tensor in inline:
        if tensor.HasField("raw_data"):
            weights.store(tensor, tensor.raw_data)
    # Parsed anew, so that the memory of the moved weights is freed.
    return onnx.ModelProto.FromString(model.SerializeToString()), checksum.hexdigest()


def _read(source: ModelSource) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, onnx.ModelProto):
        try:
            return bytes(source.SerializeToString())
        except (EncodeError, ValueError):
            raise InputError(
                "The model is over 2 GB: save it with external data, and pass its path."
            ) from None
    if not isinstance(source, str | PathLike):
        raise InputError(f"The model is a {type(source).__name__}: pass an .onnx file's path.")
    try:
        return Path(source).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the model {source}: {error.strerror}. Give the path of an .onnx file."
        ) from None


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(f"{name} {TOO_DEEP}.") from None
        model.Clear()
    if not (model.graph.output and model.opset_import):
        for start, problem in _LOOKALIKES.items():
            if re.match(start, data, re.DOTALL):
                raise InputError(f"{name} {problem}.")
        problem = "is cut short or is not an ONNX model" if data else "is empty"
        raise InputError(f"{name} {problem}: download or export it again.")
    return model


def _read_side_file(tensor: onnx.TensorProto, model: Path | None) -> Bytes:
    location = ExternalDataInfo(tensor).location
    if model is None:
        raise InputError(
            f"The model keeps weights in the file {location!r}: pass the model's path instead."
        )
    # Links may leave the folder, as in a Hugging Face cache, but the name itself may not.
    if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
        raise InputError(
            f"{model} names the data file {location!r} outside its folder: "
            "save the model with its data beside it."
        )
    side_file = model.parent / location
    try:
        return external_bytes(tensor, model.parent)
    except OSError as error:
        raise InputError(
            f"Cannot read the model's data file {side_file}: {error.strerror}. "
            "Put it beside the model."
        ) from None
    except ValueError:
        refuse_lfs_pointer(side_file)
        raise InputError(f"The data file {side_file} is cut short: copy it again.") from None
