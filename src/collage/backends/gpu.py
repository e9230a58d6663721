"""cuBLAS, cuDNN and CUTLASS as backends with rules. Plans may use them, but nothing runs them."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from collage import rules
from collage.backends.backend import Backend, Backends
from collage.backends.gpu_layers import LAYERS, is_layer, layer_of, window_of, with_tails
from collage.errors import suggestion
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.family import Unsupported, need, only_output, shape_of
from collage.kernels.matching.translate import softmax_axis
from collage.runtime.manifest import installed_version

_MOST_ELEMENTS = 2**29  # CUTLASS counts a tensor's bytes in 32 bits, and cuDNN its elements.
_CUTLASS_VECTOR = 4  # floats in the 16 bytes that it reads and writes at once
_CUTLASS_TAPS = 32  # along an axis: its iterator keeps a bit for each
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")


class GpuLibrary(Backend):
    """The libraries share one GPU, so only a cut to another backend costs a copy."""

    kind = "gpu"
    # By label: what is offered, and a check that raises Unsupported.
    patterns: ClassVar[Mapping[str, tuple[rules.Rule, Callable[[Region], None]]]]

    def unavailable(self) -> str | None:
        absent = (
            ""
            if installed_version(self.distribution)
            else f"{self.distribution} is not installed, and "
        )
        return f"{absent}Collage has no GPU engine to run it: it serves only to plan"

    def rule(self) -> rules.Rule:
        return rules.union(
            *(rules.composite(label, own) for label, (own, _) in self.patterns.items())
        )

    def check(self, offer: rules.Offer) -> str | None:
        if offer.label not in self.patterns:
            return f"nothing is labelled {offer.label!r}. {suggestion(offer.label, self.patterns)}"
        try:
            for value in (*offer.region.inputs, only_output(offer.region)):
                need(value.dtype == np.float32, "it is not all float32")
                need(
                    0 < math.prod(shape_of(value)) < _MOST_ELEMENTS,
                    "a tensor is empty, or has 2**29 elements",
                )
            self.patterns[offer.label][1](offer.region)
        except Unsupported as reason:
            return str(reason)
        return None


def gpu_names(backends: Backends) -> frozenset[str]:
    return frozenset(name for name, own in backends.items() if isinstance(own, GpuLibrary))


def _is_product(node: Node) -> bool:
    return is_layer(node) and math.prod((node.reads[1].shape or ())[2:]) == 1


def _check_product(region: Region) -> None:
    layer = layer_of(region)
    is_pointwise = {*layer.window.strides, layer.groups} == {1} and not any(layer.window.pads)
    need(is_pointwise, "it is not pointwise")
    need(layer.activation in ("", "ReLU"), f"cuBLAS has no exact {layer.activation}")


def _is_batched(node: Node) -> bool:
    is_one_matrix = (
        node.reads and node.reads[-1].is_constant and len(node.reads[-1].shape or ()) == 2
    )
    return node.op == "MatMul" and not is_one_matrix


def _check_batched(region: Region) -> None:
    left, right = map(shape_of, region.nodes[0].inputs)
    need(min(len(left), len(right)) > 1, "a factor is no matrix")
    need(math.prod(right[:-2]) == 1 or left[:-2] == right[:-2], "it broadcasts its matrices")


class Cublas(GpuLibrary):
    distribution = "nvidia-cublas"
    patterns: ClassVar = {
        "product": (with_tails(*LAYERS, where=_is_product), _check_product),
        "batched": (rules.op_predicate(_is_batched), _check_batched),
    }


def _check_convolution(region: Region) -> None:
    activation = layer_of(region).activation
    need(activation in ("", "ReLU"), f"cuDNN does not fuse {activation}")


def _check_pool(region: Region) -> None:
    node, sizes = region.nodes[0], shape_of(region.nodes[0].reads[0])[2:]
    window = window_of(node, node.attributes.get("kernel_shape") or sizes)
    need(max(window.dilations) == 1, "it is dilated")
    axes = zip(sizes, window.pads, window.taps, window.strides, strict=True)
    floors = tuple((size + 2 * pad - taps) // stride + 1 for size, pad, taps, stride in axes)
    need(floors == shape_of(only_output(region))[2:], "it rounds its size up")


def _check_softmax(region: Region) -> None:
    last = len(shape_of(only_output(region))) - 1
    need(softmax_axis(region.nodes[0]) in (-1, last), "it works along another axis than the last")


class Cudnn(GpuLibrary):
    distribution = "nvidia-cudnn-cu13"
    patterns: ClassVar = {
        "conv": (with_tails("Conv"), _check_convolution),
        "pool": (rules.op_predicate(lambda node: node.op in _POOLS), _check_pool),
        "softmax": (rules.op_predicate(lambda node: node.op == "Softmax"), _check_softmax),
    }


def _check_fused(region: Region) -> None:
    """An image's channels can be padded, but not a matrix's depth."""
    layer, vector = layer_of(region), _CUTLASS_VECTOR
    need(layer.groups == 1, "it has groups")
    need(layer.window.taps or layer.depth % vector == 0, f"its depth is no multiple of {vector}")
    need(layer.columns % vector == 0, f"its columns are no multiple of {vector}")
    need(
        max(layer.window.taps, default=1) <= _CUTLASS_TAPS,
        f"it has over {_CUTLASS_TAPS} taps along an axis",
    )


class Cutlass(GpuLibrary):
    distribution = "nvidia-cutlass"
    patterns: ClassVar = {"layer": (with_tails(*LAYERS), _check_fused)}
