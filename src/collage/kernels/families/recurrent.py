"""Offers LSTM and GRU with their usual activations. The knobs `rows` and `vectors` are the tile."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.gemm.packer import Gather, along, padded, sums_of
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.recurrent import GATES, Recurrent
from collage.kernels.families.tuning import tile_of
from collage.kernels.family import Call, Constant, Family, Knobs, Operand, need, shape_of
from collage.kernels.matching.weights import Matrix
from collage.kernels.sizes import round_up
from collage.plan.target import Target

_REVERSALS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"]}
_STATES = {4: "lengths", 5: "hidden", 6: "cell"}  # by their place among the inputs


def _need_usual_form(node: Node, directions: int) -> None:
    attributes, usual = node.attributes, _ACTIVATIONS[node.op] * directions
    need(node.reads[0].dtype == np.float32, "it is not all float32")
    need(attributes.get("activations", usual) == usual, "its activations are not the usual ones")
    is_rare = "clip" in attributes or attributes.get("input_forget") or attributes.get("layout")
    need(node.opset >= 7 and not (is_rare or node.input(7)), "it has an old or rare form")
    need(node.op == "LSTM" or attributes.get("linear_before_reset"), "it resets before its product")
    need(all(v.is_constant for v in node.inputs[1:4] if v), "its weights are not constant")


def _gather(kernel: Recurrent, depth: int, lanes: int) -> Gather:
    gates = padded(
        along(1, 3, range(GATES[kernel.op] * kernel.hidden)),
        round_up(kernel.hidden, lanes),
        GATES[kernel.op],
    )
    directions = along(0, 3, range(len(kernel.reversals)))
    columns = sums_of(directions, padded(gates, kernel.gate_row(lanes)))
    return Gather(along(2, 3, range(depth)), columns, kernel.tile.vectors * lanes)


def _bias(kernel: Recurrent, value: Value | None, lanes: int) -> NDArray[Any]:
    shape = 2 * len(kernel.reversals), GATES[kernel.op], kernel.hidden
    gates = value.array().reshape(shape) if value else np.zeros(shape)
    rows = np.pad(gates, [(0, 0), (0, 0), (0, -kernel.hidden % lanes)]).reshape(len(gates), -1)
    return np.pad(rows, [(0, 0), (0, kernel.gate_row(lanes) - rows.shape[1])])


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    node, lanes = region.nodes[0], target.instructions.lanes
    need(len(region) == 1 and node.op in GATES, "it is not one LSTM or GRU")
    reversals = _REVERSALS[node.attributes.get("direction", "forward")]
    _need_usual_form(node, len(reversals))
    data, weights, recurrence = (value for value in node.inputs[:3] if value)
    features, hidden = shape_of(weights)[2], shape_of(recurrence)[2]
    need(features and hidden, "it is empty")
    kinds = dict(zip(node.proto.output, ("steps", "hidden", "cell"), strict=False))
    outputs = dict(zip(("output", "second", "third"), region.outputs, strict=False))
    results = tuple((name, kinds[value.name]) for name, value in outputs.items())
    kernel = Recurrent(node.op, reversals, features, hidden, results, FLOAT32, tile_of(knobs))
    inputs: dict[str, Operand] = {"input": data}
    for name, value in {"weights": weights, "recurrence": recurrence}.items():
        gather = partial(_gather, kernel, shape_of(value)[2], lanes)
        inputs[name] = Matrix(value, 2, 1).packed(FLOAT32, gather)
    inputs["bias"] = Constant(partial(_bias, kernel, node.input(3), lanes))
    inputs |= {name: state for place, name in _STATES.items() if (state := node.input(place))}
    return Call(kernel, inputs, outputs)


def _variants(region: Region, target: Target) -> list[Knobs]:
    """A single sequence needs the widest tile to keep the multipliers busy."""
    tile = FLOAT32.unit.tiles(target.instructions)[-1]
    knobs = {"rows": tile.rows, "vectors": tile.vectors}
    _call(region, knobs, target)
    return [knobs]


FAMILY = Family("recurrent", rules.op_predicate(lambda node: node.op in GATES), _variants, _call)
