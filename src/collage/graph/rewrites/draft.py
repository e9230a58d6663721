"""A model while it is being rewritten."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from collage.graph.declared import without_declared_sizes
from collage.graph.graph import Value, subgraphs
from collage.graph.host import replace_all
from collage.graph.rewrites.inference import Inference, sharpened
from collage.graph.simplify import drop_unused, fold_constants, post_order
from collage.graph.types import inferred_types, values_of
from collage.graph.weights import WEIGHTS, WeightFile

Nodes = list[onnx.NodeProto]


class Draft:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.model, self.folder, self._weights = (
            deepcopy(model),
            folder,
            WeightFile(folder / WEIGHTS),
        )
        self.is_changed = False
        # The proven sizes that were folded. Inference is wrong for a few ops, so a run checks them.
        self.assumed: dict[str, Sequence[int | str | None]] = {}
        self._infer()

    def _infer(self) -> None:
        self.types = inferred_types(without_declared_sizes(self.model), self.folder)
        self.values: Mapping[str, Value] = values_of(self.model, self.types, self.folder)
        self.returned = [output.name for output in self.model.graph.output]

    def sharpen_types(self) -> None:
        """The host's inference loses all sizes behind a list of them that has an open one."""
        known = Inference(self.values, self.opsets)
        for node in self.model.graph.node:
            known.add(node)
        for name, value in self.values.items():
            if (sharp := sharpened(value, known.values[name])) is not value:
                self.types[name], self.assumed[name] = sharp.type, known.values[name].dims or ()

    @property
    def opsets(self) -> Mapping[str, int]:
        return {o.domain.replace("ai.onnx", ""): o.version for o in self.model.opset_import}

    def constant(self, name: str, array: NDArray[Any]) -> str:
        self.model.graph.initializer.append(self._weights.add(name, array))
        return name

    def apply(self, rewrite: Callable[["Draft", Nodes], Nodes], *, fold: bool = True) -> bool:
        """`rewrite` gets copies of the nodes, and gives sorted ones. Says whether they differ."""
        graph = self.model.graph
        nodes = post_order(rewrite(self, deepcopy(list(graph.node))), self.returned)
        if _by_name(nodes) == _by_name(graph.node):
            drop_unused(graph)
            return False
        replace_all(graph.node, nodes)
        if fold:
            fold_constants(self.model, self.folder, self._weights)
        drop_unused(graph)
        self.is_changed = True
        self._infer()
        return True


def _by_name(nodes: Sequence[onnx.NodeProto]) -> Mapping[tuple[str, ...], onnx.NodeProto]:
    return {tuple(node.output): node for node in nodes}


def rename_reads(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """In its subgraphs too, unless they have values of their own by those names."""
    replace_all(node.input, (names.get(name, name) for name in node.input))
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        outer = {old: new for old, new in names.items() if own.isdisjoint((old, new))}
        for inner in graph.node:
            rename_reads(inner, outer)
