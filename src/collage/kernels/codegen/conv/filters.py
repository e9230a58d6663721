"""Where the packer finds each of a convolution's packed weights in the model's tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.gemm.packer import Gather, along, padded, sums_of
from collage.kernels.sizes import round_up


def filter_gather(layout: Layout, channels: int, filters: int, per_word: int = 1) -> Gather:
    """`channels` and `filters` are those of one of the model's groups, which may be merged."""
    rank, lanes = 2 + len(layout.axes), layout.lanes
    is_transposed = layout.last.window.transposed
    phases, pieces, positions = (
        [along(2 + number, rank, axis.source_taps[kind]) for number, axis in enumerate(layout.axes)]
        for kind in range(3)
    )
    # The tensor's first axis runs through all groups, and its second through one. Between the
    # groups that are merged, the coordinate on the second falls outside.
    channel, filter_ = np.arange(layout.channels * per_word), np.arange(layout.filters)
    if is_transposed:
        of_channels = along(0, rank, channel) - along(1, rank, channel // channels * filters)
        of_filters, group_size = along(1, rank, filter_), layout.channels
    else:
        of_filters = along(0, rank, filter_) - along(1, rank, filter_ // filters * channels)
        of_channels, group_size = along(1, rank, channel), layout.filters
    sources = padded(sums_of(*pieces[:-1], of_channels), layout.source_pitch * per_word)

    vectors = np.split(padded(of_filters, round_up(layout.filters, lanes)), layout.filter_vectors)
    columns = np.concatenate([sums_of(*phases, vector) for vector in vectors])
    columns = padded(columns, layout.chunks * layout.chunk_columns)
    columns = sums_of(along(0, rank, np.arange(layout.groups) * group_size), columns)
    width, matrices = layout.tile.vectors * lanes, [a.transform.filter_matrix for a in layout.axes]
    if layout.defers_filters:  # The last axis's taps lie side by side, as one wider panel.
        taps, _ = positions.pop(), matrices.pop()
        columns = (columns.reshape(-1, 1, width, rank) + taps[:, None]).reshape(-1, rank)
        width *= len(taps)
    terms = sums_of(along(0, rank, [0]), *positions)
    mix: NDArray[Any] = np.eye(1)
    for matrix in matrices:
        mix = np.kron(mix, matrix)
    return Gather(sums_of(pieces[-1], sources), columns, width, terms, mix)
