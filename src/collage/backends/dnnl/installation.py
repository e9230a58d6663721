"""Finds oneDNN, and makes the copy of it that a bundle carries."""

import mmap
import os
import re
import shutil
import struct
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from collage.errors import InputError
from collage.files import digest

_INSTALL = (
    "run `conda install -c conda-forge 'onednn=3=threadpool*'`, "
    "and set DNNLROOT to that environment unless it is the active one"
)
_SONAME = "libdnnl.so.3"
_TERMS = ("LICENSE", "THIRD-PARTY-PROGRAMS")
_NOTICE = """dnnl-*.so is oneDNN {version}, under the Apache License 2.0. Collage has changed two
fields of it: its name, and its need for the version CXXABI_1.3.15, which is now a weak one."""

# From the ELF format: the sections that are edited, and a needed version's hash and flags.
_STRINGS, _NEEDED_VERSIONS = 3, 0x6FFFFFFE
_NEEDS_CXXABI_1_3_15 = struct.pack("<IH", 0x0AFD17F5, 0)
_WANTS_CXXABI_1_3_15 = struct.pack("<IH", 0x0AFD17F5, 2)


@dataclass(frozen=True)
class Installation:
    version: str
    headers: Path
    library: Path

    def copy_to(self, folder: Path) -> Path:
        """The copy differs in two ways, so that it loads wherever the host does.

        It has a name of its own, as the process may hold another build of oneDNN. And it does not
        insist on the libstdc++ of GCC 14, of which it uses one function: routine.cpp has that one.
        """
        # The name is written over the old one, so it is just as long.
        name = f"dnnl-{digest(self.version, self.library.stat().st_size)[:4]}.so"
        shutil.copyfile(self.library, folder / name)
        with (folder / name).open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
            _replace(image, _STRINGS, f"{_SONAME}\0".encode(), f"{name}\0".encode())
            _replace(image, _NEEDED_VERSIONS, _NEEDS_CXXABI_1_3_15, _WANTS_CXXABI_1_3_15)
        return folder / name

    def notice(self) -> str:
        terms = self.headers.with_name("share") / "doc/dnnl"
        texts = (path.read_text("utf-8") for name in _TERMS if (path := terms / name).is_file())
        return "\n\n".join([_NOTICE.format(version=self.version), *texts])


def find_installation() -> Installation:
    """Raises an InputError that says why there is none, and how to get one."""
    if root := os.environ.get("DNNLROOT"):
        return _first_usable(root)
    return _first_usable(*filter(None, [os.environ.get("CONDA_PREFIX"), sys.prefix]))


@cache
def _first_usable(*roots: str) -> Installation:
    problem = f"oneDNN 3 with its headers is not in {' or '.join(dict.fromkeys(roots))}"
    for root in (Path(root).absolute() for root in roots):
        macros = _macros(root / "include/oneapi/dnnl")
        library = next(filter(Path.is_file, sorted(root.glob(f"lib*/{_SONAME}"))), None)
        if library is None or macros.get("VERSION_MAJOR") != "3":
            continue
        if macros.get("CPU_RUNTIME") == "DNNL_RUNTIME_THREADPOOL":
            version = ".".join(macros[f"VERSION_{part}"] for part in ("MAJOR", "MINOR", "PATCH"))
            return Installation(version, root / "include", library)
        problem = f"the oneDNN in {root} is not a threadpool build, so it has threads of its own"
    raise InputError(f"{problem}: {_INSTALL}")


def _macros(folder: Path) -> dict[str, str]:
    try:
        text = b"\n".join(
            (folder / f"dnnl_{name}.h").read_bytes() for name in ("config", "version")
        )
    except OSError:
        return {}
    return dict(re.findall(r"^#define DNNL_(\w+) +(\w+)", text.decode(errors="replace"), re.M))


def _replace(image: mmap.mmap, section_type: int, old: bytes, new: bytes) -> None:
    table, entry_size, count = struct.unpack_from("<Q10xHH", image, 0x28)
    for entry in range(table, table + count * entry_size, entry_size):
        kind, start, size = struct.unpack_from("<4xI16xQQ", image, entry)
        if kind == section_type and (place := image.find(old, start, start + size)) >= 0:
            image[place : place + len(old)] = new
