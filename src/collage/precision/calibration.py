"""Which nodes may be lowered, and what their inputs are like on real samples."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from collage.graph.extract import seed_random_ops, whole_model
from collage.graph.graph import Graph, Node
from collage.graph.host import literal_session, with_outputs
from collage.graph.work import has_float_weights, is_discontinuous
from collage.plan.accuracy import Channels
from collage.precision.budget import Budget
from collage.runtime.ort import Feeds

_CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
_CHANNEL_AXES["com.microsoft.FusedMatMul"] = -1
_ROUNDING_OPS = frozenset({"Cast", "Ceil", "Floor", "Round"})
_READING_SIZES = frozenset({"RandomNormalLike", "RandomUniformLike", "Shape", "Size"})
_MOST_VALUES = 1 << 18  # of one tensor, that are looked at


def lowerable(graph: Graph, covered: Collection[str]) -> frozenset[int]:
    """Not what reaches an output without a budget, or is rounded to whole numbers.

    Those are often sizes, such as a voice's durations, and too few samples would show one tip.
    """
    uncovered = (graph.producers.get(name) for name in graph.output_names - set(covered))
    kept = {node.index for node in uncovered if node}
    for node in reversed(graph.nodes):
        is_exact = node.index in kept or (node.op in _ROUNDING_OPS and is_discontinuous(node))
        if is_exact and node.op not in _READING_SIZES:
            kept.update(graph.predecessors[node.index])
    return frozenset(range(len(graph.nodes))) - kept


def calibrate(
    graph: Graph, nodes: Iterable[int], samples: Sequence[Feeds], budget: Budget, threads: int
) -> Mapping[str, Channels]:
    """For each layer with constant weights. Runs in a worker, and tries the budget's function."""
    layers = [graph.nodes[index] for index in sorted(nodes) if _has_weights(graph.nodes[index])]
    axes = {layer.name: (layer.reads[0].name, _CHANNEL_AXES[layer.op]) for layer in layers}
    computed = list({name: None for name, _ in axes.values() if name in graph.producers})
    model, names = with_outputs(whole_model(graph), computed), [*budget.outputs, *computed]
    seed_random_ops(model)
    session = literal_session(model, graph.folder, threads)
    moments = defaultdict(list)
    for feeds in samples:
        results = session.run(names, feeds)
        if budget.pickled_distance:
            budget.tallies(*[results[: len(budget.outputs)]] * 2)
        tensors = {**feeds, **dict(zip(names, results, strict=True))}
        for name, axis in {key for key in axes.values() if np.size(tensors.get(key[0], ()))}:
            values = np.moveaxis(tensors[name], axis, 0)
            values = values.reshape(len(values), -1)
            values = values[:, :: (values.size // _MOST_VALUES) | 1].astype(np.float64)
            moments[name, axis].append((values.mean(axis=1), np.square(values).mean(axis=1)))
    found = {}
    for key, own in moments.items():
        means, squares = np.mean(own, axis=0)
        if np.all(squares < 1e60):
            spreads = np.sqrt(np.maximum(squares - means**2, 0))
            found[key] = Channels(means.astype(np.float32), spreads.astype(np.float32))
    return {name: found[key] for name, key in axes.items() if key in found}


def _has_weights(node: Node) -> bool:
    is_layer = node.op in _CHANNEL_AXES and has_float_weights(node)
    return is_layer and not node.attributes.get("transA")
