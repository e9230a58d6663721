"""The backend. All its regions call one routine, so it compiles once."""

import ctypes
import platform
import subprocess
import sys
import tempfile
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from collage.backends.dnnl.installation import find_installation
from collage.backends.dnnl.layers import FAMILIES
from collage.backends.families import FamilyBackend
from collage.errors import CollageError, InputError
from collage.files import digest
from collage.kernels import library
from collage.kernels.abi import Code
from collage.kernels.family import Family
from collage.kernels.matching.post_ops import Tail
from collage.kernels.version import version_of

_SOURCE = Path(__file__).with_name("routine.cpp")
_OWN_VERSION = digest([path.read_bytes() for path in sorted(_SOURCE.parent.glob("*.*"))])
_NO_COMPILER = "no C and C++ compilers were found: install g++ or clang, or set CC and CXX"


class Dnnl(FamilyBackend):
    distribution = "onednn"  # conda-forge's
    new_shape_seconds = 1e-3  # oneDNN generates code for each shape.

    @property
    def version(self) -> str | None:
        return self.spec.version or _installed_version()

    def unavailable(self) -> str | None:
        architectures = {platform.machine(), self.target.instructions.architecture}
        if sys.platform != "linux" or architectures != {"x86_64"}:
            return "it is built for Linux on x86-64 only"
        try:
            installed = find_installation().version
        except InputError as problem:
            return str(problem)
        if library.c_compiler() is None or library.cxx_compiler() is None:
            return _NO_COMPILER
        return self._version_clash(installed)

    def source_version(self, label: str | None = None) -> str:
        return digest(_OWN_VERSION, version_of(Family.__module__), version_of(Tail.__module__))

    def families(self) -> Mapping[str, Family]:
        return FAMILIES

    def symbol(self, code: Code | None = None) -> str:
        return library.routine_symbol((self.source_version(), _installed_version()), self.target)

    def compile(self, code: Code) -> bytes:
        compiler, symbol = library.cxx_compiler(), self.symbol()
        if compiler is None:
            raise CollageError(_NO_COMPILER)
        command = [*compiler, "-O1", "-std=c++17", "-fPIC", "-fvisibility=hidden", library.INCLUDE]
        command += [f"-I{find_installation().headers}", f"-DROUTINE={symbol}", "-c", str(_SOURCE)]
        with tempfile.TemporaryDirectory() as name:
            compiled = subprocess.run(command, cwd=name, capture_output=True, text=True)
            if compiled.returncode:
                raise CollageError(f"The C++ compiler failed: {compiled.stderr.strip()[-400:]}")
            folder = Path(name)
            routine = (folder / "routine.o").read_bytes()
            # If oneDNN does not load here, all its regions fail now, and not one trial at a time.
            linked = self.link({symbol: routine}, folder, self.carry([symbol], folder))
            ctypes.CDLL(str(linked.path))
        return routine

    def _notice(self, folder: Path) -> str | None:
        return find_installation().notice() if any(folder.glob("dnnl-*.so")) else None

    def carry(self, symbols: Container[str], folder: Path) -> Sequence[Path]:
        return [find_installation().copy_to(folder)] if self.symbol() in symbols else []


def _installed_version() -> str | None:
    try:
        return find_installation().version
    except InputError:
        return None
