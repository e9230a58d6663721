"""Shortens a run of moves to a Slice of the last axis, a Reshape of it, and a Transpose.

PyTorch's `MultiheadAttention` cuts out its heads in eight steps, and merges them with the batch on
the way. So each axis is followed as a list of factors, which are parts of the first tensor's axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper

from collage.graph.graph import names_read, op_of
from collage.graph.rewrites.draft import Draft, Nodes
from collage.graph.rewrites.inference import Inference
from collage.graph.rewrites.open_sizes import Dims, Size

_MOVES = ("Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_LEAST_SAVED = 2  # nodes. Kernels read through shorter runs as they are.


@dataclass(frozen=True)
class _Factor:
    axis: int
    size: Size
    stride: int = 1  # within its axis


_Axis = tuple[_Factor, ...]  # One of size 1 has none.


@dataclass(frozen=True)
class _Run:
    source: str
    dims: Dims
    axes: Sequence[_Axis]
    length: int = 0
    part: range | None = None  # of the last axis, if a Gather has picked one


def compose_moves(draft: Draft, nodes: Nodes) -> Nodes:
    if all(op_of(node) != "Transpose" for node in nodes):
        return nodes
    known, runs, result = Inference(draft.values, draft.opsets), dict[str, _Run](), Nodes()
    ends = {n for node in nodes if op_of(node) not in (*_MOVES, "Shape") for n in names_read(node)}
    for node in nodes:
        known.add(node)
        shorter = None
        if op_of(node) in _MOVES and (dims := known.values[source := node.input[0]].dims):
            axes = [(_Factor(axis, size),) * (size != 1) for axis, size in enumerate(dims)]
            starts = filter(None, (runs.get(source), _Run(source, dims, axes)))
            if run := next(filter(None, (_moved(own, node, known) for own in starts)), None):
                runs[name := node.output[0]] = run = replace(run, length=run.length + 1)
                shorter = _shortened(draft, run, name) if name in ends else None
        result += shorter or [node]
    return result


def _moved(run: _Run, node: onnx.NodeProto, known: Inference) -> _Run | None:
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    stated = known.listed(node.input[1]) if node.input[1:] else attributes.get("axes", [])
    axes, op = list(run.axes), op_of(node)
    if op == "Transpose":
        return replace(run, axes=[axes[i] for i in attributes.get("perm", range(len(axes))[::-1])])
    if op == "Reshape" and stated and not (0 in stated and attributes.get("allowzero")):
        regrouped = _regrouped(axes, stated)
        return None if regrouped is None else replace(run, axes=regrouped)
    if not stated or not all(isinstance(number, int) for number in stated):
        return None
    if op == "Unsqueeze":
        for axis in sorted(number % (len(axes) + len(stated)) for number in stated):
            axes.insert(axis, ())
        return replace(run, axes=axes)
    if op == "Squeeze":
        gone = {number % len(axes) for number in stated}
        kept = [own for axis, own in enumerate(axes) if axis not in gone]
        return None if any(axes[axis] for axis in gone) else replace(run, axes=kept)
    if op == "Gather" and known.sizes[node.input[1]].ndim == 0 and run.part is None:
        match axes.pop(attributes.get("axis", 0)):
            case [_Factor(axis, int(size), stride)] if axis == len(run.dims) - 1:
                first = stated[0] % size * stride
                is_outermost = size * stride == run.dims[-1] and -size <= stated[0] < size
                return (
                    replace(run, axes=axes, part=range(first, first + stride))
                    if is_outermost
                    else None
                )
    return None


def _regrouped(axes: Sequence[_Axis], stated: Sequence[Size]) -> list[_Axis] | None:
    """From both ends. One size need not be understood, as it is what the others leave."""
    factors, found = list(chain(*axes)), dict[int, _Axis]()
    for end, positions in ((0, range(len(stated))), (-1, range(len(stated))[::-1])):
        for i in (i for i in positions if i not in found):
            sizes = [own.size for own in chain(*axes[i : i + 1])] if stated[i] == 0 else [stated[i]]
            if (taken := _taken(factors, sizes[:: end or 1], end)) is None:
                break
            found[i], factors = taken
    if len(stated) - len(found) > 1 or (factors and len(found) == len(stated)):
        return None
    return [found.get(i, tuple(factors)) for i in range(len(stated))]


def _taken(
    factors: Sequence[_Factor], sizes: Sequence[Size], end: int
) -> tuple[_Axis, list[_Factor]] | None:
    """The factors at this end that make up these sizes, and the others."""
    rest, taken = list(factors), list[_Factor]()
    for size in sizes:
        while size != 1:
            if not rest:
                return None
            own = rest.pop(end)
            if own.size == size:
                size = 1
            elif (
                not (isinstance(size, int) and isinstance(own.size, int)) or min(size, own.size) < 1
            ):
                return None
            elif size % own.size == 0:
                size //= own.size
            elif own.size % size == 0:
                inner = size if end else own.size // size
                outer = _Factor(own.axis, own.size // inner, own.stride * inner)
                parts = [outer, replace(own, size=inner)]
                own, size = parts.pop(end), 1
                rest = rest + parts if end else parts + rest
            else:
                return None
            taken.append(own)
    return tuple(taken[:: end or 1]), rest


def _shortened(draft: Draft, run: _Run, name: str) -> Nodes | None:
    last, own = len(run.dims) - 1, list(chain(*run.axes))
    ones = [_Factor(axis, 1) for axis, size in enumerate(run.dims) if size == 1]
    if len(own) + len(ones) != len(run.axes) or any(axis[1:] for axis in run.axes):
        return None
    wanted = [axis[0] if axis else ones.pop(0) for axis in run.axes]
    cut = sorted(wanted, key=lambda factor: (factor.axis, -factor.stride))
    if [factor.axis for factor in cut[: last + 1]] != list(range(last + 1)):
        return None
    steps: list[tuple[str, list[list[Any]], dict[str, Any]]] = []
    if run.part:
        steps.append(("Slice", [[run.part.start], [run.part.stop], [last]], {}))
    if cut[last + 1 :]:
        steps.append(("Reshape", [[0] * last + [factor.size for factor in cut[last:]]], {}))
    if cut != wanted:
        steps.append(("Transpose", [], {"perm": list(map(cut.index, wanted))}))
    if run.length - len(steps) < _LEAST_SAVED or draft.opsets[""] < 10:
        return None
    draft.assumed[value := run.source] = run.dims
    nodes = []
    for op, lists, attributes in steps:
        stated = [
            draft.constant(f"{name}/{op}/{i}", np.array(x, np.int64)) for i, x in enumerate(lists)
        ]
        nodes.append(
            helper.make_node(op, [value, *stated], [value := f"{name}/{op}"], **attributes)
        )
    nodes = nodes or [helper.make_node("Identity", [value], [name])]
    nodes[-1].output[0] = name
    return nodes
