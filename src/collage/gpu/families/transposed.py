"""Generated transposed convolutions, as one plain convolution for each phase of the stride.

A phase makes every so-many-th pixel of the output, from the taps that reach those.
"""

import math
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.gpu.call import HALVES, Call, Family, storage, without_rung
from collage.gpu.codegen.images import Pair, Window
from collage.gpu.codegen.operands import View
from collage.gpu.codegen.product import Product
from collage.gpu.codegen.tiling import Problem, Tiling
from collage.gpu.families.layers import Layer, window_of
from collage.gpu.families.product import HOPPER, epilogue_of, product_call
from collage.gpu.families.tilings import likeliest_tilings
from collage.gpu.layout import image_shape
from collage.graph.region import Region
from collage.graph.work import has_float_weights
from collage.kernels.family import Knobs, need, only_output, shape_of
from collage.kernels.matching.anchor import constant_weights
from collage.kernels.matching.translate import is_elementwise

_MOST_PHASES = 16


def _layer(region: Region, rung: str) -> Layer:
    """With the window of the convolution that it transposes."""
    node = region.nodes[0]
    need(node.op == "ConvTranspose", "it does not start with a ConvTranspose")
    need(node.input(2) is None or node.reads[2].is_constant, "its bias is not constant")
    window, attributes = window_of(node, shape_of(constant_weights(node))[2:]), node.attributes
    is_usual = "output_shape" not in attributes and attributes.get("auto_pad", "NOTSET") == "NOTSET"
    need(is_usual and window.dilations == (1, 1), "its window has a rare form")
    need(attributes.get("group", 1) == 1, "it has groups")
    need(math.prod(window.strides) <= _MOST_PHASES, f"it has over {_MOST_PHASES} phases")
    images, channels, *sizes = image_shape(node.reads[0])
    _, columns, *extent = image_shape(node.outputs[0])
    need(np.all(np.less_equal(window.strides, extent)), "its output is smaller than its stride")
    problem = Problem((images, *sizes, channels), window, tuple(extent), columns, is_split=not rung)
    return Layer(node, problem).aligned(problem.run)


def _phases(whole: Problem) -> dict[Pair, Problem]:
    """By their first pixel. All have as many taps, so that one tiling serves them."""
    window, found = whole.window, {}
    strides, pads = np.array(window.strides), np.array(window.before)
    taps = -(-np.array(window.taps) // strides)
    for first in product(*map(range, window.strides)):
        extent = -(-np.subtract(whole.extent, first) // strides)
        before = taps - 1 - (pads + first) // strides
        after = extent + taps - 1 - before - whole.image[1:3]
        own, before, after, extent = (tuple(x.tolist()) for x in (taps, before, after, extent))
        found[first] = replace(whole, window=Window(own, before=before, after=after), extent=extent)
    return found


def _filters(layer: Layer, first: Pair) -> NDArray[Any]:
    """As [column][y][x][channel]."""
    window, weights = layer.problem.window, constant_weights(layer.node).array()
    filters = np.moveaxis(weights, 0, -1).reshape(weights.shape[1], *window.taps, -1)
    spare = [-taps % stride for taps, stride in zip(window.taps, window.strides, strict=True)]
    padding = [0, *spare, layer.problem.image[3] - len(weights)]
    y, x = np.add(first, window.before) % window.strides
    padded = np.pad(filters, [(0, own) for own in padding])
    return padded[:, y :: window.strides[0], x :: window.strides[1]][:, ::-1, ::-1]


def _in_phase(view: View, first: Pair, steps: Pair) -> View:
    images, *pixels, channels = view.strides
    y, x = (0, *pixels)[-2:]
    strides = images, y * steps[0], x * steps[1], channels
    return View(view.name, strides, view.offset + y * first[0] + x * first[1])


def _calls(region: Region, knobs: Knobs) -> list[Call]:
    layer, dtype = _layer(region, knobs.get("rung", "")), storage(knobs)
    epilogue, inputs, written = epilogue_of(region, layer, region.nodes[1:], dtype)
    inputs["input"], output = layer.input(dtype), layer.tensor(only_output(region), dtype)
    calls = []
    for first, problem in _phases(layer.problem).items():
        own = partial(_in_phase, first=first, steps=layer.problem.window.strides)
        shape = problem.image[0], *problem.extent, problem.columns
        sliced = replace(epilogue, shape=shape, operands=list(map(own, epilogue.operands)))
        routine = Product(problem, Tiling(**without_rung(knobs)), sliced, own(written))
        calls += product_call(knobs, routine, partial(_filters, layer, first), inputs, output)
    return calls


def _variants(region: Region, rung: str) -> list[Knobs]:
    problems = list(_phases(_layer(region, rung).problem).values())
    copiers = set.intersection(*(set(problem.copiers) for problem in problems))
    tilings = likeliest_tilings(problems[0])
    return [asdict(t if t.copier in copiers else replace(t, copier="gather")) for t in tilings]


_ANCHORS = rules.op_predicate(lambda node: node.op == "ConvTranspose" and has_float_weights(node))
FAMILY = Family(
    "transposed", rules.fuse(_ANCHORS, is_elementwise), _calls, _variants, HALVES, HOPPER
)
