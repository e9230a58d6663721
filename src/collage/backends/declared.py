"""A backend that a target file declares by its ops, such as an accelerator that is not at hand."""

from collections.abc import Mapping
from typing import ClassVar

import onnx

from collage import rules
from collage.backends.backend import Backend
from collage.errors import InputError, suggestion
from collage.plan.target import BackendSpec, Setting, Target


class Declared(Backend):
    kind = "declared"
    default_settings: ClassVar[Mapping[str, Setting]] = {
        "taps": True,
        "needs_multiply_accumulate": False,
    }

    def __init__(self, spec: BackendSpec, target: Target) -> None:
        super().__init__(spec, target)
        standard = [s.name for s in onnx.defs.get_all_schemas() if not s.domain]
        known = {name.casefold() for name in (*standard, "*")}
        self._ops = {op.strip().casefold() for op in spec.ops or ()}
        for op in spec.ops or ():
            if op.strip().casefold() not in known and "." not in op:  # A dot marks another domain.
                raise InputError(
                    f"The backend {spec.name!r} lists the unknown op {op!r}. "
                    f"{suggestion(op, standard)}"
                )

    @property
    def version(self) -> str | None:
        return self.spec.version

    def unavailable(self) -> str | None:
        return "it is declared by its ops and has no engine"

    def rule(self) -> rules.Rule:
        supported = rules.op_predicate(lambda node: bool({"*", node.op.casefold()} & self._ops))
        combined = rules.combine(supported, rules.neighbours)
        return rules.only_valid(combined, taps=bool(self.settings["taps"]))

    def check(self, offer: rules.Offer) -> str | None:
        if self.settings["needs_multiply_accumulate"]:
            return rules.needs_multiply_accumulate(offer.region)
        return None
