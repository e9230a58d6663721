"""Worker processes own every native compile and timing, so that a crash or hang costs one job."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from collage.errors import CollageError, DeviceLost, summary
from collage.graph.memory import release_memory
from collage.plan.machine import usable_cores, usable_memory
from collage.runtime import ort

P = ParamSpec("P")
T = TypeVar("T")
Job = TypeVar("Job")

HUNG_AFTER = 600.0  # seconds, unless a job says otherwise
_MOST_COMPILERS = 8
_COMPILER_BYTES = 1 << 30
# How Python, C++, the host, the C library and OpenVINO say it.
OUT_OF_MEMORY = re.compile("MemoryError|bad_alloc|(Failed to|Cannot|Unable to) allocate")


class JobFailed(CollageError):
    """A job raised an error, crashed its worker, or did not finish."""


class JobStarved(JobFailed):
    """A job ran out of time or memory, which it may not do another time."""


class HostFailed(JobFailed):
    """ONNX Runtime raised the job's error."""


class DeviceFailed(JobFailed):
    """A job has left its worker's device unusable."""


def compiler_count() -> int:
    fitting = usable_memory() // _COMPILER_BYTES if os.name == "posix" else 1
    return max(min(usable_cores(), fitting, _MOST_COMPILERS), 1)


class _Worker:
    def __init__(self, folder: Path) -> None:
        if os.name != "posix":
            raise CollageError(
                "Measuring and building need Linux or macOS: on Windows, run this under WSL."
            )
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)  # The program may have set a default timeout.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TMPDIR": str(folder),
            "OPENBLAS_NUM_THREADS": "1",  # Its idle threads spin, and would spoil the timings.
        }
        # The guard ends the worker's group once this process is gone, however that came about.
        # A thread in the worker could not: hung native code may hold the interpreter's lock.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
                process_group=self._guard.pid,
            )
        self._connection = Connection(ours.detach())

    def ask(self, job: object, timeout: float) -> tuple[bool, Any]:
        try:
            self._connection.send(job)
            if self._connection.poll(timeout):
                return self._connection.recv()  # type: ignore[no-any-return]
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            last_words = self._log.read()[-300:].decode(errors="replace").split()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            message = " ".join([f"its worker crashed ({cause})", *last_words])
            is_starved = status == -signal.SIGKILL or OUT_OF_MEMORY.search(message)
            raise (JobStarved if is_starved else JobFailed)(message) from None
        raise JobStarved(f"it did not finish in {timeout:.0f} s")

    def kill(self) -> None:
        if self._guard.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self._guard.communicate()
        self._connection.close()
        self._log.close()


class Workers:
    """Starts workers as they are needed, and keeps them for the next job."""

    size = 1  # machines

    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count = folder, count
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return self.call_within(HUNG_AFTER, function, *arguments, **keywords)

    def call_within(
        self, seconds: float, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker(self._folder)
        self._busy.add(worker)
        try:
            succeeded, result = worker.ask((function, arguments, keywords), seconds)
        except BaseException:
            worker.close()
            raise
        finally:
            self._busy.discard(worker)
        if not succeeded and isinstance(result, DeviceFailed):
            worker.close()
        else:
            self._idle.append(worker)
        if not succeeded:
            raise result
        return result  # type: ignore[no-any-return]

    def write(self, job: Callable[[], T], seconds: float = HUNG_AFTER) -> T:
        """Run a job that leaves files in the workspace for later jobs."""
        return self.call_within(seconds, job)

    def fetch(self, folder: Path) -> None:
        """Bring what jobs wrote to this machine. Unlike on a cluster, it is here already."""

    def side_by_side(self, trials: Sequence[Iterator[T]]) -> Iterator[T]:
        """The results of trials that do not depend on each other. One machine runs them in turn."""
        return chain(*trials)

    def map(self, function: Callable[[Job], T], jobs: Sequence[Job]) -> Iterator[T | JobFailed]:
        """Run jobs side by side. Not for timings."""

        def attempt(job: Job) -> T | JobFailed:
            try:
                return self.call(function, job)
            except JobFailed as failure:
                return failure

        with ThreadPoolExecutor(self._count) as threads:
            try:
                yield from threads.map(attempt, jobs)
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for worker in list(self._busy):
                    worker.kill()
                raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def serve() -> None:
    """A worker's life."""
    connection = Connection(os.dup(0))
    while True:
        try:
            function, arguments, keywords = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, function(*arguments, **keywords)))
        except Exception as error:
            connection.send((False, _failure(error)))
        release_memory()


def _failure(error: Exception) -> Exception:
    if "No space left on device" in str(error):  # no fault of the job's
        return OSError(summary(error))
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return JobStarved(summary(error))
    if isinstance(error, DeviceLost):
        return DeviceFailed(summary(error))
    return (HostFailed if ort.has_raised(error) else JobFailed)(summary(error))
