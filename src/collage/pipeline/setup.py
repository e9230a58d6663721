"""What a run needs before it starts: a folder to work in, workers, and a machine that fits."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TypeAlias

from collage.backends.backend import Backends
from collage.cost.runner import Runner, open_runner
from collage.errors import InputError
from collage.files import if_killed
from collage.pipeline.options import Options
from collage.plan.target import Target
from collage.workers.local import HostFailed

Workspace: TypeAlias = "tempfile.TemporaryDirectory[str]"


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """A temporary folder that outlives the block, unless that fails."""
    workspace = tempfile.TemporaryDirectory(prefix="collage-")
    try:
        # The pause lets the workers end, so that none writes there any more.
        with if_killed('sleep 1; rm -rf "$1"', Path(workspace.name)):
            yield workspace
    except BaseException:
        workspace.cleanup()
        raise


def runner_for(target: Target, options: Options, folder: Path) -> AbstractContextManager[Runner]:
    deadline = time.monotonic() + options.budget
    return open_runner(target, folder, options.cache, options.progress, deadline, options.ray)


@contextmanager
def needing_the_host() -> Iterator[None]:
    """Candidates' failures are dealt with where they occur, so what arrives here is the host's."""
    try:
        yield
    except HostFailed as failure:
        raise InputError(
            "ONNX Runtime fails on the model once it optimises it: export it again. "
            f"It says: {failure}"
        ) from None


def why_not_here(target: Target, backends: Backends) -> str | None:
    if not target.is_this_machine:
        return (
            f"The target is {target.cpu} with {target.isa}, which is not this machine: "
            "run this there, or pass --ray with a cluster that has one"
        )
    reasons = ((name, backend.unavailable()) for name, backend in backends.items())
    return next((f"The backend {name!r} cannot run: {why}" for name, why in reasons if why), None)


def require_here(target: Target, backends: Backends, alternative: str) -> None:
    if reason := why_not_here(target, backends):
        raise InputError(f"{reason}. Otherwise, {alternative}.")
