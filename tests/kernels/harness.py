"""Runs a model as one kernel inside the real host, and gives an independent reference."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from collage.backends.backend import rungs_of
from collage.backends.tvm import Tvm
from collage.bundle.steps import Toolchain, write_steps
from collage.confirm.accuracy import error
from collage.graph.region import Region
from collage.kernels.codegen.gemm import table
from collage.kernels.codegen.gemm.units import VectorUnit
from collage.plan.candidate import Candidate
from collage.plan.machine import ISAS, can_run, this_isa
from collage.plan.target import BackendSpec, Target
from collage.precision.budget import budget_for
from collage.precision.calibration import calibrate
from collage.rules import Offer
from collage.runtime.steps import load_steps
from tests.nets import graph_of

# How many variants there are depends on the layer and the CPU, so one is drawn once that is known.
ANY_VARIANT = st.data()


def backend_for(isa=None):
    target = Target(threads=2, isa=isa or Target().isa)
    return Tvm(BackendSpec("tvm"), target)


def offered(model, feeds, label, folder, backend, rung=""):
    """The variants of the kernel that takes the whole model: the exact ones, or a rung's."""
    graph = graph_of(model, feeds, folder)
    if rung:
        budget = budget_for("error=1", graph)
        graph = replace(
            graph, calibration=calibrate(graph, range(len(graph.nodes)), [feeds], budget, 1)
        )
    offer = Offer(Region.whole(graph), label)
    assert offer in backend.rule().offers(offer.region)
    assert (reason := backend.check(offer)) is None, reason
    variants = rungs_of(backend, offer) if rung else backend.variants(offer)
    candidates = (Candidate(offer.region, "tvm", label, variant) for variant in variants)
    return [candidate for candidate in candidates if candidate.rung.partition(" ")[0] == rung]


def refusal(model, feeds, label, folder):
    """Why a family does not take the whole model. None if it does."""
    return backend_for().check(Offer(Region.whole(graph_of(model, feeds, folder)), label))


@contextmanager
def kernel(model, feeds, label, variant=0, isa=None, rung="", **knobs):
    """A function from feeds to the output. A declined call raises: nothing falls back here.

    `variant` counts among those that have the given knobs, or is what `ANY_VARIANT` gives. For a
    model with several outputs, the function gives a list.
    """
    backend = backend_for(isa)
    with _without_foreign_blocks(backend.target.isa), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        candidates = offered(model, feeds, label, folder, backend, rung)
        # A test's tolerance is that of the micro-kernel which it names, and else float32's.
        coarser = {("micro_kernel", "split_bfloat16"), ("micro_kernel", "float24")}
        candidates = [c for c in candidates if coarser.isdisjoint(c.variant)]
        candidates = [c for c in candidates if _can_become(dict(c.variant), knobs)]
        indices = range(len(candidates))
        index = variant if isinstance(variant, int) else variant.draw(st.sampled_from(indices))
        assert index in indices, f"Only {len(indices)} variants are offered."
        chosen = candidates[index]
        chosen = Candidate(
            chosen.region, "tvm", label, tuple((dict(chosen.variant) | knobs).items())
        )
        # Narrower vectors run here too, so the library is linked for this machine.
        linker = _Linker(BackendSpec("tvm"), backend.target)
        toolchain = Toolchain({"tvm": linker}, objects_of(chosen, backend))
        steps = write_steps(chosen.region.graph, [chosen], toolchain, folder)
        assert steps[0].library
        run = load_steps(folder, steps, steps[0].outputs, threads=2)
        yield run if steps[0].outputs[1:] else lambda inputs: run(inputs)[0]


def _can_become(variant, knobs):
    """Some algorithms take another's knobs. Another micro-kernel takes float32's."""
    algorithms = {variant.get("algorithm"), knobs.get("algorithm", variant.get("algorithm"))}
    kinds = {"packed", "strassen", "widened", "widened_pairs"}, {"winograd", "lines"}
    is_alike = len(algorithms) == 1 or any(algorithms <= kind for kind in kinds)
    return is_alike and knobs.keys() <= variant.keys()


_compiled = {}  # Most tests need the same few packers.


def objects_of(candidate, backend):
    codes = {backend.symbol(code): code for code in backend.call(candidate).codes}
    keys = {symbol: (symbol, backend.target.instructions) for symbol in codes}
    for symbol, code in codes.items():
        if keys[symbol] not in _compiled:
            _compiled[keys[symbol]] = backend.compile(code)
    return {symbol: _compiled[key] for symbol, key in keys.items()}


def _without_foreign_blocks(isa):
    """The host's blocks are as wide as this CPU has them, so others get Collage's own."""
    fits = ISAS[isa].block == this_isa().block
    return patch.dict(ISAS, {} if fits else {isa: replace(ISAS[isa], block=0)})


class _Linker(Tvm):
    def link(self, *arguments):
        return backend_for().link(*arguments)


def emulated(isa, monkeypatch):
    """The name of a target with another's widths and tiles, in this CPU's instructions."""
    wanted = {name: getattr(ISAS[isa], name) for name in ("lanes", "registers", "has_dot")}
    name = f"emulated {isa}"
    monkeypatch.setitem(ISAS, name, replace(this_isa(), name=name, block=0, **wanted))
    # Its bytes have the other's sign and weights, and are multiplied in the plain form.
    rows = [row for row in table.TABLE if isa in row.isas and row.weights == "int8x4"]
    rows = [row for row in rows if type(row.unit) is VectorUnit]
    plain = [replace(row, isas=(name,), unit=VectorUnit(table.plain_dot)) for row in rows]
    monkeypatch.setattr(table, "TABLE", [*plain, *table.TABLE])
    return name


def runnable_isas():
    """Without AMX, whose vector code is that of avx512vnni. `test_amx.py` has its own."""
    return [n for n, isa in ISAS.items() if isa.architecture and can_run(isa) and n != "amx"]


def reference(model, feeds, output=0):
    """ONNX's NumPy evaluator, in float64."""

    def widened(array):
        return array.astype(np.float64) if array.dtype == np.float32 else array

    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    for tensor in wide.graph.initializer:
        array = widened(onnx.numpy_helper.to_array(tensor))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    with np.errstate(all="ignore"):
        result = ReferenceEvaluator(wide).run(None, {k: widened(v) for k, v in feeds.items()})[
            output
        ]
        return np.asarray(result).astype(np.float32)


def unaligned(array):
    """A copy that starts one element past a cache line."""
    size = array.itemsize
    raw = np.empty(array.nbytes + 64 + size, np.uint8)
    start = -raw.ctypes.data % 64 + size
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_agrees(run, cases, tolerance):
    """Each (feeds, expected), from unaligned arrays, and from several threads at once."""

    def error_of(case):
        feeds, expected = case
        return error(run({name: unaligned(array) for name, array in feeds.items()}), expected)

    with ThreadPoolExecutor(3) as threads:
        assert max(threads.map(error_of, list(cases) * 3)) <= tolerance
