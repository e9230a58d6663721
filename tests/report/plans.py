"""Plans to explain, searched under the mock estimator."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import collage
from collage.confirm.comparison import Comparison, Entry
from collage.cost.timing import Ratio
from tests.nets import Net, noise
from tests.search.tiny import model_of, target_text

MIXED = "a=Relu(x) b=Relu(a) c=Tanh(b) d=Abs(c) e=Neg(d)"
# `fast` takes a and b for 1.9, `slow` takes c for 2, and the host takes d and e for 10 each.
TABLES = (
    {"name": "fast", "ops": ["Relu"], "mock_cost": 1},
    {"name": "slow", "ops": ["Relu", "Tanh"], "mock_cost": 2},
    {"name": "picky", "ops": ["Abs"], "needs_multiply_accumulate": True},
    {"name": "ort", "mock_cost": 10},
)
RACE = Comparison(
    [
        Entry("ort", 0.05, 0.0, speedup=Ratio(1.25, 1.2, 1.3)),
        Entry("slow", 0.08, 1e-6, speedup=Ratio(2.0, 1.9, 2.2)),
        Entry("picky", problem="it fails: no such op"),
    ],
    Entry("bundle", 0.04, 2e-6),
    "ort",
    Ratio(1.25, 1.2, 1.3),
    Ratio(1.0, 0.99, 1.01),
    21,
    1e-3,
    "tolerance",
)


def plan_for(model=MIXED, tables=TABLES, **options):
    model = model_of(model)[0] if isinstance(model, str) else model
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "target.toml")
        target.write_text(target_text(*tables))
        return collage.partition(model, target=target, **{"estimator": "mock"} | options)


def raced(plan, race=RACE):
    return replace(plan, race=asdict(race))


def unpriced(plan, *backends):
    regions = (replace(r, cost=None) if r.backend in backends else r for r in plan.regions)
    return replace(plan, regions=tuple(regions), estimated_cost=None)


def against_host(value, low, high, **fields):
    """A race of a bundle against the host alone, whose times give 1.25x."""
    speedup = Ratio(value, low, high)
    engines = [replace(RACE.engines[0], speedup=speedup)]
    return replace(RACE, engines=engines, speedup=speedup, **fields)


def as_released(plan):
    """The document with only the keys that the first release wrote."""
    return {k: v for k, v in plan.to_json().items() if k not in ("race", "notes", "survey")}


def layers(count):
    """A stem, then equal layers of five nodes."""
    net = Net()
    x = net.Exp(net.input("x", noise(4)), out="stem")
    for layer in range(count):
        inner = x
        for op in ("Relu", "Tanh", "Abs", "Neg"):
            inner = getattr(net, op)(inner, out=f"/layer{layer}/{op}")
        x = net.Add(x, inner, out=f"/layer{layer}/Add")
    return net.model(x)
