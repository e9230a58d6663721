"""The blocked layout, and which tensors can be in it.

An image lies as [image][block of channels][row][column][lane]. The last block is padded. Kernels
compute the spare channels like any other, from weights of zero, and store zeros there so that they
cannot spoil the next layer.
"""

import numpy as np

from collage.graph.graph import Graph, Node, Value
from collage.kernels.family import shape_of
from collage.kernels.sizes import round_up
from collage.plan.machine import Isa

_NEAR = 8  # nodes
_NEARLY_A_BLOCK = 12  # channels, of 16


def blocked_channels(value: Value, isa: Isa) -> int:
    """A tensor's channels in the blocked layout, spare ones included. 0 if it cannot be in it."""
    if len(shape := shape_of(value)) != 4:
        return 0
    # Padding would hide another number of channels, and the host reorders only multiples of four.
    channels, is_proven = shape[1], (value.dims or ())[1:2] == shape[1:2]
    is_wide = channels > isa.lanes or channels == _NEARLY_A_BLOCK
    can_pad = is_proven and is_wide and not (isa.shares_blocks and channels % 4)
    return round_up(channels, isa.lanes) if can_pad or channels % isa.lanes == 0 else 0


def has_proven_blocks(value: Value, isa: Isa) -> bool:
    """It can be in the blocked layout, and has the same channels in every call."""
    is_blocked = bool(blocked_channels(value, isa)) and value.dtype == np.float32
    return is_blocked and (value.dims or ())[1:2] == shape_of(value)[1:2]


def follows_convolution(graph: Graph, node: Node) -> bool:
    """Closely enough that its input is likely in the blocked layout already."""
    reached = {node.index}
    for _ in range(_NEAR):
        reached = {before for index in reached for before in graph.predecessors[index]}
        if any(graph.nodes[index].op in ("Conv", "ConvTranspose") for index in reached):
            return True
    return False
