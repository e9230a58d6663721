"""Generated convolutions and products with their epilogues. The knobs are those of a `Tiling`."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.gpu.call import HALVES, Call, Family, Operands, Tensor, Weights, storage
from collage.gpu.codegen.operands import View
from collage.gpu.codegen.product import Problem, Product, Tiling
from collage.gpu.codegen.program import Epilogue
from collage.gpu.families.layers import STACKS, Layer, anchored, fused_of, is_layer, layer_of
from collage.gpu.families.tilings import likeliest_tilings
from collage.gpu.families.translate import GpuTranslation
from collage.gpu.layout import CHANNELS_LAST, ghost_of, view_of
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output, shape_of
from collage.kernels.matching.translate import is_elementwise
from collage.kernels.program import Instruction, Program

_HOPPER = range(90, 91)
_ADD_BIAS = Program(
    (Instruction("accumulator"), Instruction("operand"), Instruction("add", (0, 1)))
)


def _aligned(layer: Layer, rung: str) -> tuple[Layer, Problem]:
    """Copies take 16 bytes. Where that is two pixels of a strided layer, they count as one."""
    need(layer.groups == 1, "it has groups")
    window, (images, height, width, channels) = layer.problem.window, layer.problem.image
    is_even = window.strides[1] % 2 == width % 2 == 0 and window.dilations[1] == 1
    if not (rung and is_even and channels <= 4):
        return (layer := layer.aligned(8 if rung else 4)), layer.problem
    window = replace(
        window,
        taps=(window.taps[0], (window.before[1] % 2 + window.taps[1] + 1) // 2),
        strides=(window.strides[0], window.strides[1] // 2),
        before=(window.before[0], (window.before[1] + 1) // 2),
    )
    paired = replace(layer.problem, image=(images, height, width // 2, 8), window=window)
    return layer.aligned(4), paired


def _filters(layer: Layer, problem: Problem) -> NDArray[Any]:
    filters = layer.filters()
    if problem.image == layer.problem.image:
        return filters
    first = layer.problem.window.before[1] % 2
    spare = 2 * problem.window.taps[1] - first - filters.shape[2]
    return np.pad(filters, [(0, 0), (0, 0), (first, spare), (0, 0)])


def _call(
    knobs: Knobs,
    routine: Product,
    filters: Callable[[], NDArray[Any]],
    inputs: Operands,
    output: Tensor,
) -> list[Call]:
    problem, tiling, is_split = routine.problem, routine.tiling, "rung" not in knobs
    need(problem.steps % tiling.parts == 0, "its depth does not divide into the parts")
    shape = problem.stack, problem.columns, problem.depth
    weights = Weights(
        lambda: tiling.packed(filters().reshape(shape), is_split),
        tiling.packed_size(problem, is_split),
        "bfloat16" if is_split else storage(knobs),
    )
    return [Call(routine, {"weights": weights, **inputs}, {"output": output})]


def _tiling(knobs: Knobs) -> Tiling:
    return Tiling(**{name: value for name, value in knobs.items() if name != "rung"})


def _layer(region: Region, knobs: Knobs) -> list[Call]:
    (layer, after), result, dtype = anchored(region), only_output(region), storage(knobs)
    (layer, problem), accumulator = _aligned(layer, knobs.get("rung", "")), layer.node.outputs[0]
    shape, translation = shape_of(result), GpuTranslation(accumulator)
    need(shape == shape_of(accumulator), "what follows it changes its shape")
    if layer.node.input(2):
        bias = translation.constant(layer.bias().reshape(-1, *[1, 1] * layer.is_convolution))
        translation.redefine(accumulator, translation("add", translation.slot(accumulator), bias))
    translation.add(after)
    program = translation.program(result)
    need(not program.reductions, "what follows it is not element-wise")
    views, inputs = translation.bound(region.graph, shape)
    output = layer.tensor(result, dtype)
    for name, own in inputs.items():  # A residual is as narrow as the input.
        if isinstance(own, Tensor) and own.size == output.size and own.value.dtype == np.float32:
            inputs[name] = replace(own, dtype=dtype)
    order = CHANNELS_LAST if layer.is_convolution else range(len(shape))
    written, *views = (v.permuted(order) for v in (view_of("output", ghost_of(output)), *views))
    epilogue = Epilogue(program, tuple(shape[axis] for axis in order), views)
    routine = Product(problem, _tiling(knobs), epilogue, written)
    inputs["input"] = layer.input(dtype)
    return _call(knobs, routine, lambda: _filters(layer, problem), inputs, output)


def _stack(region: Region, knobs: Knobs) -> list[Call]:
    fused, dtype = fused_of(region).aligned(8), storage(knobs)
    problem = fused.problem
    shape = problem.stack, problem.rows, problem.columns
    epilogue = Epilogue(_ADD_BIAS, shape, [View("bias", (problem.columns, 0, 1))])
    written = View("output", (math.prod(shape[1:]), problem.columns, 1))
    inputs = {"input": fused.layers[0].input(dtype), "bias": fused.bias("float32")}
    routine = Product(problem, _tiling(knobs), epilogue, written)
    return _call(knobs, routine, fused.filters, inputs, fused.output(dtype))


def _variants(region: Region, rung: str) -> list[Knobs]:
    layers = [layer_of(node) for node in region.nodes if is_layer(node)]
    need(layers, "it has no layer with constant weights")
    problem = replace(_aligned(layers[0], rung)[1], stack=len(layers))
    return list(map(asdict, likeliest_tilings(problem, not rung)))


_LAYERS = rules.fuse(rules.op_predicate(is_layer), is_elementwise)
FAMILIES = [
    Family("product", _LAYERS, _layer, _variants, HALVES, _HOPPER),
    Family("stack", STACKS, _stack, _variants, HALVES, _HOPPER),
]
