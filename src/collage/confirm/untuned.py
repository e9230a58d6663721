"""A sample of another shape, which shows whether a tuned size has been built into a plan."""

from collections.abc import Sequence

import numpy as np

from collage.graph.graph import Graph
from collage.runtime.ort import Feeds


def untuned_sample(graph: Graph, samples: Sequence[Feeds]) -> Feeds | None:
    """The first sample with its open sizes halved, or doubled if they are all 1.

    Real data is cut or repeated, so indices and masks stay valid. The model may still refuse it.
    """
    feeds = dict(samples[0])
    axes = [
        (argument.name, axis)
        for argument in graph.inputs
        if isinstance(feeds.get(argument.name), np.ndarray)
        for axis, dim in enumerate(graph.values[argument.name].dims or ())
        if not isinstance(dim, int) and feeds[argument.name].shape[axis] > 0
    ]
    can_shrink = any(feeds[name].shape[axis] > 1 for name, axis in axes)
    for name, axis in axes:
        half = (feeds[name].shape[axis] + 1) // 2
        feeds[name] = feeds[name].take(range(half) if can_shrink else [0, 0], axis)
    return feeds if axes else None
