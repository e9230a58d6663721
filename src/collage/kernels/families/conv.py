"""Offers Conv and ConvTranspose, with the element-wise nodes behind them.

An activation in front, or a Concat in the host's blocks, is computed while the input is read.
The knobs are in `conv_tuning.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from collage import rules
from collage.graph.graph import Node
from collage.graph.region import Region
from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.conv.blocked_patches import BlockedPatches
from collage.kernels.codegen.conv.few_filters import FewFilters
from collage.kernels.codegen.conv.filters import filter_gather
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.conv.lines import Lines, can_round_lines, pixel_depth
from collage.kernels.codegen.conv.outputs import Outputs
from collage.kernels.codegen.conv.patches import Patches
from collage.kernels.codegen.conv.squares import Squares
from collage.kernels.codegen.conv.tiles import Tiles
from collage.kernels.codegen.conv.winograd import Winograd
from collage.kernels.codegen.gemm.core import Gemm, Sink, Weights
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.packer import Gather, along, padded, sums_of
from collage.kernels.codegen.gemm.table import FLOAT32
from collage.kernels.codegen.product.direct import DirectOutput
from collage.kernels.codegen.product.packed import Output
from collage.kernels.families.conv_tuning import (
    INPUT_ALONE,
    Problem,
    promising,
    promising_direct,
    promising_rungs,
)
from collage.kernels.families.tuning import direct_gemm, direct_knobs, upgraded
from collage.kernels.family import (
    Call,
    Constant,
    Family,
    Knobs,
    Operand,
    Unsupported,
    interleaved,
    need,
    only_output,
    shape_of,
    supported,
)
from collage.kernels.matching.anchor import add_bias, anchor_of, constant_weights
from collage.kernels.matching.blocked_view import blocked_pieces, joined, joined_blocks
from collage.kernels.matching.blocks import blocked_channels, follows_convolution
from collage.kernels.matching.depthwise import is_depthwise
from collage.kernels.matching.epilogue import blocked_epilogue, epilogue_of
from collage.kernels.matching.planar import planar_call
from collage.kernels.matching.product import is_pointwise, need_whole_images
from collage.kernels.matching.rungs import can_condition, channels_for, weight_operands
from collage.kernels.matching.translate import Translation, is_elementwise
from collage.kernels.matching.weights import Matrix, micro_kernel_for
from collage.kernels.matching.windows import windows_of
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa
from collage.plan.target import Target

_OPS = ("Conv", "ConvTranspose")
_PAIRED_PIECE = 128  # depths. Each piece's sums must be scaled, so it is deeper than usual.
_WINOGRAD_DEPTH = 64  # channels times taps, from which its savings likely pay for its transforms


def _problem(node: Node) -> Problem:
    shape = shape_of(constant_weights(node))
    need(3 <= len(shape) <= 5 and all(shape), "it has over three spatial axes, or is empty")
    groups = node.attributes.get("group", 1)
    sizes = (shape[1], shape[0] // groups)
    channels, filters = sizes[::-1] if node.op == "ConvTranspose" else sizes
    need(groups == 1 or channels > 1, "it is depthwise")
    return Problem(
        tuple(windows_of(node, shape[2:])), groups, channels, filters, shape_of(node.outputs[0])
    )


def _is_joined(before: Sequence[Node]) -> bool:
    return bool(before) and before[-1].op == "Concat"


def _direct_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    problem, translation = _problem(node), Translation(result := node.outputs[0])
    need(not before and node.op == "Conv" and problem.groups == 1, "it is not a first layer")
    add_bias(translation, node)
    output, matrix = only_output(region), _matrix(node)
    epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
    need_whole_images(translation, result)
    patch, columns = shape_of(matrix.value)[1:], blocked_channels(result, isa)
    source, sink = Patches(problem.windows, knobs["block"]), DirectOutput(columns, epilogue)
    kernel, widths = direct_gemm(source, prod(patch), columns, sink, knobs, isa.lanes)

    def gather() -> Gather:
        depths = sums_of(*(along(axis, 4, range(size)) for axis, size in enumerate(patch, 1)))
        return Gather(depths, matrix.columns(range(columns)), widths)

    inputs = {"input": node.reads[0], "weights": matrix.packed(FLOAT32, gather), **operands}
    return Call(kernel, inputs, {"output": output}, blocked | {"output"})


def _blocked_direct_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    problem, translation = _problem(node), Translation(result := node.outputs[0])
    need(problem.groups == 1, "it has groups")
    need(not before or _is_joined(before), "it starts with an activation")
    view, images = blocked_pieces(before, node.reads[0], isa)
    axes = tuple(Axis(window, Winograd(1, 1)) for window in problem.windows)
    source = BlockedPatches(axes, view, isa.lanes, round_up(knobs["block"], knobs["rows"]))
    need(sum(source.channels) == problem.channels, "its weights do not fit")
    add_bias(translation, node)
    output, matrix = only_output(region), _matrix(node)
    depth = problem.channels * prod(len(axis.offsets) for axis in axes)
    sink: Sink
    if knobs["blocked"] == INPUT_ALONE:
        columns = round_up(problem.columns, isa.lanes)
        need(columns == knobs["vectors"] * isa.lanes and axes[1].phases <= isa.lanes, "it is wide")
        sink = FewFilters(problem.filters, epilogue_of(translation, after, result, output))
        operands, blocked, filters = translation.operands, frozenset[str](), problem.filters
    else:
        need(node.op == "Conv" or problem.makes_squares, "its transposed filters overlap")
        epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
        need_whole_images(translation, result)
        filters, blocked = blocked_channels(result, isa), blocked | {"output"}
        sink = (DirectOutput if node.op == "Conv" else Squares)(filters, epilogue)
        columns = filters * prod(axis.phases for axis in axes)
    kernel, widths = direct_gemm(source, depth, columns, sink, knobs, isa.lanes)

    def gather() -> Gather:
        phases, taps = (
            [along(2 + number, 4, axis.source_taps[kind]) for number, axis in enumerate(axes)]
            for kind in (0, 1)
        )
        own = padded(sums_of(matrix.columns(range(filters)), *phases), columns)
        if isinstance(sink, Squares):
            blocks = matrix.columns(range(0, filters, isa.lanes))
            own = sums_of(phases[0], blocks, phases[1], matrix.columns(range(isa.lanes)))
        return Gather(sums_of(*taps, matrix.depths(range(problem.channels))), own, widths)

    starts = Constant(lambda: np.array(source.run_starts()), "int64")
    inputs = {**images, "weights": matrix.packed(FLOAT32, gather), "run_starts": starts}
    return Call(kernel, inputs | operands, {"output": output}, blocked.union(images))


def _matrix(node: Node) -> Matrix:
    return Matrix(constant_weights(node), *((1, 0) if node.op == "Conv" else (0, 1)))


def _winograd_call(region: Region, knobs: Knobs, isa: Isa) -> Call:
    before, node, after = anchor_of(region, _OPS)
    own = problem = _problem(node)
    view, images = None, dict[str, Operand]()
    if _is_joined(before):
        need(knobs["blocked"], "its Concat is read only in blocks")
        (view, images), before = joined_blocks(before, node.reads[0], isa), ()
    data, result = (before[0] if before else node).reads[0], node.outputs[0]
    channels, filters = (knobs["blocked"] and blocked_channels(v, isa) for v in (data, result))
    if reads_blocks := knobs["blocked"] == INPUT_ALONE:
        need(channels and problem.groups == 1, "it cannot be blocked")
        filters = problem.filters
    if filters and problem.groups == 1:
        problem = replace(problem, channels=channels or problem.channels, filters=filters)
    layout = problem.layout(knobs, isa.lanes)
    need(knobs["blocked"] != 1 or layout.filters % isa.lanes == 0, "it cannot be blocked")
    prologue = Translation(data)
    prologue.add(before)
    program = prologue.program(node.reads[0])
    need(not prologue.operands and not program.reductions, "what precedes it is not unary")
    translation, output = Translation(result), only_output(region)
    add_bias(translation, node)
    if knobs["blocked"] == 1:
        epilogue, operands, blocked = blocked_epilogue(translation, after, result, output, isa)
        blocked |= (
            {"input", "output"} if channels and layout.channels % isa.lanes == 0 else {"output"}
        )
    else:
        epilogue = epilogue_of(translation, after, result, output)
        operands, blocked = translation.operands, frozenset({"input"} if reads_blocks else ())
    matrix = _matrix(node)
    micro = micro_kernel_for(
        knobs["micro_kernel"], isa, None if layout.transformed_axes else matrix
    )
    need(micro == FLOAT32 or not layout.defers_filters, "only float32 filters can be deferred")
    by_lines = knobs["algorithm"] == "lines"
    need(not by_lines or can_round_lines(layout, micro), "its lines cannot be rounded once")
    kind = Lines if by_lines else Tiles
    need(not view or "input" in blocked, "its groups do not fill blocks")
    source = kind(layout, "blocked" if "input" in blocked else "plain", program, view=view)
    by_rows = by_lines and micro.is_matrix and epilogue.blocked and node.op == "Conv"
    sink = (
        Output(layout.filters, epilogue)
        if by_rows and layout.groups == 1
        else Outputs(epilogue, problem.merged_groups(isa.lanes), own.filters)
    )
    gather = partial(filter_gather, layout, own.channels, own.filters)
    found = channels_for(region.graph, node, knobs)
    period = pixel_depth(layout, micro) if by_lines else 0
    weights = weight_operands(matrix, micro, gather, layout.depth, isa.lanes, found, period)
    return Call(
        Gemm(source, _weights(layout, micro), micro, layout.tile, sink),
        {**(images or {"input": data}), **weights, **operands},
        {"output": output},
        blocked.union(images),
    )


def _weights(layout: Layout, micro: MicroKernel) -> Weights:
    if not micro.is_paired:
        return layout.weights
    need(layout.groups == 1 and layout.depth % layout.lanes == 0, "its depth cannot be paired")
    return replace(layout.weights, schedule=replace(layout.weights.schedule, piece=_PAIRED_PIECE))


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if knobs["algorithm"] == "planar":
        return planar_call(region)
    direct = _blocked_direct_call if "blocked" in knobs else _direct_call
    call = direct if knobs["algorithm"] == "direct" else _winograd_call
    return call(region, knobs, target.instructions)


def _upgrade(knobs: Knobs) -> Knobs:
    return upgraded(knobs, "direct" if "span" in knobs else "winograd")


def _variants(region: Region, target: Target) -> list[Knobs]:
    node, isa = anchor_of(region, _OPS)[1], target.instructions
    problem, columns = _problem(node), blocked_channels(node.outputs[0], isa)
    kinds = [_winograd_variants(region, problem, target)]
    if columns and problem.channels < isa.lanes:
        depth = problem.channels * prod(window.taps for window in problem.windows)
        direct = direct_knobs(depth, columns, problem.output[-1], isa)
        kinds.insert(0 if depth < _WINOGRAD_DEPTH else 1, [direct])
    call = partial(_call, region, target=target)
    is_in_blocks = columns or follows_convolution(region.graph, node)
    if in_place := is_in_blocks and supported(promising_direct(problem, columns, isa), call):
        kinds.insert(1 if columns else 0, in_place)
    if problem.filters == 1 and node.op == "Conv" and not in_place:
        kinds.insert(0, [{"algorithm": "planar"}])
    return interleaved(kinds, call)


def _winograd_variants(region: Region, problem: Problem, target: Target) -> list[Knobs]:
    tilings = promising(problem, target.instructions, target.threads)
    plain: list[Knobs] = [{**knobs, "blocked": 0} for knobs in tilings]
    if _is_joined(anchor_of(region, _OPS)[0]):
        is_blocked = blocked_channels(region.outputs[0], target.instructions)
        return [{**knobs, "blocked": 1 if is_blocked else INPUT_ALONE} for knobs in tilings]
    _call(region, plain[0], target)
    try:
        _call(region, {**plain[0], "blocked": 1}, target)
    except Unsupported:
        is_near = follows_convolution(region.graph, region.nodes[0])
        reading = [{**knobs, "blocked": INPUT_ALONE} for knobs in tilings[: 2 * is_near]]
        return [*supported(reading, lambda knobs: _call(region, knobs, target)), *plain]
    blocked: list[Knobs] = [{**knobs, "blocked": 1} for knobs in tilings]
    if target.instructions.shares_blocks:  # The layers around it are in blocks, whoever runs them.
        return [*blocked, plain[0]]
    return [knobs for pair in zip(blocked, plain, strict=True) for knobs in pair]


def _rungs(region: Region, target: Target) -> list[Knobs]:
    node, isa = anchor_of(region, _OPS)[1], target.instructions
    problem = _problem(node)
    blocked = _winograd_variants(region, problem, target)[0]["blocked"]

    def variant(knobs: Knobs) -> Knobs:
        micro = micro_kernel_for(knobs["micro_kernel"], isa)
        fits = problem.groups == 1 and problem.channels >= isa.lanes
        conditioned = fits and can_condition(region.graph, node, micro)
        return {**knobs, "blocked": blocked, "conditioned": int(conditioned)}

    variants = map(variant, promising_rungs(problem, isa, target.threads))
    return supported(variants, lambda knobs: _call(region, knobs, target))


def _anchor(op: str) -> rules.Rule:
    activations = (rules.op(name) for name in ("LeakyRelu", "Relu"))
    return rules.pattern(
        rules.op(
            op,
            rules.either(rules.anything, joined, *activations),
            rules.constant,
            where=lambda node: not (_is_product(node) or is_depthwise(node)),
        ),
        _starts_well,
    )


def _is_product(node: Node) -> bool:
    """The product family is better at these, but it has blocks only in 2-D.

    Its vectors otherwise follow the pixels, and a few of those leave them part empty.
    """
    if not is_pointwise(node) or set(node.attributes.get("strides", [1])) != {1}:
        return False
    sizes, sides = (node.outputs[0].shape or ())[2:], (node.reads[1].shape or ())[:2]
    return len(sizes) == 2 or 2 * prod(sizes) > min(sides, default=0)


def _starts_well(region: Region) -> bool:
    """An activation that is its input's only reader is better off in the kernel before it."""
    readers = region.graph.readers[region.nodes[0].reads[0].name]
    has_no_better = _is_joined(region.nodes[:-1]) or len(readers) > 1
    return len(region) == 1 or (len(region.outputs) == 1 and has_no_better)


_RULE = rules.fuse(rules.union(*map(_anchor, _OPS)), is_elementwise)
FAMILY = Family("conv", _RULE, _variants, _call, _upgrade, _rungs)
