"""A candidate: one way to run one region."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from collage.files import digest
from collage.plan.target import HOST

if TYPE_CHECKING:
    from collage.graph.graph import Body
    from collage.graph.region import Region

# The knobs of an implementation, as sorted (name, value) pairs.
Variant = tuple[tuple[str, int | str], ...]

BODIES = "bodies"  # the label of an If, a Loop or a Scan that has kernels inside


@dataclass(frozen=True)
class Candidate:
    region: Region
    backend: str
    label: str = ""  # of the composite rule that offered it
    variant: Variant = ()

    @property
    def on_host(self) -> bool:
        return self.backend == HOST

    @property
    def bodies(self) -> list[Body]:
        """Its rung takes each body's lowered kernels, where there are any."""
        found = self.region.graph.bodies_of(self.region.nodes[0]) if self.label == BODIES else []
        return [*{own.attribute: own for own in found if self.rung or not own.is_lowered}.values()]

    @property
    def innermost(self) -> list[Candidate]:
        """The kernels in its bodies, or else itself."""
        return [c for body in self.bodies for own in body.placed for c in own.innermost] or [self]

    @cached_property
    def rung(self) -> str:
        """Its lowered precision. Empty if it is exact."""
        return str(dict(self.variant).get("rung", ""))

    @cached_property
    def key(self) -> str:
        """Equal for candidates that take equal time, in this model or another."""
        if self.on_host:  # What a node costs there depends on what the host fuses it with.
            return digest(self.region.graph.fingerprint, self.region.indices)
        return digest(self.region.fingerprint, self.backend, self.variant)

    def __str__(self) -> str:
        return f"{self.region} on {self.backend}"
