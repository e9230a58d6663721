"""What `optimize` and `build` give."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from collage.bundle import folder as bundle_folder
from collage.bundle.lean import write_without_fallback
from collage.confirm.comparison import Comparison
from collage.confirm.race import Contender
from collage.cost.runner import Runner
from collage.files import StrPath
from collage.graph.graph import Graph
from collage.pipeline.setup import Workspace
from collage.plan.plan import Plan
from collage.plan.shares import backend_shares


@dataclass(frozen=True)
class Result:
    """A finished bundle, waiting to be saved."""

    plan: Plan
    comparison: Comparison | None  # None after `build`, which measures nothing
    notes: Sequence[str]
    _folder: Path = field(repr=False)
    _workspace: Workspace = field(repr=False)  # removed with the result

    def save(self, path: StrPath, *, fallback: bool = True) -> None:
        """Write the bundle's folder, whole or not at all.

        Without the `fallback` it is smaller, and what would run on plain ONNX Runtime is an error.
        """
        if fallback:
            bundle_folder.install(self._folder, Path(path))
            return
        with tempfile.TemporaryDirectory(dir=self._workspace.name) as lean:
            write_without_fallback(self._folder, Path(lean))
            bundle_folder.install(Path(lean), Path(path))

    @property
    def shares(self) -> Mapping[str, float]:
        """Each backend's share of the time, by the regions' costs."""
        return backend_shares(self.plan)


def bundled(
    plan: Plan,
    contender: Contender,
    graph: Graph,
    runner: Runner,
    workspace: Workspace,
    race: Comparison | None,
) -> Result:
    """The bundle is finished where it was built, as it records the versions there."""
    folder = contender.folder
    runner.workers.write(
        partial(bundle_folder.finish, graph, plan, contender.steps, runner.backends, folder)
    )
    runner.workers.fetch(folder)
    return Result(plan, race, list(plan.notes) if race else [], folder, workspace)
