"""Links compiled kernels with the custom op into a library that the host loads."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx.parser

from collage.errors import CollageError
from collage.files import digest
from collage.kernels.abi import Code
from collage.plan.machine import ISAS, Isa
from collage.plan.target import Target
from collage.runtime import ort
from collage.runtime.manifest import installed_version

_HERE = Path(__file__).parent
_CUSTOM_OP = _HERE / "custom_op.c"
INCLUDE = f"-I{_HERE}"  # for custom_op.h
_ROUTINE = "routine_"

_CPUID = (
    "({{ unsigned a = {leaf}, b, c = {subleaf}, d;"
    ' __asm__("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d)); {register} >> {bit} & 1; }})'
)
# The features that compilers name otherwise, or that older ones cannot ask for.
_TESTS = {
    "avx512_vnni": '__builtin_cpu_supports("avx512vnni")',
    "avx_vnni": _CPUID.format(leaf=7, subleaf=1, register="a", bit=4),
    "amx_tile": _CPUID.format(leaf=7, subleaf=0, register="d", bit=24)
    # Linux lets a process use the tiles only once it has asked, and may refuse.
    + " && ({ long syscall(long, ...); !syscall(158, 0x1023, 18); })",
    "amx_bf16": _CPUID.format(leaf=7, subleaf=0, register="d", bit=22),
    "amx_int8": _CPUID.format(leaf=7, subleaf=0, register="d", bit=25),
    "asimddp": "({ unsigned long getauxval(unsigned long); getauxval(16) & 1 << 20; })",
}


@dataclass(frozen=True)
class Library:
    path: Path
    domain: str
    positions: Mapping[str, int]  # the `kernel` attribute for each symbol
    needs: Sequence[Path] = ()  # the shared libraries beside it that its routines call


def symbol_of(code: Code, target: Target) -> str:
    return f"kernel_{digest(code, target.isa, target.threads, installed_version('apache-tvm'))}"


def routine_symbol(source: object, target: Target) -> str:
    """For a `Routine` of custom_op.h. `source` is all that decides its code."""
    return f"{_ROUTINE}{digest(source, target.isa)}"


def c_compiler() -> list[str] | None:
    return _compiler("CC", "cc", "gcc", "clang")


def cxx_compiler() -> list[str] | None:
    return _compiler("CXX", "c++", "g++", "clang++")


def _compiler(variable: str, *names: str) -> list[str] | None:
    commands = map(shlex.split, [os.environ[variable]] if os.environ.get(variable) else names)
    return next((command for command in commands if command and shutil.which(command[0])), None)


def link(
    objects: Mapping[str, bytes], isa: Isa, folder: Path, needs: Sequence[Path] = ()
) -> Library:
    """The library and its op's domain are named after their contents.

    A process that loads another library under the same name would run the old one.
    """
    symbols = sorted(objects)
    name = digest(symbols, ort.VERSION)[:16]
    library = Library(
        folder / f"libcollage-{name}.so",
        f"collage.{name}",
        {symbol: position for position, symbol in enumerate(symbols)},
        needs,
    )
    compiler = c_compiler()
    if compiler is None:
        raise CollageError("Kernels are linked by a C compiler: install gcc or clang, or set CC.")
    files = {f"{symbol}.o": objects[symbol] for symbol in symbols} | _common_objects(*compiler)
    with tempfile.TemporaryDirectory() as work:
        for file, code in files.items():
            Path(work, file).write_bytes(code)
        Path(work, "kernels.h").write_text(_header(symbols, library.domain, isa))
        # Threads free their scratch memory through this code, whenever they end.
        words = ["-shared", "-s", "-Wl,-z,nodelete", "-Wl,-z,noexecstack", "-Wl,-Bsymbolic"]
        words += ["-I.", str(_CUSTOM_OP), *files, "-lm"]
        if needs:  # An RPATH, unlike a RUNPATH, comes before the user's LD_LIBRARY_PATH.
            words += [*(str(path.absolute()) for path in needs), "-l:libstdc++.so.6"]
            words += ["-Wl,-rpath,$ORIGIN", "-Wl,--disable-new-dtags"]
        _compile(compiler, [*words, "-o", "library.so"], work)
        shutil.copy(Path(work, "library.so"), library.path)
    return library


@cache
def _common_objects(*compiler: str) -> dict[str, bytes]:
    """A search links a library for each trial, and these are the same in all."""
    sources = sorted(str(path) for path in _HERE.glob("*.c") if path != _CUSTOM_OP)
    with tempfile.TemporaryDirectory() as work:
        _compile(compiler, ["-c", *sources], work)
        return {path.name: path.read_bytes() for path in sorted(Path(work).iterdir())}


def _compile(compiler: Sequence[str], words: Sequence[str], folder: str) -> None:
    command = [*compiler, "-O1", "-std=gnu11", "-fPIC", "-pthread", "-fvisibility=hidden", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CollageError(f"The C compiler failed: {done.stderr.strip()[-400:]}")


def _header(symbols: list[str], domain: str, isa: Isa) -> str:
    tests = ["1", *(_TESTS.get(n, f'__builtin_cpu_supports("{n}")') for n in isa.features)]
    if isa.architecture == "x86_64" and isa.block < ISAS["avx512"].block:
        tests.append('!__builtin_cpu_supports("avx512f")')  # The host's blocks are wider there.
    declarations, nodes = "", ""
    for symbol in symbols:
        kind = "Routine" if symbol.startswith(_ROUTINE) else "Kernel"
        declarations += f"extern {kind} {symbol};\n"
        nodes += f"{{.{kind.lower()} = &{symbol}}}, "
    return (
        f"{declarations}const Code KERNELS[] = {{{nodes}}};\n"
        f'#define DOMAIN "{domain}"\n'
        f'#define ORT_VERSION "{ort.VERSION}"\n'
        f"#define CPU_FITS {' && '.join(tests)}\n"
        f"#define HOST_BLOCK {isa.block}\n"
        f"static const unsigned char BLOCK_PROBE[] = {{{', '.join(map(str, _block_probe()))}}};\n"
    )


@cache
def _block_probe() -> bytes:
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 13, "com.microsoft.nchwc" : 1]>
        probe () => (float[1, ?, 1, 1] blocked) <float[1, 4, 1, 1] plain = {0, 0, 0, 0}> {
            blocked = com.microsoft.nchwc.ReorderInput(plain)
        }""")
    return bytes(model.SerializeToString())
