"""Generated convolutions and products with their epilogues. A product's knobs are a `Tiling`."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage import rules
from collage.gpu.call import HALVES, Call, Family, Operands, Tensor, Weights, storage
from collage.gpu.codegen.images import Depthwise
from collage.gpu.codegen.operands import View
from collage.gpu.codegen.product import Product
from collage.gpu.codegen.program import Epilogue
from collage.gpu.codegen.tiling import Problem, Tiling
from collage.gpu.families.layers import STACKS, Layer, anchored, fused_of, is_layer, layer_of
from collage.gpu.families.tilings import likeliest_tilings
from collage.gpu.families.translate import GpuTranslation
from collage.gpu.layout import ghost_of, image_shape, operand, view_of
from collage.graph.graph import Node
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
        layer = layer.aligned(8 if rung else 4)
        return layer, replace(layer.problem, is_split=not rung)
    window = replace(
        window,
        taps=(window.taps[0], (window.before[1] % 2 + window.taps[1] + 1) // 2),
        strides=(window.strides[0], window.strides[1] // 2),
        before=(window.before[0], (window.before[1] + 1) // 2),
    )
    paired = replace(layer.problem, image=(images, height, width // 2, 8), window=window)
    return layer.aligned(4), replace(paired, is_split=False)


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
    problem, tiling = routine.problem, routine.tiling
    need(problem.steps % tiling.parts == 0, "its depth does not divide into the parts")
    need(tiling.copier in problem.copiers, "no tensor map describes its input")
    shape = problem.stack, problem.columns, problem.depth
    weights = Weights(
        lambda: routine.packed(filters().reshape(shape)),
        routine.packed_size,
        "bfloat16" if problem.is_split else storage(knobs),
    )
    return [Call(routine, {"weights": weights, **inputs}, {"output": output})]


def _tiling(knobs: Knobs) -> Tiling:
    return Tiling(**{name: value for name, value in knobs.items() if name != "rung"})


def _epilogue(
    region: Region, dtype: str | None
) -> tuple[Epilogue, dict[str, Tensor | Weights], View]:
    """With its operands, and the view of the output."""
    (layer, after), result = anchored(region), only_output(region)
    accumulator, shape = layer.node.outputs[0], shape_of(result)
    need(shape == shape_of(accumulator), "what follows it changes its shape")
    order = list(range(len(shape)))
    order.append(order.pop(layer.channel_axis))
    translation = GpuTranslation(accumulator)
    if layer.node.input(2):
        bias = translation.constant(layer.bias().reshape(-1, *[1] * (len(shape) - 1 - order[-1])))
        translation.redefine(accumulator, translation("add", translation.slot(accumulator), bias))
    translation.add(after)
    program = translation.program(result)
    need(not program.reductions, "what follows it is not element-wise")
    views, inputs = translation.bound(region.graph, shape)
    output = layer.tensor(result, dtype)
    for name, own in inputs.items():  # A residual is as narrow as the input.
        if isinstance(own, Tensor) and own.size == output.size and own.value.dtype == np.float32:
            inputs[name] = replace(own, dtype=dtype)
    written, *views = (v.permuted(order) for v in (view_of("output", ghost_of(output)), *views))
    return Epilogue(program, tuple(shape[axis] for axis in order), views), inputs, written


def _layer(region: Region, knobs: Knobs) -> list[Call]:
    (layer, problem), dtype = _aligned(anchored(region)[0], knobs.get("rung", "")), storage(knobs)
    epilogue, inputs, written = _epilogue(region, dtype)
    routine = Product(problem, _tiling(knobs), epilogue, written)
    inputs["input"], output = layer.input(dtype), layer.tensor(only_output(region), dtype)
    return _call(knobs, routine, lambda: _filters(layer, problem), inputs, output)


def _depthwise(region: Region, knobs: Knobs) -> list[Call]:
    layer, (epilogue, inputs, _) = anchored(region)[0], _epilogue(region, None)
    problem, data = layer.problem, layer.node.reads[0]
    need(layer.groups == problem.columns == problem.image[3], "it is not depthwise")
    inputs["input"] = operand(layer.tensor(data, None))
    inputs["weights"] = Weights(lambda: np.moveaxis(layer.filters(), 0, -1), problem.depth)
    routine = Depthwise(image_shape(data), problem.extent, problem.window, epilogue)
    return [Call(routine, inputs, {"output": layer.tensor(only_output(region), None)})]


def _stack(region: Region, knobs: Knobs) -> list[Call]:
    fused, dtype = fused_of(region).aligned(8), storage(knobs)
    problem = replace(fused.problem, is_split="rung" not in knobs)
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
    return list(map(asdict, likeliest_tilings(problem)))


def _with_epilogues(*, has_groups: bool) -> rules.Rule:
    def is_anchor(node: Node) -> bool:
        return is_layer(node) and (node.attributes.get("group", 1) > 1) == has_groups

    return rules.fuse(rules.op_predicate(is_anchor), is_elementwise)


FAMILIES = [
    Family("depthwise", _with_epilogues(has_groups=True), _depthwise),
    Family("product", _with_epilogues(has_groups=False), _layer, _variants, HALVES, _HOPPER),
    Family("stack", STACKS, _stack, _variants, HALVES, _HOPPER),
]
