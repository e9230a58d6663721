"""cuDNN: convolutions with a bias, a residual and ReLU; pools; softmax.

A convolution's knobs are its `algorithm`, and `channels_last`: 0 for the planar layout, and
otherwise the multiple to which its channels are padded.
"""

import math
from dataclasses import replace

from collage import rules
from collage.gpu.call import Call, Family, Tensor, Weights, storage
from collage.gpu.families.layers import fused_of, with_tails
from collage.gpu.families.pools import POOLS, pool_of
from collage.gpu.layout import channels_last, image_shape, operand, row_major
from collage.gpu.recipe import Recipe
from collage.graph.region import Region
from collage.kernels.family import Knobs, need, only_output, shape_of
from collage.kernels.matching.translate import softmax_axis


def _convolution(region: Region, knobs: Knobs) -> list[Call]:
    fused, dtype, multiple = fused_of(region), storage(knobs), knobs["channels_last"]
    fused = fused.aligned(multiple or 1)
    problem, groups, algorithm = fused.problem, fused.layers[0].groups, knobs["algorithm"]
    window, (images, height, width, channels) = problem.window, problem.image
    need(window.before == window.after, "its padding differs between the sides")
    need(fused.activation in ("", "relu"), f"cuDNN does not fuse {fused.activation}")
    need(fused.activation or algorithm == "precomputed_gemm", "the algorithm needs a ReLU")
    if algorithm == "unfused_winograd":
        is_plain = window.strides == window.dilations == (1, 1) and groups == 1
        need(is_plain and window.taps == (3, 3) and max(window.before) < 3, "it is no plain 3x3")
    config = {
        "dtype": dtype,
        "rounds": "rung" in knobs,
        "channels_last": int(multiple > 0),
        "algorithm": algorithm,
        "input": (images, channels, height, width),
        "filters": (problem.columns, channels // groups, *window.taps),
        "output": (images, problem.columns, *problem.extent),
        "pads": window.before,
        "strides": window.strides,
        "dilations": window.dilations,
        "groups": groups,
        "activation": fused.activation,
    }
    inputs, output = fused.inputs(dtype), fused.output(dtype)
    if not multiple:
        filters = inputs["weights"]
        assert isinstance(filters, Weights)
        inputs["weights"] = replace(
            filters, compute=lambda: fused.filters()[0].transpose(0, 3, 1, 2)
        )
        images_read = {"input": fused.layers[0].node.reads[0], "residual": fused.residual}
        inputs |= {name: operand(row_major(v, dtype)) for name, v in images_read.items() if v}
        output = Tensor(output.value, 0, dtype)
    return [Call(Recipe("cudnn.convolution", config), inputs, {"output": output})]


def _convolution_variants(region: Region, rung: str) -> list[Knobs]:
    fused = fused_of(region)
    is_odd = fused.problem.image[3] % 8 and fused.layers[0].groups == 1
    layouts = [*(4, 8) * bool(is_odd), 1, 0]
    kinds = [("precomputed_gemm", multiple) for multiple in layouts]
    kinds += [(algorithm, 0) for algorithm in ("implicit_gemm", "unfused_winograd") if not rung]
    return [{"algorithm": algorithm, "channels_last": multiple} for algorithm, multiple in kinds]


def _unary(launcher: str, config: Knobs, data: Tensor, result: Tensor) -> list[Call]:
    recipe = Recipe(launcher, {"dtype": result.dtype, **config})
    return [Call(recipe, {"input": operand(data)}, {"output": result})]


def _pool(region: Region, knobs: Knobs) -> list[Call]:
    pool, result, dtype = pool_of(region), only_output(region), storage(knobs)
    window = pool.window
    need(window.before == window.after, "its padding differs between the sides")
    need(window.dilations == (1, 1), "it is dilated")
    axes = zip(pool.shape[2:], window.before, window.taps, window.strides, strict=True)
    floors = tuple((size + 2 * pad - taps) // stride + 1 for size, pad, taps, stride in axes)
    need(floors == pool.extent, "it rounds its size up")
    config = {
        "mode": pool.mode,
        "channels_last": 1,
        "input": pool.shape,
        "output": image_shape(result),
    }
    config |= {"taps": window.taps, "pads": window.before, "strides": window.strides}
    tensors = (channels_last(value, dtype) for value in (region.nodes[0].reads[0], result))
    return _unary("cudnn.pool", config, *tensors)


def _softmax(region: Region, knobs: Knobs) -> list[Call]:
    node, result, dtype = region.nodes[0], only_output(region), storage(knobs)
    *outer, columns = shape_of(result)
    need(result.dtype == "float32", "it is not float32")
    need(softmax_axis(node) in (-1, len(outer)), "it works along another axis than the last")
    shape = math.prod(outer), columns, 1, 1
    config = {"channels_last": 0, "input": shape, "output": shape}
    return _unary(
        "cudnn.softmax", config, row_major(node.reads[0], dtype), row_major(result, dtype)
    )


_ALL_POOLS = (*POOLS, "GlobalAveragePool", "GlobalMaxPool")
FAMILIES = [
    Family(
        "conv", with_tails("Conv"), _convolution, _convolution_variants, ("tf32", "fp16", "bf16")
    ),
    Family("pool", rules.op_predicate(lambda node: node.op in _ALL_POOLS), _pool, rungs=("fp16",)),
    Family("softmax", rules.op_predicate(lambda node: node.op == "Softmax"), _softmax),
]
