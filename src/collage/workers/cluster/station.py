"""The actor on each node: a copy of the workspace, and the same workers as in a local run."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from collage.workers.cluster.parcel import pack, unpack
from collage.workers.local import JobFailed, Workers, compiler_count


class Station:
    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1, which a server does not.
        self._folder = Path(tempfile.mkdtemp(prefix="collage-"))
        self._workers = Workers(self._folder, compiler_count())
        # Removes the folder once this process is gone, however that came about. It is a
        # grandchild, since Ray kills an actor's children with it.
        sweep = 'exec 3<&0; (read _ <&3; sleep 1; rm -rf -- "$0") &'
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", sweep, self._folder], stdin=subprocess.PIPE, start_new_session=True
        )
        self._sweeper.wait()

    def call(self, seconds: float, job: bytes) -> bytes | JobFailed:
        with _whole_machine():
            try:
                return self._workers.call_within(seconds, _perform, self._folder, job)
            except JobFailed as failure:
                return failure

    def map(self, jobs: Sequence[bytes]) -> list[bytes | JobFailed]:
        with _whole_machine():
            return list(self._workers.map(partial(_perform, self._folder), jobs))

    def sizes(self, folder: str) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in (self._folder / folder).iterdir()}

    def append(self, name: str, chunk: bytes) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(chunk)

    def read(self, name: str, offset: int, size: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)


@contextmanager
def _whole_machine() -> Iterator[None]:
    """Wait for other runs, and for other nodes on this machine: they would spoil a timing."""
    import fcntl  # Windows has none, and every command imports this module.

    path = Path(tempfile.gettempdir(), f"collage.{os.getuid()}.lock")
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _perform(workspace: Path, job: bytes) -> bytes:
    """Runs in a worker, so the actor never loads what a job needs."""
    return pack(unpack(job, workspace)(), workspace)
