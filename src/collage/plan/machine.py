"""The instruction sets that kernels are generated for, and what this machine has."""

import ctypes
import math
import os
import platform
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from collage.plan.cgroups import cpu_quotas, memory_limits


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str
    lanes: int  # floats in a vector
    registers: int  # vector registers
    block: int  # channels in a block of the host's convolution layout; 0 where it has none
    llvm_cpu: str
    features: tuple[str, ...] = ()  # as Linux lists them
    has_dot: bool = False  # an instruction that multiplies and adds four bytes at once

    @property
    def shares_blocks(self) -> bool:
        """Whether the host's blocks are those of kernels, which are one vector wide."""
        return self.block == self.lanes


_SSE = ("sse4.2", "popcnt")
_AVX2 = (*_SSE, "avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AMX = ("amx_tile", "amx_bf16", "amx_int8")

# Widest first: a machine has the first one whose features it has.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("amx", "x86_64", 16, 32, 16, "x86-64-v4", (*_AVX512, "avx512_vnni", *_AMX), True),
        Isa("avx512vnni", "x86_64", 16, 32, 16, "x86-64-v4", (*_AVX512, "avx512_vnni"), True),
        Isa("avx512", "x86_64", 16, 32, 16, "x86-64-v4", _AVX512),
        Isa("avxvnni", "x86_64", 8, 16, 8, "x86-64-v3", (*_AVX2, "avx_vnni"), True),
        Isa("avx2", "x86_64", 8, 16, 8, "x86-64-v3", _AVX2),
        Isa("sse4", "x86_64", 4, 16, 8, "x86-64-v2", _SSE),
        Isa("neondot", "aarch64", 4, 32, 0, "generic", ("asimddp",), True),
        Isa("neon", "aarch64", 4, 32, 0, "generic"),
        Isa("other", "", 4, 16, 0, ""),
    )
}


@cache
def _cpuinfo() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def features() -> set[str]:
    info = _cpuinfo()
    return set(info.get("flags", info.get("Features", "")).replace("sse4_2", "sse4.2").split())


def can_run(isa: Isa) -> bool:
    is_listed = isa.architecture in ("", platform.machine()) and set(isa.features) <= features()
    return is_listed and (_AMX[0] not in isa.features or _may_use_tiles())


@cache
def _may_use_tiles() -> bool:
    """Linux lets a process use AMX only once it has asked, and may refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def this_isa() -> Isa:
    return next(isa for isa in ISAS.values() if can_run(isa))


def fits_here(name: str) -> bool:
    """Whether what is built for an instruction set runs here, with the host's layout the same."""
    isa, own = ISAS.get(name), this_isa()
    return isa is not None and can_run(isa) and (isa.lanes, isa.block) == (own.lanes, own.block)


def this_cpu() -> str:
    """The processor's name. Virtual machines blur it, so the model numbers go with it."""
    info = _cpuinfo()
    name = info.get("model name") or platform.processor() or platform.machine()
    numbers = [f"{key} {info[key]}" for key in ("cpu family", "model", "CPU part") if key in info]
    return f"{name} ({', '.join(numbers)})" if numbers else name


def _allowed_cpus() -> Collection[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)


def usable_cpus(root: Path = Path("/")) -> int:
    """The threads that this process can run at once, within its control groups' CPU quotas."""
    return min([len(_allowed_cpus()), *map(math.ceil, cpu_quotas(root))])


def usable_cores(root: Path = Path("/")) -> int:
    """Likewise, but with only one thread on each physical core."""
    cores = usable_cpus(root)
    with suppress(OSError):
        topology = (root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in _allowed_cpus())
        cores = min(cores, len({(each / "thread_siblings_list").read_text() for each in topology}))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of physical memory, within this process's control groups' limits. POSIX only."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits(root)])
