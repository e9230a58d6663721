"""Samples of other shapes, which show whether a tuned size has been built into a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collage.backends.gpu import gpu_names
from collage.cost.runner import Runner
from collage.errors import summary
from collage.graph.extract import whole_model
from collage.graph.graph import Graph
from collage.graph.host import host_session, literal_session
from collage.runtime import ort
from collage.runtime.feeds import shape_text
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run
from collage.workers.local import OUT_OF_MEMORY, JobFailed

UNTUNED = "on a shape it was not tuned on"
_MOST_SAMPLES = 3

Axis = tuple[str, int]  # an input's name, and a position in its shape


@dataclass(frozen=True)
class Cases:
    """What a region or a plan is checked on."""

    samples: Sequence[Feeds]
    untuned: Sequence[Feeds] = ()
    may_decline: bool = False  # the untuned ones; a pin is obeyed, and a GPU keeps to its shapes

    @property
    def all(self) -> list[Feeds]:
        return [*self.samples, *self.untuned]

    def outputs(self, run: Run, inputs: Sequence[Feeds]) -> list[Sequence[Any] | None]:
        """`inputs` has an entry for each case. None stands for a call that was rightly declined."""
        results: list[Sequence[Any] | None] = [run(x) for x in inputs[: len(self.samples)]]
        for feeds, x in zip(self.untuned, inputs[len(self.samples) :], strict=True):
            try:
                results.append(run(x))
            except Exception as error:
                if not self.may_decline or OUT_OF_MEMORY.search(repr(error)):
                    raise RuntimeError(
                        f"{untuned_text(feeds)} it fails: {summary(error)}"
                    ) from None
                results.append(None)
        return results


def untuned_text(feeds: Feeds) -> str:
    arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
    shapes = [f"{name}={shape_text(array.shape)}" for name, array in arrays.items()]
    return f"{UNTUNED} ({', '.join(shapes[:3])}{', ...' * (len(shapes) > 3)})"


@dataclass(frozen=True)
class Workload:
    """The samples, and once they are asked for, the other shapes that the model takes."""

    graph: Graph
    samples: Sequence[Feeds]
    runner: Runner
    is_frozen: bool = False
    is_pinned: bool = False
    is_made_up: bool = False  # The user gave no samples.
    others: Sequence[Feeds] = ()  # real samples of other shapes, which need not be made up then

    @cached_property
    def cases(self) -> Cases:
        untuned = self.others
        if self.has_open_sizes and not untuned:
            with suppress(JobFailed):  # A size that the model does not expect may crash the host.
                arguments = self.graph, self.samples, self.runner.target.threads
                untuned = self.runner.workers.call(untuned_samples, *arguments)
        return Cases(self.samples, untuned, self.is_pinned or bool(gpu_names(self.runner.backends)))

    @property
    def has_open_sizes(self) -> bool:
        return not self.is_frozen and bool(_open_axes(self.graph, self.samples[0]))


def untuned_samples(graph: Graph, samples: Sequence[Feeds], threads: int) -> list[Feeds]:
    """The first few variations that the host accepts, with and without its optimisations."""
    model = whole_model(graph)
    sessions = [
        literal_session(model, graph.folder, threads),
        host_session(model, graph.folder, ort.session_options(threads)),
    ]
    accepted: list[Feeds] = []
    for feeds in _variations(graph, samples):
        with suppress(Exception):
            for session in sessions:
                session.run(None, feeds)
            accepted.append(feeds)
        if len(accepted) == _MOST_SAMPLES:
            break
    return accepted


def _open_axes(graph: Graph, feeds: Feeds) -> dict[Axis, str | int]:
    """Each with its size's name, or else its position: those that share one vary together."""
    axes: dict[Axis, str | int] = {}
    for argument in graph.inputs:
        if isinstance(array := feeds.get(argument.name), np.ndarray) and array.size:
            for axis, dim in enumerate(argument.shape or [None] * array.ndim):
                is_scalar = graph.values[argument.name].dims == ()
                if not (is_scalar or (isinstance(dim, int) and dim >= 0)):
                    axes[argument.name, axis] = dim if isinstance(dim, str) else axis
    return axes


def _variations(graph: Graph, samples: Sequence[Feeds]) -> Iterator[Feeds]:
    """The first sample at sizes that no sample has, the most telling first."""
    feeds, axes = samples[0], _open_axes(graph, samples[0])
    names = list(dict.fromkeys(name for (x, i), name in axes.items() if feeds[x].shape[i] > 1))
    tuned = [{axis: _size(sample, axis) for axis in axes} for sample in samples]
    sizes = tuned[0]

    def parted(axis: Axis) -> int:
        """Parities flip, and sizes that were equal by chance come apart."""
        return sizes[axis] - 1 - 2 * names.index(axes[axis]) if sizes[axis] > 1 else 1

    changes: list[Callable[[Axis], int]] = [
        parted,
        lambda axis: -(-sizes[axis] // 2) if sizes[axis] > 1 else 2,  # A broadcast may go.
        lambda axis: -(-sizes[axis] // 2),
        lambda axis: sizes[axis] - 1,
        lambda axis: sizes[axis] if sizes[axis] > 1 else 3,
        lambda axis: max(seen[axis] for seen in tuned) + 1,
        lambda axis: 2 * sizes[axis],
    ]
    for change in changes:
        # No size shrinks to 1: sizes that must agree would then pass for a broadcast.
        changed = {axis: max(change(axis), min(sizes[axis], 2)) for axis in axes}
        if changed not in tuned:
            tuned.append(changed)
            yield _resized(feeds, changed)


def _size(feeds: Feeds, axis: Axis) -> int:
    """0 where a sample lacks the input, or has it with fewer axes."""
    name, position = axis
    shape = np.shape(feeds.get(name, ()))
    return shape[position] if position < len(shape) else 0


def _resized(feeds: Feeds, sizes: Mapping[Axis, int]) -> Feeds:
    """Real data is cut or repeated, so indices and masks stay valid."""
    other = dict(feeds)
    for (name, axis), size in sizes.items():
        array: NDArray[Any] = other[name]
        # Each repeat is shifted, or a kernel could read the wrong one unnoticed.
        repeats = [np.roll(array, shift, -1) for shift in range(-(-size // array.shape[axis]))]
        other[name] = np.concatenate(repeats, axis).take(range(size), axis)
    return other
