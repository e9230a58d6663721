"""Building a plan for another instruction set than this machine's.

Kernels compile for any of them. The host lays out convolutions, and engines compile, only for the
CPU that they run on.
"""

import platform
import subprocess
import warnings
from dataclasses import replace

from collage.backends.backend import Backend, Backends, KernelBackend
from collage.errors import InputError
from collage.kernels.library import c_compiler
from collage.plan.candidate import Candidate
from collage.plan.machine import fits_here, this_isa
from collage.plan.plan import Plan
from collage.plan.target import HOST
from collage.rules import Offer

_BUILD_THERE = "build on such a machine, or pass --ray with a cluster that has one"


def buildable_here(
    plan: Plan, cover: list[Candidate], used: Backends
) -> tuple[Plan, list[Candidate]]:
    """The nearest plan and cover from which this machine can build a bundle for the plan's."""
    isa = plan.target.instructions
    used = {name: backend for name, backend in used.items() if backend.kind != "gpu"}
    if not used or fits_here(isa.name):
        return plan, cover
    mismatch = f"The plan is for {isa.name} and this machine has {this_isa().name}"
    if engines := [name for name, backend in used.items() if backend.kind != "kernel"]:
        raise InputError(
            f"{mismatch}, and {engines[0]!r} compiles only for the machine that it runs on: "
            f"{_BUILD_THERE}."
        )
    if not _links_for(isa.architecture):
        raise InputError(
            f"{mismatch}, and the C compiler does not link for {isa.architecture}: set CC to one "
            f"that does, such as {isa.architecture}-linux-gnu-gcc, or {_BUILD_THERE}."
        )
    plain = [_unblocked(c, used[c.backend]) if c.backend in used else c for c in cover]
    changed = {
        frozenset(old.region.names): new
        for old, new in zip(cover, plain, strict=True)
        if new != old
    }
    if not changed:
        return plan, cover
    warnings.warn(
        f"{mismatch}, so {len(changed)} of its kernels cannot keep the host's blocked layout. "
        f"What replaces them was not measured, and may be slower. To keep them, {_BUILD_THERE}.",
        stacklevel=3,
    )
    regions = tuple(
        replace(
            region,
            backend=c.backend,
            label=c.label,
            variant=dict(c.variant),
            cost=None,
            damage=None,
        )
        if (c := changed.get(frozenset(region.nodes)))
        else region
        for region in plan.regions
    )
    return replace(plan, regions=regions, estimated_cost=None, race={}), plain


def _unblocked(candidate: Candidate, backend: Backend) -> Candidate:
    """Itself if it does without the host's blocks, else a variant that does, else the host."""
    assert isinstance(backend, KernelBackend)
    variants = backend.variants(Offer(candidate.region, candidate.label))
    for choice in (candidate, *(replace(candidate, variant=variant) for variant in variants)):
        if all(call.reorders or not call.blocked for call in map(backend.call, choice.innermost)):
            return choice
    return Candidate(candidate.region, HOST)


def _links_for(architecture: str) -> bool:
    if architecture == platform.machine():
        return True
    command = [*(c_compiler() or ["cc"]), "-dumpmachine"]
    machine = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return machine.startswith(f"{architecture}-")
