"""Nodes as a `Program` with its operands. Masks are worked out on the GPU too, as 0 and 1."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from collage.gpu.call import Tensor, Weights
from collage.gpu.codegen.operands import Shape, View
from collage.gpu.layout import Ghost, looked_through, operand, view_of
from collage.graph.graph import Graph, Node, Value
from collage.kernels.family import Constant, Unsupported, need
from collage.kernels.matching import translate
from collage.kernels.matching.translate import Translation, scalar
from collage.kernels.program import Slot

_EXACT_IN_FLOATS = 2**24

_LOGIC: Mapping[str, Callable[..., Slot]] = {
    "And": lambda t, x, y: t("mul", x, y),
    "Or": lambda t, x, y: t("max", x, y),
    "Not": lambda t, x: t("sub", 1.0, x),
    "Equal": lambda t, x, y: t("equal", x, y),
    "Less": lambda t, x, y: t("less", x, y),
    "LessOrEqual": lambda t, x, y: t("less_or_equal", x, y),
    "Greater": lambda t, x, y: t("less", y, x),
    "GreaterOrEqual": lambda t, x, y: t("less_or_equal", y, x),
}


def _is_logic(node: Node) -> bool:
    """Whole numbers are read as floats, so they are compared only with small constants."""
    dtypes, result = {str(value.dtype) for value in node.reads}, str(node.outputs[0].dtype)
    if node.op == "Cast":
        return dtypes < {"bool", "float32", "int32", "int64"} and result in ("bool", "float32")
    if (
        node.op not in _LOGIC
        or node.opset < 7
        or not dtypes & {"bool", "float32", "int32", "int64"}
    ):
        return False
    numbers = (scalar(value) for value in node.reads if value.is_constant)
    is_small = any(n is not None and abs(n) < _EXACT_IN_FLOATS for n in numbers)
    return is_small or dtypes < {"bool", "float32"}


def is_row_wise(node: Node) -> bool:
    return _is_logic(node) or translate.is_row_wise(node)


class GpuTranslation(Translation):
    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not _is_logic(node):
                super().add([node])
                continue
            slots, result = list(map(self.slot, node.inputs)), node.outputs[0]
            if node.op != "Cast":
                slots = [_LOGIC[node.op](self, *slots)]
            elif result.dtype == np.bool_:
                slots = [self("sub", 1.0, self("equal", *slots, 0.0))]
            self.redefine(result, *slots)

    def bound(
        self, graph: Graph, shape: Shape, moves: Mapping[Value, Node] | None = None
    ) -> tuple[list[View], dict[str, Tensor | Weights]]:
        """Its operands as views of this shape, through these moves, and their tensors."""
        views: list[View] = []
        inputs: dict[str, Tensor | Weights] = {}
        for (name, own), shapes in zip(self.operands.items(), self.shapes, strict=True):
            ghost: Ghost
            if isinstance(own, Value):
                tensor, ghost = looked_through(graph, own, moves or {})
                inputs[name] = operand(tensor)
            else:
                assert isinstance(own, Constant)
                ghost = np.empty(shapes[0], np.uint8)
                inputs[name] = Weights(own.array, ghost.size)
            views.append(view_of(name, broadcast(ghost, shape)))
        need(len(inputs) <= 32, "it reads over 32 tensors")
        return views, inputs


def broadcast(ghost: Ghost, shape: Shape) -> Ghost:
    try:
        return np.broadcast_to(ghost, shape)
    except ValueError:
        raise Unsupported("an operand is larger than its result") from None
