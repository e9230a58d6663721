"""Turns ONNX nodes into a `Program` and the operands that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.graph.graph import Node, Value
from collage.kernels.abi import MAX_RANK
from collage.kernels.family import Constant, Operand, Unsupported, need, shape_of
from collage.kernels.program import Instruction, Program, Slot
from collage.plan.plan import Shape

_FLOAT_MAX = float(np.finfo(np.float32).max)
_RMS_NORMALIZATIONS = ("RMSNormalization", "SimplifiedLayerNormalization")


class Translation:
    """A program in the making. `accumulator` is the value that the enclosing kernel computes.

    Its operands are named `prefix` and a number.
    """

    def __init__(self, accumulator: Value | None = None, prefix: str = "operand") -> None:
        self.operands: dict[str, Operand] = {}
        self.shapes: list[tuple[Shape, ...]] = []  # of each operand, in each sample
        self._prefix = prefix
        self._instructions: list[Instruction] = []
        self._slots: dict[Value, Slot] = {}
        if accumulator is not None:
            self._slots[accumulator] = self("accumulator")

    def __call__(self, op: str, *arguments: Slot | float, detail: float = 0) -> Slot:
        """Append an instruction. Whole numbers are slots; floats are themselves."""
        slots = tuple(self("number", detail=a) if isinstance(a, float) else a for a in arguments)
        self._instructions.append(Instruction(op, slots, detail))
        return len(self._instructions) - 1

    def slot(self, value: Value | None) -> Slot:
        if value is None:
            raise Unsupported("an input is missing")
        if value not in self._slots:
            need(len(shape_of(value)) <= MAX_RANK, f"a tensor has over {MAX_RANK} axes")
            if (number := scalar(value)) is not None:
                self._slots[value] = self("number", detail=number)
            else:
                self._slots[value] = self.operand(value, value.observed)
        return self._slots[value]

    def constant(self, array: NDArray[Any]) -> Slot:
        return self.operand(Constant(lambda: array), (array.shape,))

    def redefine(self, value: Value, slot: Slot) -> None:
        self._slots[value] = slot

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            rule = (_ELEMENTWISE | _ROW_WISE).get(node.op)
            if rule is None:
                raise Unsupported(f"{node.op} is not element-wise")
            floats = node.outputs[:1] + tuple(node.reads if node.op in _ALL_FLOAT else ())
            need(all(value.dtype == np.float32 for value in floats), "it is not all float32")
            is_recent = node.opset >= 7 or node.proto.domain == "com.microsoft"
            need(len(node.outputs) == 1 and is_recent, "it has an old or rare form")
            self._slots[node.outputs[0]] = rule(self, node)

    def program(self, result: Value) -> Program:
        last = self.slot(result)
        return Program(tuple(self._instructions[: last + 1]))

    def operand(self, operand: Operand, shapes: tuple[Shape, ...]) -> Slot:
        self.operands[f"{self._prefix}{len(self.operands)}"] = operand
        self.shapes.append(shapes)
        return self("operand", detail=len(self.operands) - 1)


def scalar(value: Value | None) -> float | None:
    """A constant's number, if it holds just one."""
    if value is None or not value.is_constant or math.prod(shape_of(value)) != 1:
        return None
    return float(value.array().item())


def is_elementwise(node: Node) -> bool:
    return node.op in _ELEMENTWISE and _translates(node)


def is_row_wise(node: Node) -> bool:
    """Element-wise, or built on reductions over the last axis."""
    return (node.op in _ELEMENTWISE or node.op in _ROW_WISE) and _translates(node)


def _translates(node: Node) -> bool:
    try:
        Translation().add([node])
    except Unsupported:
        return False
    return True


_Rule = Callable[[Translation, Node], Slot]


def _folding(op: str) -> _Rule:
    return lambda t, node: reduce(lambda x, y: t(op, x, y), map(t.slot, node.inputs))


def _unary(formula: Callable[..., Slot], **defaults: float) -> _Rule:
    def rule(t: Translation, node: Node) -> Slot:
        values = (float(node.attributes.get(name, value)) for name, value in defaults.items())
        return formula(t, t.slot(node.input(0)), *values)

    return rule


def _plain(op: str) -> _Rule:
    return _unary(lambda t, x: t(op, x))


def _hard_sigmoid(t: Translation, x: Slot, alpha: float, beta: float) -> Slot:
    return t("at_least", 0.0, t("at_most", 1.0, t("fma", x, alpha, beta)))


def _softplus(t: Translation, x: Slot) -> Slot:
    return t("add", t("at_least", 0.0, x), t("log1p", t("exp", t("mul", t("abs", x), -1.0))))


def _swish(t: Translation, x: Slot, alpha: float) -> Slot:
    return t("mul", x, t("sigmoid", t("mul", x, alpha)))


def _gelu(t: Translation, node: Node) -> Slot:
    x = t.slot(node.input(0))
    x = t("add", x, t.slot(node.input(1))) if node.input(1) else x
    if node.attributes.get("approximate") == "tanh" or node.op == "com.microsoft.FastGelu":
        factor = math.sqrt(2 / math.pi)
        curve = t("tanh", t("mul", x, t("fma", t("mul", x, x), 0.044715 * factor, factor)))
    else:
        curve = t("erf", t("mul", x, math.sqrt(0.5)))
    return t("mul", x, t("fma", curve, 0.5, 0.5))


def _div(t: Translation, node: Node) -> Slot:
    # Only a power of two has an exact reciprocal, and a Floor may follow.
    divisor = scalar(node.input(1))
    if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 1e-30 < abs(divisor) < 1e30:
        return t("mul", t.slot(node.input(0)), 1 / divisor)
    return _folding("div")(t, node)


def _pow(t: Translation, node: Node) -> Slot:
    need(node.inputs[0] and node.inputs[0].dtype == np.float32, "it is not all float32")
    x, exponent = t.slot(node.input(0)), scalar(node.input(1))
    if exponent not in (1, 2, 3, 4) or exponent is None:
        raise Unsupported("its exponent is not a constant from 1 to 4")
    return reduce(lambda power, _: t("mul", power, x), range(1, int(exponent)), x)


def _clip(t: Translation, node: Node) -> Slot:
    low, high = (
        t.slot(bound) if (bound := node.input(position)) else node.attributes.get(name, default)
        for position, name, default in ((1, "min", -_FLOAT_MAX), (2, "max", _FLOAT_MAX))
    )
    return t("at_most", high, t("at_least", low, t.slot(node.input(0))))


def _where(t: Translation, node: Node) -> Slot:
    return t("if_positive", *map(t.slot, node.inputs))  # Booleans are read as 0 and 1.


def _constants(node: Node) -> list[NDArray[Any]]:
    values = [value for value in node.inputs[1:] if value and value.is_constant]
    need(len(values) == len(node.inputs) - 1, "its parameters are not constant")
    return [value.array().astype(np.float64) for value in values]


def _per_channel(t: Translation, node: Node, x: Slot, *factor_and_shift: NDArray[Any]) -> Slot:
    trailing = (1,) * (len(shape_of(node.input(0))) - 2)
    return t("fma", x, *(t.constant(array.reshape(-1, *trailing)) for array in factor_and_shift))


def _batch_normalization(t: Translation, node: Node) -> Slot:
    is_usual = node.attributes.get("spatial", 1) and not node.attributes.get("training_mode")
    need(is_usual and len(shape_of(node.input(0))) >= 2, "it has an old or rare form")
    scale, bias, mean, variance = _constants(node)
    factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return _per_channel(t, node, t.slot(node.input(0)), factor, bias - mean * factor)


def _row(t: Translation, node: Node, axes: Iterable[int]) -> Slot:
    rank = len(shape_of(node.input(0)))
    need(rank and list(axes) in ([-1], [rank - 1]), "it works along another axis than the last")
    return t.slot(node.input(0))


def _reduction(op: str) -> _Rule:
    def rule(t: Translation, node: Node) -> Slot:
        need(node.inputs[0] and node.inputs[0].dtype == np.float32, "it is not all float32")
        need(node.attributes.get("keepdims", 1), "it drops the reduced axis")
        axes = _constants(node)[0].ravel() if node.input(1) else node.attributes.get("axes", ())
        return t(op, _row(t, node, axes))

    return rule


def _normalized(t: Translation, node: Node, x: Slot) -> Slot:
    centred = x if node.op in _RMS_NORMALIZATIONS else t("sub", x, t("row_mean", x))
    variance = t("row_mean", t("mul", centred, centred))
    deviation = t("sqrt", t("add", variance, node.attributes.get("epsilon", 1e-5)))
    return t("mul", centred, t("div", 1.0, deviation))


def _layer_normalization(t: Translation, node: Node) -> Slot:
    x = _normalized(t, node, _row(t, node, [node.attributes.get("axis", -1)]))
    scale = t.slot(node.input(1))
    return t("fma", x, scale, t.slot(node.input(2))) if node.input(2) else t("mul", x, scale)


def _instance_normalization(t: Translation, node: Node) -> Slot:
    return _per_channel(t, node, _normalized(t, node, _row(t, node, [2])), *_constants(node))


def softmax_axis(node: Node) -> int:
    return int(node.attributes.get("axis", -1 if node.opset >= 13 else 1))


def _softmax(t: Translation, node: Node) -> Slot:
    x = _row(t, node, [softmax_axis(node)])
    weights = t("exp", t("sub", x, t("row_max", x)))
    return t("mul", weights, t("div", 1.0, t("row_sum", weights)))


_ELEMENTWISE: dict[str, _Rule] = {
    **{op: _folding(op.lower()) for op in ("Add", "Sub", "Mul", "Max", "Min")},
    **{
        op: _plain(op.lower())
        for op in ["Abs", "Sqrt", "Floor", "Ceil", "Exp", "Log", "Tanh", "Erf", "Sin", "Cos"]
    },
    "Sum": _folding("add"),
    "Div": _div,
    "Pow": _pow,
    "Clip": _clip,
    "Where": _where,
    "Gelu": _gelu,
    **{f"com.microsoft.{op}": _gelu for op in ("Gelu", "BiasGelu", "FastGelu")},
    "com.microsoft.QuickGelu": _unary(_swish, alpha=1.702),
    "Swish": _unary(_swish, alpha=1.0),
    "BatchNormalization": _batch_normalization,
    "Identity": _unary(lambda t, x: x),
    "Cast": _unary(lambda t, x: x),  # from float32 to float32, as exporters write it
    "Neg": _unary(lambda t, x: t("mul", x, -1.0)),
    "Reciprocal": _unary(lambda t, x: t("div", 1.0, x)),
    "Relu": _unary(lambda t, x: t("at_least", 0.0, x)),
    "LeakyRelu": _unary(lambda t, x, a: t("if_positive", x, x, t("mul", x, a)), alpha=0.01),
    "PRelu": lambda t, n: t("if_positive", x := t.slot(n.input(0)), x, _folding("mul")(t, n)),
    "Sigmoid": _plain("sigmoid"),
    "HardSigmoid": _unary(_hard_sigmoid, alpha=0.2, beta=0.5),
    "HardSwish": _unary(lambda t, x: t("mul", x, _hard_sigmoid(t, x, 1 / 6, 0.5))),
    "Softplus": _unary(_softplus),
    "Mish": _unary(lambda t, x: t("mul", x, t("tanh", _softplus(t, x)))),
}
_ROW_WISE: dict[str, _Rule] = {
    "ReduceSum": _reduction("row_sum"),
    "ReduceMean": _reduction("row_mean"),
    "ReduceMax": _reduction("row_max"),
    **dict.fromkeys(("LayerNormalization", *_RMS_NORMALIZATIONS), _layer_normalization),
    "InstanceNormalization": _instance_normalization,
    "Softmax": _softmax,
}
# The others also read conditions, exponents or axes.
_ALL_FLOAT = (_ELEMENTWISE | _ROW_WISE).keys() - {
    "Where",
    "Pow",
    "ReduceSum",
    "ReduceMean",
    "ReduceMax",
}
