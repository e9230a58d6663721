"""Pickles in which paths inside the workspace mean the same place in the receiver's copy of it."""

import io
import pickle
from pathlib import Path
from typing import Any


def pack(value: object, workspace: Path) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, part: object) -> str | None:
            if isinstance(part, Path) and part.is_relative_to(workspace):
                return str(part.relative_to(workspace))
            return None

    Packer(parcel := io.BytesIO()).dump(value)
    return parcel.getvalue()


def unpack(parcel: bytes, workspace: Path) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> Path:
            return workspace / name

    return Unpacker(io.BytesIO(parcel)).load()
