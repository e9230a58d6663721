"""Turns source into binaries: generated kernels with NVRTC, and CUTLASS's with nvcc."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from collage.errors import CollageError
from collage.files import digest, sha256
from collage.gpu.codegen.wgmma import wgmma_header
from collage.gpu.recipe import Source
from collage.plan.machine import usable_cpus
from collage.runtime.manifest import installed_version

_CODEGEN = Path(__file__).with_name("codegen")
_HOPPER = 90  # Its own instructions need the suffix "a".


@cache
def source_version() -> str:
    """Of all that generates GPU code, so that no stale binary or timing is reused."""
    paths = (p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".cu", ".cuh"))
    return digest([path.read_bytes() for path in sorted(paths)])


@cache
def _headers() -> dict[str, str]:
    written = {path.name: path.read_text() for path in sorted(_CODEGEN.glob("*.cu*"))}
    return written | {"wgmma.cuh": wgmma_header()}


def binary_name(source: Source, arch: int) -> str:
    suffix = "so" if source.compiler == "nvcc" else "cubin"
    return f"{digest(source.text, arch, _included(source.compiler))}.{suffix}"


@cache
def _included(compiler: str) -> str:
    if compiler == "nvrtc":
        return digest(_headers(), installed_version("nvidia-cuda-nvrtc"))
    headers = cutlass_headers()
    return digest(_headers()["cutlass.cu"], headers and sha256(headers / "cutlass/version.h"))


def cutlass_headers() -> Path | None:
    package = find_spec("cutlass_library")
    roots = [
        os.environ.get("CUTLASS_PATH"),
        package and Path(str(package.origin)).with_name("source"),
    ]
    folders = (Path(root, "include") for root in roots if root)
    return next((folder for folder in folders if (folder / "cutlass/version.h").is_file()), None)


def nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


@lru_cache(maxsize=256)
def _compiled(source: Source, arch: int) -> bytes:
    return (_with_nvcc if source.compiler == "nvcc" else _with_nvrtc)(source.text, arch)


def compile_all(sources: Sequence[Source], arch: int) -> list[bytes | CollageError]:
    def attempt(source: Source) -> bytes | CollageError:
        try:
            return _compiled(source, arch)
        except CollageError as error:
            return error

    with ThreadPoolExecutor(usable_cpus()) as threads:
        return list(threads.map(attempt, sources))


def with_compiled(
    known: Mapping[str, bytes], sources: Iterable[Source], arch: int
) -> dict[str, bytes]:
    """The sources' binaries, by name."""
    named = {binary_name(source, arch): source for source in sources}
    binaries = {name: known[name] for name in named if name in known}
    missing = [name for name in named if name not in known]
    for name, result in zip(missing, compile_all([named[n] for n in missing], arch), strict=True):
        if isinstance(result, CollageError):
            raise result
        binaries[name] = result
    return binaries


def _with_nvrtc(text: str, arch: int) -> bytes:
    from cuda.bindings import nvrtc

    names, contents = (
        [own.encode() for own in side] for side in zip(*_headers().items(), strict=True)
    )
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", len(names), contents, names)
    try:
        target = f"--gpu-architecture=sm_{arch}{'a' * (arch == _HOPPER)}"
        options = [target.encode(), b"--std=c++17", b"--device-as-default-execution-space"]
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failure:
            nvrtc.nvrtcGetProgramLog(
                program, log := bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            )
            raise CollageError(f"NVRTC says: {log.decode(errors='replace')}")
        nvrtc.nvrtcGetCUBIN(program, binary := bytes(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_nvcc(text: str, arch: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "layer.cu"), Path(folder, "layer.so")
        source.write_text(text)
        command = [str(nvcc()), "-std=c++17", "-O2", "--expt-relaxed-constexpr", "--shared"]
        command += [f"-gencode=arch=compute_{arch},code=sm_{arch}", f"-I{cutlass_headers()}"]
        command += [f"-I{_CODEGEN}", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=-s"]
        done = subprocess.run([*command, source, "-o", library], capture_output=True, text=True)
        if done.returncode:
            raise CollageError(f"nvcc says: {done.stderr}")
        return library.read_bytes()
