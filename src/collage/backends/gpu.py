"""The backends of the GPU engine. Their rules need no GPU, so plans can be made anywhere."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from collage import rules
from collage.backends.backend import Backend, Backends
from collage.errors import DeviceError, InputError, suggestion
from collage.gpu import compilers
from collage.gpu.call import Call, Family
from collage.gpu.families import attention, chain, copies, cublas, cudnn, cutlass, pools, product
from collage.gpu.shapes import at_each_shape, is_folded
from collage.graph.region import Region
from collage.kernels.family import Knobs, Unsupported, need
from collage.plan.candidate import Candidate, Variant
from collage.plan.target import Setting
from collage.runtime.manifest import installed_version

GENERATED = "nvrtc"  # the backend that takes what the libraries leave

_PLANNED_ARCH = 90  # where neither a target nor a GPU says
_NEEDED_BY_ALL = ("cuda-bindings", "nvidia-cuda-nvrtc")
_CUTLASS_NOTICE = """step*.gpu.*.so hold NVIDIA's CUDA runtime, under the CUDA Toolkit's
licence agreement, and CUTLASS, under these terms:"""


class GpuBackend(Backend):
    """Turns a region into launches of the GPU engine."""

    kind = "gpu"
    default_settings: ClassVar[Mapping[str, Setting]] = {"arch": 0}
    families: ClassVar[Sequence[Family]]
    library: ClassVar[str] = "nvrtc"

    @property
    def arch(self) -> int:
        """The compute capability. The backends share a GPU, so one table may state it for all."""
        stated = {
            int(spec.settings.get("arch", 0))
            for spec in self.target.backends
            if "arch" in spec.settings
        } - {0}
        if len(stated) > 1:
            raise InputError("The GPU backends share one GPU: give them all the same arch.")
        return stated.pop() if stated else ((gpu := _this_gpu()) and gpu[1]) or _PLANNED_ARCH

    def unavailable(self) -> str | None:
        packages = dict.fromkeys((*_NEEDED_BY_ALL, self.distribution))
        missing = [name for name in packages if installed_version(name) is None]
        lacks = [f"it is not installed: pip install {' '.join(missing)}"] * bool(missing)
        if _NEEDED_BY_ALL[0] in missing:
            return lacks[0]
        from collage.runtime.gpu.device import library, this_device

        try:
            device = this_device()
        except DeviceError as error:
            return ", and ".join([str(error), *lacks])
        try:  # The system's own libraries will do.
            library("nvrtc"), library(self.library)
        except DeviceError as error:
            return next(iter(lacks), str(error))
        if device.arch != self.arch:
            return f"the target asks for arch {self.arch} and the {device.name} has {device.arch}"
        if not self._families():
            return f"it needs compute capability 8.0 or later, and the {device.name} is older"
        return (
            self._version_clash(installed)
            if (installed := installed_version(self.distribution))
            else None
        )

    def identity(self) -> object:
        return super().identity(), _this_gpu(), compilers.source_version()

    def _families(self) -> dict[str, Family]:
        return {family.label: family for family in self.families if self.arch in family.archs}

    def rule(self) -> rules.Rule:
        return rules.Rule(self._offers)

    def _offers(self, scope: Region) -> Iterator[rules.Offer]:
        """Families see the graph at the first set of shapes. Only `sizes` sees what that folds."""
        try:
            own = next(iter(at_each_shape(scope)))
        except Unsupported:  # Its check then gives the reason.
            own = scope
        left = Region.of(own.graph, (node.index for node in own.nodes if not is_folded(node)))
        for family in self._families().values():
            for offer in family.rule.offers(own if family is copies.SIZES else left):
                yield rules.Offer(replace(offer.region, graph=scope.graph), family.label)

    def check(self, offer: rules.Offer) -> str | None:
        families, reasons = self._families(), []
        if offer.label not in families:
            return f"nothing is labelled {offer.label!r}. {suggestion(offer.label, families)}"
        for rung in ("", *families[offer.label].rungs):
            variants, reason = _supported(type(self), offer, rung)
            if variants:
                return None
            reasons.append(reason)
        return reasons[0]

    def variants(self, offer: rules.Offer) -> Sequence[Variant]:
        return _supported(type(self), offer, "")[0]

    def _rungs(self, offer: rules.Offer) -> Sequence[Variant]:
        rungs = self._families()[offer.label].rungs
        return [variant for rung in rungs for variant in _supported(type(self), offer, rung)[0]]

    def calls(self, candidate: Candidate, region: Region) -> Sequence[Call]:
        """For its region at one set of shapes."""
        return self._families()[candidate.label].calls(region, dict(candidate.variant))


def gpu_names(backends: Backends) -> frozenset[str]:
    return frozenset(name for name, own in backends.items() if isinstance(own, GpuBackend))


@lru_cache(maxsize=4096)
def _supported(
    backend: type[GpuBackend], offer: rules.Offer, rung: str
) -> tuple[Sequence[Variant], str]:
    """The variants that serve all the samples' shapes, and the first reason to refuse one."""
    family = next(own for own in backend.families if own.label == offer.label)
    found: list[Variant] = []
    reasons: list[str] = []

    def add(knobs: Knobs) -> None:
        try:
            for region in regions:
                family.calls(region, knobs)
            found.append(tuple(sorted(knobs.items())))
        except Unsupported as reason:
            reasons.append(str(reason))

    try:
        need(offer.region.inputs and offer.region.outputs, "it has no inputs or no outputs")
        regions = at_each_shape(offer.region)
        for knobs in (own for region in regions for own in family.variants(region, rung)):
            add({**knobs, "rung": rung} if rung else knobs)
    except Unsupported as reason:
        reasons.append(str(reason))
    return list(dict.fromkeys(found)), next(iter(reasons), "it has no variant")


@lru_cache(maxsize=1)
def _this_gpu() -> tuple[str, int] | None:
    with suppress(ImportError, DeviceError):
        from collage.runtime.gpu.device import this_device

        return this_device().name, this_device().arch
    return None


class Nvrtc(GpuBackend):
    distribution = "nvidia-cuda-nvrtc"
    families = (
        *product.FAMILIES,
        attention.FAMILY,
        pools.FAMILY,
        *copies.FAMILIES,
        *chain.FAMILIES,
    )


class Cublas(GpuBackend):
    distribution = "nvidia-cublas"
    library = "cublasLt"
    families = cublas.FAMILIES


class Cudnn(GpuBackend):
    distribution = "nvidia-cudnn-cu13"
    library = "cudnn"
    families = cudnn.FAMILIES


class Cutlass(GpuBackend):
    distribution = "nvidia-cutlass"
    families = cutlass.FAMILIES

    def unavailable(self) -> str | None:
        lacks = [super().unavailable()]
        if not compilers.cutlass_headers() and self.distribution not in (lacks[0] or ""):
            lacks.append(
                f"its headers are missing: pip install {self.distribution}, or set CUTLASS_PATH"
            )
        if not compilers.nvcc():
            lacks.append("nvcc was not found: install the CUDA toolkit, or set CUDA_HOME")
        return "; ".join(filter(None, lacks)) or None

    def _notice(self, folder: Path) -> str | None:
        if not any(folder.glob("step*.gpu.*.so")):
            return None
        header = Path(compilers.cutlass_headers() or "", "cutlass/version.h").read_text("utf-8")
        return f"{_CUTLASS_NOTICE}\n\n{header.partition('*/')[0]}*/\n"
