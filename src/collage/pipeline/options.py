"""The options of `optimize` and `partition`, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TypedDict

from collage.backends.backend import Backend, is_exact
from collage.backends.registry import backends_of, with_backends
from collage.cost.estimator import Estimator
from collage.cost.runner import Progress
from collage.errors import InputError, suggestion
from collage.files import StrPath
from collage.graph.samples import SampleSource
from collage.plan.target import HOST, Target
from collage.plan.target_file import read_target
from collage.precision.budget import Wanted, check_wording

ESTIMATORS = ("measure", "analytic", "mock")
STRATEGIES = ("search", "greedy")
_MOST_THREADS = 1024

Samples = SampleSource | Sequence[SampleSource]
Libraries = StrPath | Sequence[StrPath] | None


class Keywords(TypedDict, total=False):
    inputs: Samples | None
    shape: Mapping[str, Sequence[int]] | None
    freeze: bool
    backends: str | Sequence[str] | None
    threads: int | None
    budget: float
    tolerance: float
    accuracy: Wanted | None
    pin: Mapping[str, str] | Sequence[str] | None
    target: StrPath | None
    cache: StrPath | None
    estimator: str | Estimator | None
    strategy: str
    prune: bool
    portable: bool
    custom_ops: Libraries
    ray: str | None
    progress: Progress | None


@dataclass(frozen=True)
class Options:
    inputs: Samples | None = None
    shape: Mapping[str, Sequence[int]] | None = None
    freeze: bool = False
    backends: str | Sequence[str] | None = None
    threads: int | None = None
    budget: float = 300.0
    tolerance: float = 1e-4
    accuracy: Wanted | None = None
    pin: Mapping[str, str] | Sequence[str] | None = None
    target: StrPath | None = None
    cache: StrPath | None = None
    estimator: str | Estimator | None = None
    strategy: str = "search"
    prune: bool = True
    portable: bool = False
    custom_ops: Libraries = None
    ray: str | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        check_threads(self.threads)
        if not 0 < self.budget < math.inf:
            raise InputError(f"budget is {self.budget}, but must be a number of seconds above 0.")
        if not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance is {self.tolerance}, but must be a number from 0 up.")
        for name, choices in (("estimator", ESTIMATORS), ("strategy", STRATEGIES)):
            if isinstance(value := getattr(self, name), str) and value not in choices:
                raise InputError(f"No {name} is called {value!r}. {suggestion(value, choices)}")
        if self.inputs is not None and self.shape:
            raise InputError("--shape sizes a made-up sample: leave it out when giving --inputs.")
        if self.accuracy is not None:
            check_wording(self.accuracy)
            if self.inputs is None:
                raise InputError("--accuracy cannot be judged on made-up data: pass real --inputs.")
            if self.strategy == "greedy":
                raise InputError("--strategy greedy weighs no costs: leave it or --accuracy out.")

    @property
    def pins(self) -> Mapping[str, str]:
        if self.pin is None or isinstance(self.pin, Mapping):
            return self.pin or {}
        pins: dict[str, str] = {}
        for text in [self.pin] if isinstance(self.pin, str) else self.pin:
            glob, _, backend = text.rpartition("=")
            if not (glob and backend):
                raise InputError(f"The pin {text!r} is not GLOB=BACKEND, such as 'Conv=tvm'.")
            if pins.setdefault(glob, backend) != backend:
                raise InputError(f"{glob} is pinned to both {pins[glob]} and {backend}: keep one.")
        return pins

    @property
    def libraries(self) -> Sequence[StrPath]:
        given = self.custom_ops or ()
        return [given] if isinstance(given, str | PathLike) else given

    def resolved_target(self) -> Target:
        target = read_target(Path(self.target)) if self.target else Target()
        target = replace(target, threads=self.threads or target.threads)
        names = self.backends
        if isinstance(names, str):
            names = [name.strip() for name in names.split(",") if name.strip()]
        chosen = with_backends(target, names)
        unfit = {name: self._misfit(backend) for name, backend in backends_of(chosen).items()}
        for name in filter(unfit.get, names or ()):
            raise InputError(f"The backend {name!r} {unfit[name]}.")
        if not any(unfit.values()):
            return chosen
        fit = [spec.name for spec in chosen.backends if not unfit[spec.name]]
        return with_backends(chosen, fit or [HOST])

    def _misfit(self, backend: Backend) -> str | None:
        remedy = "leave it out of --backends, or"
        if self.portable and not backend.is_portable:
            return f"does not run in stock ONNX Runtime: {remedy} leave out --portable"
        if self.accuracy is None and not is_exact(backend):
            return f"always lowers the precision: {remedy} pass --accuracy"
        return None


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads is {threads}, but must be from 1 to {_MOST_THREADS}.")
