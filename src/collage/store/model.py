"""A model as a program hands it to ONNX Runtime, known by its content."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from collage.files import StrPath, sha256

# How protobuf writes the key "location" of a tensor's external data, and its value's length.
# Programs that only run models seldom have the package that could parse them.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def name_of(source: StrPath | bytes) -> str:
    return "model.onnx" if isinstance(source, bytes) else Path(source).name


@dataclass(frozen=True)
class Model:
    data: bytes
    path: Path | None

    @staticmethod
    def of(source: StrPath | bytes) -> "Model":
        if isinstance(source, bytes):
            return Model(source, None)
        return Model(Path(source).read_bytes(), Path(source))

    @property
    def name(self) -> str:
        return name_of(self.path or self.data)

    @cached_property
    def key(self) -> str:
        checksum = hashlib.sha256(self.data)
        for file in self._side_files.values():
            checksum.update(sha256(file).encode())
        return checksum.hexdigest()[:24]

    def __str__(self) -> str:
        return f"{self.name!r} ({self.key[:8]})"

    def copy_to(self, folder: Path) -> None:
        (folder / self.name).write_bytes(self.data)
        for location, file in self._side_files.items():
            (folder / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / location)

    @cached_property
    def _side_files(self) -> dict[PurePath, Path]:
        if self.path is None:
            return {}
        locations = set()
        for found in _LOCATION.finditer(self.data):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
            locations.add(PurePath(os.fsdecode(self.data[found.end() : found.end() + length])))
        inside = (each for each in locations if not each.is_absolute() and ".." not in each.parts)
        files = {location: self.path.parent / location for location in sorted(inside)}
        return {location: file for location, file in files.items() if file.is_file()}
