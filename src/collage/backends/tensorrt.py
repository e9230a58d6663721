"""TensorRT, through ONNX Runtime's provider. Its rule needs only a version, not the engine."""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from collage import rules
from collage.backends import tensorrt_ops
from collage.backends.engines import may_leave_host
from collage.backends.provider_options import TENSORRT_OPTIONS
from collage.backends.providers import (
    Cuda,
    ProviderBackend,
    missing_gpu_build,
    size_names,
)
from collage.backends.tensorrt_ops import EXPLICIT_BATCH, OLDEST, Version
from collage.errors import InputError
from collage.graph.graph import Graph, Node
from collage.graph.region import Region
from collage.plan.target import Setting
from collage.runtime import providers
from collage.runtime.manifest import installed_version

_PACKAGES = ("tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs", "tensorrt-cu12")
_INSTALL = "pip install 'tensorrt-cu13<11'"  # onnxruntime-gpu is linked against CUDA 13 and 10.x.


class TensorRt(ProviderBackend):
    provider = providers.TENSORRT
    default_settings: ClassVar[Mapping[str, Setting]] = {**Cuda.default_settings, "fp16": False}
    option_names: ClassVar[Mapping[str, str]] = {**Cuda.option_names, "fp16": "trt_fp16_enable"}
    option_types = TENSORRT_OPTIONS
    remedy = f"{Cuda.remedy} 'tensorrt-cu13<11'"

    @property
    def version(self) -> str | None:
        return self.spec.version or _installed()

    def missing(self) -> str | None:
        build = missing_gpu_build(self.provider)
        if installed := _installed():
            return build or self._version_clash(installed)
        if build:
            return f"{build}, then {_INSTALL}"
        # A target's version vouches for a TensorRT that pip does not know of.
        return None if self.spec.version else f"it is not installed: {_INSTALL}"

    def supported(self, graph: Graph) -> Iterable[Node]:
        release, sizes = self._release(), size_names(graph)
        return (
            node
            for node in filter(may_leave_host, graph.nodes)
            if tensorrt_ops.supports(node, release, is_size=node.name in sizes)
        )

    def rule(self) -> rules.Rule:
        if self._release() < EXPLICIT_BATCH:  # The largest regions often fail its check.
            return rules.combine(self.nodes_rule(), rules.neighbours)
        return super().rule()

    def check(self, offer: rules.Offer) -> str | None:
        if any(value.dims is None for value in offer.region.inputs):
            return "the rank of one of its inputs is not proven"
        if self._release() < EXPLICIT_BATCH and (reason := _no_batch(offer.region)):
            return f"TensorRT {self.version} has an implicit batch, and {reason}"
        return super().check(offer)

    def _release(self) -> Version:
        example = 'give one in the target file, such as version = "10.1"'
        if self.version is None:
            raise InputError(f"TensorRT is not installed, so its version is unknown: {example}.")
        found = re.fullmatch(r"(\d{1,4})(?:\.(\d{1,4})(?:\.[\w.+-]+)?)?", self.version)
        if not found or (release := (int(found[1]), int(found[2] or 0))) < OLDEST:
            raise InputError(f"{self.version!r} is no version of TensorRT from 6.0 up: {example}.")
        return release


def _installed() -> str | None:
    return next(filter(None, map(installed_version, _PACKAGES)), None)


def _no_batch(region: Region) -> str | None:
    """Why its inputs are not one batch of tensors of fixed shape."""
    shapes = [value.dims or () for value in region.inputs]
    if not all(shapes):
        return "one of its inputs is a scalar"
    leading = [shape[0] for shape in shapes]
    if len(leading) > 1 and (None in leading or len(set(leading)) > 1):
        return "its inputs' leading dimensions are not proven equal"
    if not all(isinstance(size, int) for shape in shapes for size in shape[1:]):
        return "an input has an open size behind the first"
    return None
