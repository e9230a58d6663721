"""Kernels that Collage writes and TVM compiles. TVM is imported only when they are needed."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from collage import rules
from collage.backends.families import FamilyBackend
from collage.errors import InputError
from collage.graph.region import Region
from collage.kernels import library
from collage.kernels.abi import Code, Routine
from collage.kernels.family import Call, Family
from collage.plan.candidate import BODIES, Candidate, Variant
from collage.runtime.manifest import installed_version


@cache
def _families() -> Mapping[str, Family]:
    if installed_version(Tvm.distribution) is None:
        raise InputError("The tvm backend needs TVM to offer kernels: pip install apache-tvm.")
    from collage.kernels.families import FAMILIES

    return {family.label: family for family in FAMILIES}


def _with_bodies(scope: Region) -> Iterator[rules.Offer]:
    nodes = filter(scope.graph.bodies_of, scope.nodes)
    return (rules.Offer(Region(scope.graph, node.index, 1)) for node in nodes)


class Tvm(FamilyBackend):
    distribution = "apache-tvm"

    def unavailable(self) -> str | None:
        if sys.platform != "linux" or not self.target.instructions.architecture:
            return "kernels are generated for Linux on x86-64 and aarch64 only"
        if library.c_compiler() is None:
            return "no C compiler was found to link its kernels: install gcc or clang, or set CC"
        return super().unavailable()

    def families(self) -> Mapping[str, Family]:
        return _families()

    # A node with bodies is no kernel itself. It stands for those that were found for its bodies.

    def rule(self) -> rules.Rule:
        return rules.union(super().rule(), rules.composite(BODIES, rules.Rule(_with_bodies)))

    def check(self, offer: rules.Offer) -> str | None:
        is_planned = offer.label == BODIES and offer.region.graph.bodies_of(offer.region.nodes[0])
        return None if is_planned else super().check(offer)

    def variants(self, offer: rules.Offer) -> Sequence[Variant]:
        return [()] if offer.label == BODIES else super().variants(offer)

    def _rungs(self, offer: rules.Offer) -> Sequence[Variant]:
        if offer.label != BODIES:
            return super()._rungs(offer)
        bodies = offer.region.graph.bodies_of(offer.region.nodes[0])
        return [(("rung", "by_layer"),)] * any(body.is_lowered for body in bodies)

    def call(self, candidate: Candidate) -> Call:
        from collage.kernels.codegen.reorder import Reorder

        call = super().call(candidate)
        if not call.blocked or self.target.instructions.shares_blocks:
            return call
        return replace(call, reorders=(Reorder(to_blocks=True).code, Reorder(to_blocks=False).code))

    def source_version(self, label: str | None = None) -> str:
        return super().source_version(None if label == BODIES else label)

    def symbol(self, code: Code) -> str:
        return library.symbol_of(code, self.target)

    def compile(self, code: Code) -> bytes:
        from collage.kernels.codegen.builder import Builder

        assert not isinstance(code.kernel, Routine)
        builder = Builder(self.target.instructions, self.target.threads, code.signature)
        code.kernel.emit(builder)
        return builder.compile(self.symbol(code))
