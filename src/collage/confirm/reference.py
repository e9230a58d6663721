"""The host's outputs, and how far from them a whole model may be."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from collage.confirm.accuracy import error
from collage.confirm.race import Contender, outputs_of
from collage.confirm.untuned import Cases
from collage.cost.runner import Runner
from collage.graph.extract import seed_random_ops
from collage.graph.host import host_session, literal_session, replace_all
from collage.graph.memory import release_memory
from collage.runtime import ort
from collage.runtime.ort import Feeds
from collage.workers.local import JobFailed

Table = NDArray[np.float64]  # [case][output]
Outputs = Sequence[Sequence[Any] | None]  # of each case

NOISE_FACTOR = 3
_FAINT = 1e-3  # Below this peak, the last digit of a value near 1 may be over the usual limit.
_BLANK = 1e-6
_ROUNDING = helper.make_tensor("", onnx.TensorProto.FLOAT, [], [1 + 2.0**-22])  # two ulps


class Reference:
    def __init__(self, host: Contender, cases: Cases, runner: Runner, usual_limit: float) -> None:
        self._host, self._cases, self._runner, self.usual_limit = host, cases, runner, usual_limit
        self._expected = runner.workers.call(outputs_of, host, cases, runner.target.threads)
        self._peaks = np.array([list(map(_peak, outputs or ())) for outputs in self._expected])

    def errors(self, outputs: Outputs) -> Table:
        """For as many cases as there are outputs."""
        return _errors(outputs, self._expected)

    def limits(self, errors: Table) -> Table:
        """For each of these errors. Only where one is over the usual limit does noise count."""
        if np.all(errors <= self.usual_limit):
            return np.full_like(errors, self.usual_limit)
        # Whether a rounding tips is chance, so cases share their noise. A faint one's is its own.
        is_faint = self._peaks < _FAINT
        shared = np.where(is_faint, 0, self.noise).max(axis=0)
        noise = np.where(is_faint, self.noise.max(axis=0), shared)[: len(errors)]
        limits: Table = np.maximum(self.usual_limit, NOISE_FACTOR * noise)
        return limits

    @cached_property
    def noise(self) -> Table:
        """The host's error against itself."""
        arguments = self._host, self._cases.all, self._expected, self._runner.target.threads
        try:
            return self._runner.workers.call(host_noise, *arguments)
        except JobFailed:
            return np.zeros_like(self._peaks)

    def poor_samples(self) -> list[str]:
        """A note on the first output that is so near zero that it can show little."""
        count = len(self._cases.samples)
        if not np.any((peaks := self._peaks[:count]) < _FAINT):
            return []
        is_widened = (peaks < _FAINT) & (NOISE_FACTOR * self.noise[:count] > self.usual_limit)
        return [
            f"Sample {sample + 1} is a poor one: the output {self._host.outputs[output]!r} is "
            f"nearly zero on it (at most {peaks[sample, output]:.0e}), so it checks little. "
            "Pass --inputs on which the model finds something."
            for sample, output in np.argwhere(is_widened | np.all(peaks < _BLANK, axis=0))[:1]
        ]


def _peak(output: Any) -> float:
    """Infinite for what is not a tensor of floats."""
    is_floats = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size
    return float(np.abs(output).max()) if is_floats else np.inf


def _errors(outputs: Iterable[Sequence[Any] | None], expected: Outputs) -> Table:
    def row(found: Sequence[Any] | None, wanted: Sequence[Any]) -> list[float]:
        if found is None or len(found) != len(wanted):
            return [0.0 if found is None else np.inf] * len(wanted)
        return list(map(error, found, wanted))

    return np.array([row(a, b or ()) for a, b in zip(outputs, expected, strict=False)])


def host_noise(host: Contender, cases: Sequence[Feeds], expected: Outputs, threads: int) -> Table:
    """How far the host's own outputs move."""
    model = onnx.load(host.folder / host.steps[0].file, load_external_data=False)
    seed_random_ops(model)
    runs = disturbed_outputs(model, host.folder, cases, threads)
    tables = [_errors(outputs, expected) for outputs in runs]
    return np.max(np.nan_to_num(tables, posinf=0), axis=0)  # type: ignore[no-any-return]


def disturbed_outputs(
    model: onnx.ModelProto, folder: Path, cases: Sequence[Feeds], threads: int
) -> Iterator[Outputs]:
    """The host's, first with floats nudged, and then without its optimisations. Edits `model`."""
    session = host_session(model, folder, ort.session_options(threads))
    yield [session.run(None, {name: _nudged(x) for name, x in feeds.items()}) for feeds in cases]
    del session
    release_memory()
    _nudge_quantizers(model.graph)
    literal = literal_session(model, folder, threads)
    yield [literal.run(None, feeds) for feeds in cases]


def _nudged(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return np.where(value == 0, value, np.nextafter(value, np.inf)) if is_float else value


def _nudge_quantizers(graph: onnx.GraphProto) -> None:
    """A last digit tips a quantiser, and a model of tokens has no float input to nudge.

    Static quantisers need none of this: unoptimised, the layers between them run in floats.
    """
    nodes = [helper.make_node("Constant", [], ["collage/rounding"], value=_ROUNDING)]
    for number, node in enumerate(graph.node):
        is_in_bytes = any(own.name == "accuracy_level" and own.i == 4 for own in node.attribute)
        if node.op_type == "DynamicQuantizeLinear" or is_in_bytes:
            nudged = f"collage/nudged{number}"
            nodes.append(helper.make_node("Mul", [node.input[0], "collage/rounding"], [nudged]))
            node.input[0] = nudged
        nodes.append(node)
    if len(nodes) > len(graph.node) + 1:
        replace_all(graph.node, nodes)
