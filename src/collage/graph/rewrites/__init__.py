"""Rewrites a model into the forms that kernels take. The host alone still runs it as it came.

Plans name the nodes that result, so a change to what a rewrite does needs a new key in the plan.
"""

from pathlib import Path

import onnx

from collage.graph.rewrites.copies import drop_copies
from collage.graph.rewrites.draft import Draft
from collage.graph.rewrites.expansions import expand_fused_ops
from collage.graph.rewrites.half import widen_float16
from collage.graph.rewrites.moves import compose_moves
from collage.graph.rewrites.pads import fold_pads
from collage.graph.rewrites.resizes import convolve_before_upsampling
from collage.graph.rewrites.sizes import fold_sizes, inline_decided_branches
from collage.graph.rewrites.tied import tie_weights

_MOST_ROUNDS = 6  # What one round folds may prove further sizes.
_FOLDS = fold_sizes, inline_decided_branches, drop_copies, fold_pads


def rewritten(model: onnx.ModelProto, folder: Path) -> Draft:
    draft = Draft(model, folder)
    for _ in range(_MOST_ROUNDS):
        if not sum(map(draft.apply, _FOLDS)):
            break
    if draft.apply(compose_moves):
        draft.apply(drop_copies)
    if draft.apply(widen_float16):
        draft.apply(drop_copies)
        draft.apply(fold_pads)
    draft.apply(convolve_before_upsampling)
    draft.apply(tie_weights)
    draft.apply(expand_fused_ops, fold=False)  # An op that lacks a part cannot be fused again.
    if not draft.is_changed:
        draft.assumed.clear()
    draft.sharpen_types()
    return draft
