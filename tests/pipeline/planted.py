"""Faults in the real kernel backends, which show that a test of those backends can fail."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import entry_points

import numpy as np
import pytest

from collage.backends.dnnl.backend import Dnnl
from collage.backends.tvm import Tvm
from collage.kernels.abi import Kernel
from collage.kernels.family import Constant
from collage.plan.target import BackendSpec, Target

_CLASSES = {"tvm": Tvm, "dnnl": Dnnl}
# A family that is added gets a planted fault too, and then needs a case that reaches it.
FAMILIES = [
    (name, label)
    for name, kind in _CLASSES.items()
    for label in kind(BackendSpec(name), Target()).families()
]


@dataclass(frozen=True)
class Spoiled:
    """A kernel with a fault of one of three kinds."""

    kernel: Kernel
    fault: str
    first: str  # the name of its first input
    sizes: tuple[int, ...]  # of that input in the sample

    def emit(self, b):
        from collage.kernels.codegen.indices import equal
        from collage.kernels.codegen.tir import tirx

        if self.fault == "does not compile":
            raise NotImplementedError("planted")
        if self.fault == "declines":
            b.require(*map(equal, b.shape(self.first, len(self.sizes)), self.sizes))
        self.kernel.emit(b)
        if self.fault == "wrong":
            output = b.tensor("output")
            output[0] = tirx.const(7, output.dtype)


class _Planted:
    next_plant = None

    def __init__(self, spec, target):
        super().__init__(spec, target)
        self.label, self.fault = self.next_plant  # Only an instance's attributes reach the workers.

    def identity(self):
        return super().identity(), self.label, self.fault

    def call(self, candidate):
        call = super().call(candidate)
        return self.spoiled(call, candidate.region) if candidate.label == self.label else call


class PlantedTvm(_Planted, Tvm):
    def spoiled(self, call, region):
        name, first = next(iter(call.inputs.items()))
        sizes = tuple(first.observed[0]) if self.fault == "declines" else ()
        return replace(call, kernel=Spoiled(call.kernel, self.fault, name, sizes))


class PlantedDnnl(_Planted, Dnnl):
    def spoiled(self, call, region):
        weights = Constant(lambda: call.inputs["weights"].array() * np.float32(1.02))
        return replace(call, inputs={**call.inputs, "weights": weights})


@contextmanager
def planted(backend, label, fault="wrong"):
    """Within this block, the backend's kernels of one family have the fault."""
    (entry,) = entry_points(group="collage.backends", name=backend)
    kind = {"tvm": PlantedTvm, "dnnl": PlantedDnnl}[backend]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "next_plant", (label, fault))
        patch.setattr(f"{entry.module}.{entry.attr}", kind)
        yield
