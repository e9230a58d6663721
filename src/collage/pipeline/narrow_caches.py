"""Searches a decoder with float16 caches, for a caller that reads their type from the model.

The narrowed model casts them around each attention, which is only quick where a kernel takes in
those casts. What the rounding costs is measured first, and the search gets the rest of the budget.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from collage.graph.caches import narrow_caches
from collage.graph.load import load_model
from collage.graph.prepare import open_model, prepare
from collage.graph.weights import WEIGHTS, WeightFile
from collage.pipeline.api import optimize, partition
from collage.pipeline.decoding import is_first
from collage.pipeline.options import Keywords, Options
from collage.pipeline.result import Result
from collage.pipeline.setup import open_workspace
from collage.plan.accuracy import Score
from collage.plan.plan import Plan
from collage.precision.budget import budget_for, limit_for, used_by
from collage.runtime import ort

_MOST_OF_BUDGET = 0.1  # Narrow weights save more time with the rest.

Presents = Mapping[str, str]  # the output for each input that is a cache


def with_narrow_caches(source: Path, presents: Presents, keywords: Keywords) -> Result | None:
    """None if they would be slower, or take too much of the accuracy budget."""
    samples: Any = keywords["inputs"]
    with open_workspace() as workspace, workspace:
        folder = Path(workspace.name)
        model, _ = load_model(source, WeightFile(folder / WEIGHTS))
        narrow_caches(model.graph, presents)
        (narrow := folder / source.name).write_bytes(model.SerializeToString())
        own: Any = {**keywords, "inputs": [_narrowed(feeds, presents) for feeds in samples]}
        quick = own | {"accuracy": None, "strategy": "greedy", "estimator": "mock"}
        if not _has_kernels(partition(narrow, **quick), presents):
            return None
        scores = _scores(source, narrow, presents, samples, Options(**keywords))
        if (share := max(map(used_by, scores))) > _MOST_OF_BUDGET:
            return None
        rest = {f"{s.output}:{s.metric}": limit_for(s, 1 - used_by(s)) for s in scores}
        result = optimize(narrow, **own | {"accuracy": rest})
    note = (
        f"The caches are float16, which takes {100 * share:.2g}% of the accuracy budget. "
        "ONNX Runtime was timed with them too, and must widen them in each step."
    )
    is_taken = _has_kernels(result.plan, presents)
    return replace(result, notes=[*result.notes, note]) if is_taken else None


def _narrowed(feeds: ort.Feeds, presents: Presents) -> ort.Feeds:
    with np.errstate(over="ignore"):  # The scores show an infinity.
        return {**feeds, **{name: np.float16(feeds[name]) for name in presents}}


def _has_kernels(plan: Plan, presents: Presents) -> bool:
    taken = {node for region in plan.regions if region.label == "cached" for node in region.nodes}
    return taken.issuperset(presents.values())


def _scores(
    source: Path, narrow: Path, presents: Presents, samples: Sequence[ort.Feeds], options: Options
) -> list[Score]:
    """On the host, for the steps. A prompt reads no cache."""
    assert options.accuracy is not None
    steps = [feeds for feeds in samples if not is_first(feeds)]
    threads = options.resolved_target().threads
    with open_workspace() as workspace, workspace:
        model = open_model(source, Path(workspace.name))
        graph = prepare(model, steps[:1], threads=threads, freeze=False)
        budget = budget_for(options.accuracy, graph, frozenset(presents.values()))
    wide, half = (ort.open_session(path, ort.session_options(threads)) for path in (source, narrow))
    pairs = ((half.run(None, _narrowed(f, presents)), wide.run(None, f)) for f in steps)
    return budget.scores([budget.tallies(*pair) for pair in pairs])
