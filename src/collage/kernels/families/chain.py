"""Offers chains of element-wise nodes, softmax and normalisations, with the moves around them.

The knob `blocked` says to work in the host's blocked layout. `images.py` adds further layers.
"""

from collections.abc import Iterator, Mapping, Sequence

from collage import rules
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.kernels.codegen.blocked_chain import BlockedChain
from collage.kernels.codegen.chain import Chain
from collage.kernels.codegen.destination import Destination
from collage.kernels.codegen.epilogue import Access
from collage.kernels.codegen.view import View
from collage.kernels.families.images import IMAGES, image_call, image_variants, is_on_images
from collage.kernels.family import (
    Call,
    Family,
    Knobs,
    Operand,
    need,
    only_output,
    shape_of,
    supported,
)
from collage.kernels.matching.blocked_view import in_blocks
from collage.kernels.matching.blocks import follows_convolution, has_proven_blocks
from collage.kernels.matching.destination import destination_of, with_destinations
from collage.kernels.matching.epilogue import accesses, blocked_epilogue
from collage.kernels.matching.translate import Translation, is_elementwise, is_row_wise
from collage.kernels.matching.view import moves, view_of
from collage.kernels.program import Program
from collage.plan.target import Target


def _spans_rows(program: Program, operands: Sequence[Access]) -> bool:
    """Whether the result and all that is reduced vary along the row."""
    varies: list[bool] = []
    for slot, step in enumerate(program.instructions):
        inherited = any(varies[argument] for argument in step.arguments)
        if slot in program.reductions and not inherited:
            return False
        own = step.op == "operand" and operands[int(step.detail)].varies
        varies.append(own or (inherited and slot not in program.reductions))
    return varies[-1]


def _views(
    operands: Mapping[str, Operand], moved: dict[str, Node]
) -> tuple[tuple[View | None, ...], dict[str, Operand]]:
    """Each operand's view, if it is one, and the kernel's inputs."""
    views: list[View | None] = []
    inputs: dict[str, Operand] = {}
    for name, operand in operands.items():
        if isinstance(operand, Value) and operand.name in moved:
            view, tensors = view_of(name, operand, moved)
            views.append(view)
            inputs |= tensors
        else:
            views.append(None)
            inputs[name] = operand
    return tuple(views), inputs


def _call(region: Region, knobs: Knobs, target: Target) -> Call:
    if is_on_images(region):
        return image_call(region, knobs, target.instructions)
    return (_blocked_call if knobs.get("blocked") else _plain_call)(region, target)


def _blocked_call(region: Region, target: Target) -> Call:
    isa, result = target.instructions, only_output(region)
    need(has_proven_blocks(result, isa), "it cannot be blocked")
    moved = {node.name: node for node in region.nodes if moves(node)}
    nodes, translation = [n for n in region.nodes if n.name not in moved], Translation()
    translation.add(nodes)
    translation.slot(result)
    epilogue, operands, blocked = blocked_epilogue(translation, (), result, result, isa)
    need(any(len(shapes[0]) == 4 for shapes in translation.shapes), "a constant decides its rank")
    views, inputs = _views(operands, moved)
    views = tuple(view and in_blocks(view, inputs, isa) for view in views)
    pieces = (piece.name for view in views if view for piece in view.pieces)
    kernel = BlockedChain(epilogue.program, epilogue.operands, views)
    return Call(
        kernel, inputs, {"output": result}, blocked.intersection(inputs) | {"output", *pieces}
    )


def _plain_call(region: Region, target: Target) -> Call:
    *tapped, last = region.outputs
    nodes, result, destination, stated = destination_of(
        last, region.nodes, target.instructions.lanes
    )
    if not nodes or moves(nodes[-1]):  # With nothing to compute, gathering is the quicker way.
        nodes, result, destination, stated = region.nodes, last, Destination(), {}
    shape = shape_of(result)
    moved = {node.name: node for node in nodes if moves(node)}
    translation = Translation()
    translation.add(node for node in nodes if node.name not in moved)
    program = translation.program(result)
    views, inputs = _views(translation.operands, moved)
    computed = {value for node in region.nodes for value in node.outputs}
    need(computed.isdisjoint(inputs.values()), "it moves what it has computed")
    ranks = [len(shapes[0]) for shapes in translation.shapes]
    need(max(ranks, default=-1) == len(shape), "a constant decides its output's rank")
    wide_axes = [axis for axis, size in enumerate(shape) if size != 1]
    is_by_rows = program.reductions or moved or destination.order
    axis = wide_axes[-1] if wide_axes and not is_by_rows else -1
    operands = accesses(translation, shape, axis)
    need(not program.reductions or _spans_rows(program, operands), "it ends in a reduction")
    widths = {(1, *max(shapes, key=sum))[-1] for shapes in translation.shapes}
    need(not program.reductions or widths <= {1, *shape[-1:]}, "its rows differ in length")
    outputs = {f"tap{number}": value for number, value in enumerate(tapped)}
    need(all(value.observed == result.observed for value in tapped), "its outputs differ in shape")
    taps = tuple((name, translation.slot(value)) for name, value in outputs.items())
    is_on_the_way = (slot < len(program.instructions) for _, slot in taps)
    need(all(is_on_the_way), "an output does not lead to its result")
    need(all(program.operands_of(slot) for _, slot in taps), "an output is constant")
    kernel = Chain(program, operands, len(shape), views, destination, taps)
    return Call(kernel, {**inputs, **stated}, {"output": last, **outputs})


def _variants(region: Region, target: Target) -> list[Knobs]:
    if is_on_images(region):
        return image_variants(region, target.instructions)
    _plain_call(region, target)
    is_near = any(follows_convolution(region.graph, node) for node in region.nodes)
    return [*supported([{"blocked": 1}] * is_near, lambda own: _call(region, own, target)), {}]


def _with_residual_sums(rule: rules.Rule) -> rules.Rule:
    """A rule's offers, and each normalisation with the sum in front that others read too."""

    def offers(scope: Region) -> Iterator[rules.Offer]:
        graph = scope.graph
        for offer in rule.offers(scope):
            yield offer
            region = offer.region
            if len(region.inputs) != 1 or all(map(is_elementwise, region.nodes)):
                continue
            node = graph.producers.get(region.inputs[0].name)
            if node and node.op == "Add" and node.index in scope.members and is_elementwise(node):
                grown = region | Region(graph, node.index, 1)
                is_whole = all(v.observed == node.outputs[0].observed for v in grown.outputs)
                if len(grown.outputs) == 2 and is_whole and all(map(is_row_wise, region.nodes)):
                    yield rules.Offer(grown)

    return rules.Rule(offers)


_RULE = rules.union(with_destinations(_with_residual_sums(rules.cones(is_row_wise, moves))), IMAGES)
FAMILY = Family("chain", _RULE, _variants, _call)
