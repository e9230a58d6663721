"""Takes the jobs that `Workers` takes, and runs each on whichever machine is free.

A machine is sent the workspace's files before its first job. What jobs write stays there. If the
machine is lost, another one runs those jobs again, and then the job that was cut short.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from collage.errors import CollageError, InputError
from collage.plan.target import Target
from collage.workers.cluster.machines import Machine, left_out, this_machine
from collage.workers.cluster.nodes import Node, NodeLost, open_nodes
from collage.workers.cluster.parcel import pack, unpack
from collage.workers.local import HUNG_AFTER, JobFailed

P = ParamSpec("P")
T = TypeVar("T")
Job = TypeVar("Job")

_CHUNK_BYTES = 8 << 20  # so that a file of any size passes through a small object store


class Cluster:
    def __init__(
        self,
        nodes: Sequence[Node],
        identities: Mapping[str, object],
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        self.identities = identities  # of the backends on its machines
        self._nodes, self._folder, self._progress = list(nodes), folder, progress
        self._busy: set[Node] = set()
        self._changed = threading.Condition()
        self._writers: list[tuple[float, bytes]] = []  # jobs whose files later jobs need

    @property
    def size(self) -> int:
        return max(len(self._nodes), 1)  # With none left, the next job says so.

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return self.call_within(HUNG_AFTER, function, *arguments, **keywords)

    def call_within(
        self, seconds: float, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        job = pack(partial(function, *arguments, **keywords), self._folder)
        result = self._anywhere(lambda node: _call(self._caught_up(node), seconds, job))
        return unpack(result, self._folder)  # type: ignore[no-any-return]

    def write(self, job: Callable[[], T], seconds: float = HUNG_AFTER) -> T:
        parcel = pack(job, self._folder)

        def run(node: Node) -> bytes:
            result = _call(self._caught_up(node), seconds, parcel)
            self._writers.append((seconds, parcel))
            node.written += 1
            return result

        return unpack(self._anywhere(run), self._folder)  # type: ignore[no-any-return]

    def fetch(self, folder: Path) -> None:
        place = folder.relative_to(self._folder)
        folder.mkdir(exist_ok=True)

        def copy(node: Node) -> None:
            for name, size in self._caught_up(node).ask("sizes", str(place)).items():
                with (folder / name).open("wb") as file:
                    for offset in range(0, size, _CHUNK_BYTES):
                        file.write(node.ask("read", str(place / name), offset, _CHUNK_BYTES))

        self._anywhere(copy)

    def map(self, function: Callable[[Job], T], jobs: Sequence[Job]) -> Iterator[T | JobFailed]:
        """For jobs that need no files. Each machine takes a batch, and runs it side by side."""
        parcels = [pack(partial(function, job), self._folder) for job in jobs]
        length = -(-len(parcels) // self.size) or 1
        batches = [parcels[start : start + length] for start in range(0, len(parcels), length)]
        tasks = [partial(self._anywhere, partial(_map, jobs=batch)) for batch in batches]
        for results in self.together(tasks):
            yield from (r if isinstance(r, JobFailed) else unpack(r, self._folder) for r in results)

    def side_by_side(self, trials: Sequence[Iterator[T]]) -> Iterator[T]:
        return chain(*self.together([partial(list, trial) for trial in trials]))

    def together(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run tasks that give this cluster jobs, as many at once as it has machines."""
        return _together(tasks, list(self._nodes))

    def _anywhere(self, work: Callable[[Node], T]) -> T:
        while True:
            with self._free_node() as node:
                try:
                    return work(node)
                except NodeLost as loss:
                    with self._changed:
                        self._nodes.remove(node)
                    if not node.is_released:
                        node.release()
                        self._progress(f"Lost {node.name}, {len(self._nodes)} left: {loss}")

    @contextmanager
    def _free_node(self) -> Iterator[Node]:
        """The first that is free, so that jobs in a row find each other's files."""
        with self._changed:
            self._changed.wait_for(lambda: not self._nodes or set(self._nodes) - self._busy)
            if not self._nodes:
                raise CollageError(
                    "Every machine that fits the target was lost: start one and run this again. "
                    "What was measured is kept in the cache."
                )
            self._busy.add(node := next(node for node in self._nodes if node not in self._busy))
        try:
            yield node
        finally:
            with self._changed:
                self._busy.remove(node)
                self._changed.notify_all()

    def _caught_up(self, node: Node) -> Node:
        for path in self._folder.iterdir():
            if path.is_file() and path.name not in node.files:
                with path.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        node.ask("append", path.name, chunk)
                node.files.add(path.name)
        for seconds, job in self._writers[node.written :]:
            _call(node, seconds, job)
            node.written += 1
        return node


@contextmanager
def open_cluster(
    address: str, target: Target, folder: Path, progress: Callable[[str], None]
) -> Iterator[Cluster]:
    """The machines that fit the target. `folder` is the workspace."""
    progress(f"Connecting to the Ray cluster at {address}")
    with open_nodes(address) as nodes:
        found = _together([partial(_examine, node, target, folder) for node in nodes], nodes)
        answers = dict(zip(nodes, found, strict=True))
        machines = {node: each for node, each in answers.items() if isinstance(each, Machine)}
        reasons = {node: each for node, each in answers.items() if isinstance(each, str)}
        reasons |= left_out(machines, target)
        lines = [f"{node.name} is left out: {reason}" for node, reason in reasons.items()]
        if not (fit := [node for node in nodes if node not in reasons]):
            raise InputError(
                f"No machine at {address} fits the target, {target.cpu} with {target.isa}. "
                f"{'. '.join(lines[:4]) or 'None offers CPUs: start one without --num-cpus=0'}."
            )
        for node, line in zip(reasons, lines, strict=True):
            node.release()
            progress(line)
        progress(f"Using {', '.join(node.name for node in fit)}")
        yield Cluster(fit, machines[fit[0]].identities, folder, progress)


def _together(tasks: Sequence[Callable[[], T]], nodes: Sequence[Node]) -> list[T]:
    with ThreadPoolExecutor(len(nodes) or 1) as threads:
        try:
            return list(threads.map(lambda task: task(), tasks))
        except BaseException:
            for node in nodes:  # This ends the other threads' waits.
                node.release()
            raise


def _examine(node: Node, target: Target, folder: Path) -> Any:
    """What a node is, or why it does not say."""
    try:
        return unpack(_call(node, HUNG_AFTER, pack(partial(this_machine, target), folder)), folder)
    except (NodeLost, JobFailed) as failure:
        return f"this Collage and its backends must be installed there ({failure})"


def _call(node: Node, seconds: float, job: bytes) -> bytes:
    (result,) = _verdicts(node, [node.ask("call", seconds, job)])
    if isinstance(result, JobFailed):
        raise result
    return result


def _map(node: Node, jobs: Sequence[bytes]) -> list[bytes | JobFailed]:
    return _verdicts(node, node.ask("map", jobs))


def _verdicts(node: Node, results: list[bytes | JobFailed]) -> list[bytes | JobFailed]:
    """A stopping node kills its workers first. A failure counts only if the node outlives it."""
    if any(isinstance(result, JobFailed) for result in results):
        node.ask("sizes", ".")
    return results
