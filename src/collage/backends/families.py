"""A kernel backend as a table of families."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from collage import rules
from collage.backends.backend import KernelBackend
from collage.errors import suggestion
from collage.files import digest
from collage.kernels import library
from collage.kernels.family import Call, Family, Unsupported, need_whole
from collage.kernels.version import version_of
from collage.plan.candidate import Candidate, Variant


class FamilyBackend(KernelBackend):
    @abstractmethod
    def families(self) -> Mapping[str, Family]:
        """By label."""

    def rule(self) -> rules.Rule:
        return rules.union(*(rules.composite(f.label, f.rule) for f in self.families().values()))

    def check(self, offer: rules.Offer) -> str | None:
        families = self.families()
        if offer.label not in families:
            return f"no kernel is labelled {offer.label!r}. {suggestion(offer.label, families)}"
        try:
            self.call(Candidate(offer.region, self.spec.name, offer.label, self.variants(offer)[0]))
        except Unsupported as reason:
            return str(reason)
        return None

    def variants(self, offer: rules.Offer) -> Sequence[Variant]:
        all_knobs = self.families()[offer.label].variants(offer.region, self.target)
        return [tuple(sorted(knobs.items())) for knobs in all_knobs]

    def _rungs(self, offer: rules.Offer) -> Sequence[Variant]:
        all_knobs = self.families()[offer.label].rungs(offer.region, self.target)
        return [tuple(sorted(knobs.items())) for knobs in all_knobs]

    def call(self, candidate: Candidate) -> Call:
        family = self.families()[candidate.label]
        call = family.call(candidate.region, dict(candidate.variant), self.target)
        need_whole(candidate.region, call)
        return replace(call, version=self.source_version(candidate.label))

    def source_version(self, label: str | None = None) -> str:
        if label is None:
            return digest([self.source_version(label) for label in self.families()])
        return version_of(self.families()[label].call.__module__)

    def upgraded(self, label: str, variant: Variant) -> Variant:
        return tuple(sorted(self.families()[label].upgrade(dict(variant)).items()))

    def link(
        self, objects: Mapping[str, bytes], folder: Path, needs: Sequence[Path]
    ) -> library.Library:
        return library.link(objects, self.target.instructions, folder, needs)
