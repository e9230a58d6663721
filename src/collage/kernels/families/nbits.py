"""Offers ONNX Runtime's `MatMulNBits`, with the element-wise nodes behind it.

Only where the model asks for rows in bytes too (`accuracy_level` 4), which are rounded as the host
rounds them. No nodes in front are taken in, as their last digits would tip that rounding. The knobs
are those of `product`.
"""

from dataclasses import replace

import numpy as np

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.gemm.core import Gemm, Weights
from collage.kernels.codegen.gemm.grouped import GroupedUnit
from collage.kernels.codegen.gemm.grouped_codes import as_bfloat16, in_panels
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.scaling import RUN
from collage.kernels.codegen.gemm.table import fits_bfloat16
from collage.kernels.codegen.product.packed import WHOLE_PANELS, Output, PackedRows
from collage.kernels.families.tuning import grouped_knobs, tile_of
from collage.kernels.family import (
    Call,
    Constant,
    Family,
    Knobs,
    Operand,
    need,
    only_output,
    shape_of,
)
from collage.kernels.matching.anchor import anchor_of
from collage.kernels.matching.epilogue import epilogue_of
from collage.kernels.matching.rungs import packed_bytes
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.weights import micro_kernel_for
from collage.kernels.sizes import ceil_div, round_up
from collage.plan.machine import Isa
from collage.plan.target import Target

_OP = "com.microsoft.MatMulNBits"
_IN_BYTES = 4  # the accuracy level
_MOST_GROUP = 256


def _micro_kernel(node: Node, isa: Isa) -> MicroKernel:
    bits, group = node.attributes.get("bits", 4), node.attributes["block_size"]
    need(node.attributes.get("accuracy_level") == _IN_BYTES, "it multiplies its rows as floats")
    need(bits in (4, 8) and group % RUN == 0 and group <= _MOST_GROUP, "it has a rare form")
    need(node.attributes["K"] % group == 0, "its last group is not whole")
    row = micro_kernel_for(f"grouped{bits}", isa)
    assert isinstance(row.unit, GroupedUnit)
    return replace(row, unit=replace(row.unit, group=group), rung="")


def _weights(node: Node, micro: MicroKernel, width: int) -> dict[str, Operand]:
    codes, steps, zeros, order = map(node.input, range(1, 5))
    need(all(value.is_constant for value in node.inputs[1:5] if value), "it is not constant")
    need(not order and (not zeros or zeros.dtype == np.uint8), "it has a rare form")
    assert codes and steps
    columns, bits = node.attributes["N"], node.attributes.get("bits", 4)
    by_group = steps.array().reshape(columns, -1).T
    need(np.isfinite(by_group).all(), "some of its weights are not finite")
    is_short = fits_bfloat16(by_group)

    def unpacked(packed: Value) -> np.ndarray:
        own = packed.array().reshape(columns, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.reshape(own & (1 << bits) - 1, (columns, -1))[:, : len(by_group)].T

    operands: dict[str, Operand] = {
        "weights": packed_bytes(codes.array, micro, width, column_axis=0),
        "steps": Constant(
            lambda: in_panels(as_bfloat16(by_group) if is_short else by_group, width),
            "uint16" if is_short else "float32",
        ),
    }
    if zeros:
        operands["zeros"] = Constant(lambda: in_panels(unpacked(zeros), width), "uint8")
    return operands


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    (before, node, after), isa = anchor_of(region, (_OP,)), target.instructions
    data, result, output = node.reads[0], node.outputs[0], only_output(region)
    need(not before, "it does not start with the product")
    need(data.dtype == np.float32 and len(shape_of(data)) >= 2, "its input is not a float32 matrix")
    micro, tile, translation = _micro_kernel(node, isa), tile_of(knobs), Translation(result)
    if bias := node.input(5):
        translation.redefine(result, translation("add", *map(translation.slot, (result, bias))))
    depth, columns, width = node.attributes["K"], node.attributes["N"], tile.vectors * isa.lanes
    kernel = Gemm(
        PackedRows(len(shape_of(data)), depth, round_up(knobs["block"], tile.rows)),
        Weights(depth, ceil_div(columns, width), WHOLE_PANELS),
        *(micro, tile, Output(columns, epilogue_of(translation, after, result, output))),
    )
    inputs = {"input": data, **_weights(node, micro, width), **translation.operands}
    return Call(kernel, inputs, {"output": output})


def _variants(region: Region, target: Target) -> list[Knobs]:
    node, isa = anchor_of(region, (_OP,))[1], target.instructions
    return [grouped_knobs(_micro_kernel(node, isa), node.attributes["N"], isa)]


_RULE = rules.fuse(rules.pattern(rules.op(_OP)), is_elementwise)
FAMILY = Family("nbits", _RULE, _variants, _call)
