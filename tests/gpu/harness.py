"""Runs small models wholly on the GPU, real or emulated, with no host to answer in its place."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from collage.backends.backend import rungs_of
from collage.backends.registry import backends_of, with_backends
from collage.bundle.gpu_step import write_gpu_step
from collage.confirm.accuracy import worst_error
from collage.graph.order import run_order
from collage.plan.target import Target
from collage.rules import Offer
from collage.search.greedy import greedy_cover
from collage.search.offers import Offers
from tests.nets import graph_of, on_host

# Of the largest difference over the largest result. A rung must also err more than this floor.
LIMITS = {"": 3e-5, "tf32": 2e-3, "fp16": 3e-3, "bf16": 3e-2}
_ROUNDED = 3e-5


def backends(*names):
    found = backends_of(with_backends(Target(), names))
    for name in names:
        if reason := found[name].unavailable():
            pytest.skip(f"{name}: {reason}")
    if "cutlass" in names and is_emulated():
        pytest.skip("The emulator has no CUTLASS.")
    return found


def is_emulated():
    from collage.runtime.gpu.device import this_device

    return this_device().name == "emulated GPU"


def cover_on(graph, found):
    cover = greedy_cover(Offers(graph, found, {}))
    assert [str(candidate) for candidate in cover if candidate.on_host] == []
    return [cover[i] for i in run_order([candidate.region for candidate in cover])]


def variants_of(candidate, found, rung):
    backend, offer = found[candidate.backend], Offer(candidate.region, candidate.label)
    lowered = [own for own in rungs_of(backend, offer) if dict(own)["rung"] == rung]
    return lowered or backend.variants(offer)


def loaded(cover, found, folder):
    """A function from feeds to the outputs by name."""
    from collage.runtime.gpu.engine import Engine

    path = Path(tempfile.mkdtemp(dir=folder), "step.gpu")
    step = write_gpu_step(cover, found, {}, path)
    engine = Engine(path, 1)
    return lambda feeds: dict(
        zip(step.outputs, engine([feeds[n] for n in step.inputs]), strict=True)
    )


def check(net, outputs, backend="nvrtc", *, rung="", labels=None, knobs=None):
    """With each variant, or on the emulator with the first and the last. Gives the cover.

    `labels` are those that the backend's regions must have, and `knobs` replace their variants.
    """
    outputs = [outputs] if isinstance(outputs, str) else outputs
    model, found = net.model(*outputs), backends(backend, "nvrtc")
    expected = on_host(model, net.feeds)
    with tempfile.TemporaryDirectory() as folder:
        cover = cover_on(graph_of(model, net.feeds, Path(folder)), found)
        own = sorted(candidate.label for candidate in cover if candidate.backend == backend)
        assert own == sorted(labels) if labels else own
        variants = [variants_of(candidate, found, rung) for candidate in cover]
        if knobs:
            variants = [[tuple(sorted((dict(each[0]) | knobs).items()))] for each in variants]
        ranks = range(max(map(len, variants)))
        for rank in {ranks[0], ranks[-1]} if is_emulated() else ranks:
            chosen = [
                replace(c, variant=v[rank % len(v)]) for c, v in zip(cover, variants, strict=True)
            ]
            assert rung in {candidate.rung for candidate in chosen}
            results = loaded(chosen, found, folder)(net.feeds)
            error = worst_error([results[name] for name in outputs], expected)
            assert error <= LIMITS[rung], [candidate.variant for candidate in chosen]
            assert rung in ("", "tf32") or error > _ROUNDED
    return cover


def weights(*shape, seed=1):
    """They keep the size of the activations."""
    depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / np.sqrt(depth)
    return values.astype(np.float32)


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
