"""A library backend: it offers fixed patterns, and nothing that joins them."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx

from collage import rules
from collage.backends import EngineBackend, Region, Setting
from collage.rules import anything, constant, op, optional

_DENSE = optional("Add", op("MatMul", anything, constant), constant)
_PATTERNS = {"dense": _DENSE, "dense_relu": op("Relu", _DENSE)}


class Dense(EngineBackend):
    distribution = "collage-dense"
    loader = "collage_dense.runtime:load"
    default_settings: ClassVar[Mapping[str, Setting]] = {"max_width": 4096}

    def rule(self) -> rules.Rule:
        layers = (
            rules.composite(label, rules.pattern(root, _is_float_layer))
            for label, root in _PATTERNS.items()
        )
        return rules.only_valid(rules.union(*layers), max_exits=1)

    def check(self, offer: rules.Offer) -> str | None:
        width = offer.region.nodes[0].reads[1].array().shape[-1]
        limit = int(self.settings["max_width"])
        return f"it is {width} wide, over max_width = {limit}" if width > limit else None

    def compile(self, model: Path, destination: Path) -> None:
        graph = onnx.load(model).graph
        constants = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
        operands = {
            node.op_type: [constants[name] for name in node.input if name in constants]
            for node in graph.node
        }
        with destination.open("wb") as file:
            np.savez(
                file,
                weight=operands["MatMul"][0],
                bias=operands.get("Add", [np.float32(0)])[0],
                relu="Relu" in operands,
            )


def _is_float_layer(region: Region) -> bool:
    return len(region.inputs) == 1 and all(value.dtype == np.float32 for value in region.reads)
