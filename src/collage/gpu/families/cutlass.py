"""CUTLASS: convolutions and products, fused with a bias, a residual, and ReLU, GELU or Swish.

The knob is the `tile`. A binary serves every shape. Exact layers run on tensor cores as three
products of TF32 parts.
"""

from collage.gpu.call import HALVES, Call, Family, storage
from collage.gpu.codegen.operands import constants
from collage.gpu.families.layers import OPS, fused_of, with_tails
from collage.gpu.recipe import Recipe, Source
from collage.graph.region import Region
from collage.kernels.family import Knobs, need

_TILES = {"128x128": (128, 128, 4), "128x64": (128, 64, 4), "64x64": (64, 64, 6)}  # with stages
_ELEMENTS = {
    "": "float",
    "tf32": "float",
    "fp16": "cutlass::half_t",
    "bf16": "cutlass::bfloat16_t",
}
_ACTIVATIONS = ("", "relu", "gelu", "swish")  # as in cutlass.cu
_MOST_TAPS = 32  # along an axis: its iterator keeps a bit for each


def _source(rung: str, tile: str) -> Source:
    text = "#include <cutlass/arch/mma.h>\n#include <cutlass/numeric_types.h>\n"
    text += constants(dict(zip(("TILE_ROWS", "TILE_COLUMNS", "STAGES"), _TILES[tile], strict=True)))
    text += f"using Element = {_ELEMENTS[rung]};\n"
    text += f"using Operator = cutlass::arch::OpMultiplyAdd{'' if rung else 'FastF32'};\n"
    return Source("nvcc", f'{text}#include "cutlass.cu"\n')


def _calls(region: Region, knobs: Knobs) -> list[Call]:
    rung, dtype = knobs.get("rung", ""), storage(knobs)
    vector = 8 if rung in HALVES else 4
    fused = fused_of(region).aligned(vector)
    problem, window = fused.problem, fused.problem.window
    need(fused.layers[0].groups == 1, "it has groups")
    need(problem.columns % vector == 0, f"its columns are no multiple of {vector}")
    need(window.before == window.after, "its padding differs between the sides")
    need(max(window.taps) <= _MOST_TAPS, f"it has over {_MOST_TAPS} taps along an axis")
    images, *_, channels = problem.image
    sizes = (
        *(*problem.image, problem.columns, *window.taps, channels),
        *(images, *problem.extent, problem.columns),
        *(*window.before, *window.strides, *window.dilations),
    )
    config = {"sizes": sizes, "activation": _ACTIVATIONS.index(fused.activation)}
    recipe = Recipe("cutlass", config, _source(rung, knobs["tile"]))
    return [Call(recipe, fused.inputs(dtype), {"output": fused.output(dtype)})]


def _variants(region: Region, rung: str) -> list[Knobs]:
    return [{"tile": tile} for tile in _TILES]


FAMILIES = [Family("layer", with_tails(*OPS), _calls, _variants, ("tf32", *HALVES))]
