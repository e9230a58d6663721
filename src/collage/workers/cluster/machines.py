"""Which machines may measure for a target. Times from unlike machines cannot be compared."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from collage.backends.registry import backends_of
from collage.files import digest
from collage.plan.machine import fits_here, this_cpu, this_isa, usable_cores
from collage.plan.target import Target
from collage.runtime.manifest import installed_version

Name = TypeVar("Name")


@dataclass(frozen=True)
class Machine:
    cpu: str
    isa: str
    cores: int
    source: str  # a digest of Collage's code
    versions: Mapping[str, str | None]  # as installed, by backend
    identities: Mapping[str, object]  # by backend
    unavailable: Mapping[str, str]  # why, by backend


def this_machine(target: Target) -> Machine:
    backends = backends_of(target)
    return Machine(
        this_cpu(),
        target.isa if fits_here(target.isa) else this_isa().name,
        usable_cores(),
        _source_digest(),
        {name: installed_version(backend.distribution) for name, backend in backends.items()},
        {name: backend.identity() for name, backend in backends.items()},
        {name: why for name, backend in backends.items() if (why := backend.unavailable())},
    )


def left_out(machines: Mapping[Name, Machine], target: Target) -> dict[Name, str]:
    """Why machines cannot be used. The rest fit the target, and are of the commonest kind."""
    reasons = {name: why for name, each in machines.items() if (why := _misfit(each, target))}
    kinds = {
        name: digest(machine.versions, machine.identities)
        for name, machine in machines.items()
        if name not in reasons
    }
    counts = Counter(kinds.values())
    chosen = max(sorted(counts), key=counts.__getitem__, default=None)
    unlike = "its engines' versions or devices differ from those of the machines in use"
    return reasons | {name: unlike for name, kind in kinds.items() if kind != chosen}


def _misfit(machine: Machine, target: Target) -> str | None:
    if (machine.cpu, machine.isa) != (target.cpu, target.isa):
        return (
            f"it is {machine.cpu} with {machine.isa}: "
            "to use it, pass --target with the file that `collage target` writes there"
        )
    if machine.cores < target.threads:
        return f"it has too few cores: pass --threads {machine.cores}"
    if machine.source != _source_digest():
        return "its Collage differs from this one: install the same version on both"
    for name, backend in backends_of(target).items():
        if name in machine.unavailable:
            return f"the backend {name!r} cannot run there: {machine.unavailable[name]}"
        # The graph is prepared and kernels are named here, so only engines may be absent.
        here = installed_version(backend.distribution)
        if backend.kind != "engine" and machine.versions[name] != here:
            return (
                f"it has {backend.distribution} {machine.versions[name]} and this machine has "
                f"{here or 'none'}: install the same version on both"
            )
    return None


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    sources = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".c"))
    return digest([path.read_bytes() for path in sources])
