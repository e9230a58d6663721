"""What compiling, measuring and checking share in one run."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from collage.backends.backend import Backends, KernelBackend
from collage.backends.gpu import GpuBackend
from collage.backends.registry import backends_of
from collage.bundle.gpu_step import sources_alone
from collage.bundle.steps import Toolchain
from collage.cost.cache import Cache
from collage.errors import summary
from collage.files import StrPath
from collage.gpu.compilers import binary_name, compile_all
from collage.gpu.recipe import Source
from collage.kernels.abi import Code
from collage.plan.candidate import Candidate
from collage.plan.target import HOST, Target
from collage.workers.cluster.cluster import Cluster, open_cluster
from collage.workers.local import JobFailed, Workers, compiler_count
from collage.workers.timer import Timer

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Runner:
    target: Target
    backends: Backends
    cache: Cache
    workers: Workers | Cluster
    timer: Timer
    progress: Progress
    deadline: float  # of the whole run, by `time.monotonic`
    _failed: dict[str, str] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def context(self, backend: str, label: str | None = None) -> object:
        """All that a backend's timings and results depend on, besides the model.

        With a label, it covers only the kernels of that family.
        """
        machine, own = (
            (self.target.cpu, self.target.isa, self.target.threads),
            self.backends[backend],
        )
        context = machine, self._identity(HOST), self._identity(backend)
        return (*context, own.source_version(label)) if isinstance(own, KernelBackend) else context

    def _identity(self, backend: str) -> object:
        if isinstance(self.workers, Cluster):
            return self.workers.identities[backend]
        return self.backends[backend].identity()

    def compile(self, candidates: Iterable[Candidate]) -> tuple[Toolchain, Mapping[Candidate, str]]:
        """A toolchain with these candidates' kernels, and why those that failed did."""
        symbols: dict[Candidate, list[str]] = {}
        sources: list[Source] = []
        jobs: dict[str, tuple[KernelBackend, Code]] = {}
        for candidate in candidates:
            if isinstance(backend := self.backends[candidate.backend], KernelBackend):
                codes = (code for c in candidate.innermost for code in backend.call(c).codes)
                own = {backend.symbol(code): (backend, code) for code in codes}
                symbols[candidate] = list(own)
                jobs |= own
            elif isinstance(backend, GpuBackend):
                sources += (alone := sources_alone(candidate, self.backends))
                symbols[candidate] = [binary_name(source, backend.arch) for source in alone]
        binaries, _ = self.compile_for_gpu(sources)
        objects = {symbol: self.cache.get("object", symbol) for symbol in jobs}
        missing = [s for s, code in objects.items() if code is None and s not in self._failed]
        results = self.workers.map(_compile, [jobs[symbol] for symbol in missing])
        for symbol, result in zip(missing, results, strict=True):
            if isinstance(result, JobFailed):
                self._failed[symbol] = f"it does not compile: {result}"
            else:
                objects[symbol] = result
                self.cache.put("object", symbol, type(jobs[symbol][1].kernel).__name__, result)
        failures = {
            c: self._failed[s] for c, own in symbols.items() for s in own if s in self._failed
        }
        compiled = {symbol: code for symbol, code in objects.items() if code}
        return Toolchain(self.backends, compiled, binaries=binaries), failures

    @property
    def gpu_arch(self) -> int:
        return next(own.arch for own in self.backends.values() if isinstance(own, GpuBackend))

    def compile_for_gpu(
        self, sources: Iterable[Source]
    ) -> tuple[dict[str, bytes], Mapping[str, str]]:
        """Binaries by name, and why those that are missing failed."""
        named = {binary_name(source, self.gpu_arch): source for source in set(sources)}
        binaries = {name: code for name in named if (code := self.cache.get("object", name))}
        if missing := [name for name in named if name not in binaries and name not in self._failed]:
            missing.sort(key=lambda name: named[name].compiler)  # nvcc takes far longer.
            results = self.workers.call(compile_all, [named[n] for n in missing], self.gpu_arch)
            for name, result in zip(missing, results, strict=True):
                if isinstance(result, bytes):
                    binaries[name] = result
                    self.cache.put("object", name, named[name].compiler, result)
                else:
                    self._failed[name] = f"it does not compile: {summary(result)}"
        return binaries, self._failed


@contextmanager
def open_runner(
    target: Target,
    folder: Path,
    cache: StrPath | None,
    progress: Progress | None,
    deadline: float,
    ray: str | None = None,
) -> Iterator[Runner]:
    """`folder` is the workspace. With `ray`, the address of a cluster, jobs run there."""
    backends, say = backends_of(target), progress or (lambda message: None)
    with (
        closing(Cache(cache)) as records,
        closing(Workers(folder, compiler_count()))
        if ray is None
        else open_cluster(ray, target, folder, say) as workers,
    ):
        timer = Timer(workers, target.threads, deadline, say)
        yield Runner(target, backends, records, workers, timer, say, deadline)


def _compile(job: tuple[KernelBackend, Code]) -> bytes:
    backend, code = job
    return backend.compile(code)
