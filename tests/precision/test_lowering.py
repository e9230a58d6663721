"""The whole search under a budget. Prices are made up, so that only accuracy is left to decide."""

import json
from dataclasses import replace

import numpy as np
import pytest

import collage
from collage.cli.main import main
from collage.cost import Seconds, Unknown
from collage.plan.machine import features
from collage.precision import lowering
from tests.kernels.test_rungs import RUNGS, rms_error
from tests.nets import Net, noise, on_host

pytestmark = [
    pytest.mark.skipif(len({rung for _, rung in RUNGS}) < 2, reason="needs two rungs"),
    pytest.mark.usefixtures("lasting_workers"),
]
WIDTH = 128


class ByRung:
    """The three layers as one product cost `joined` times as much as one of them."""

    def __init__(self, joined=4):
        self.factors = {"siblings": joined}

    def estimate(self, candidates):
        prices = {"": 4e-3, "int16": 2e-3, "int8": 1e-3}
        return {
            c: Seconds(
                8e-3 * len(c.region) if c.on_host else prices[c.rung] * self.factors.get(c.label, 1)
            )
            if c.rung in prices
            else Unknown("not in this test")
            for c in candidates
        }


def sample(seed):
    return {"x": noise(20 + seed % 7, WIDTH, seed=seed)}


def branches():
    """Three like layers, whose errors reach the output at very different weights."""
    net = Net()
    x = net.input("x", sample(0)["x"], ["rows", WIDTH])
    layers = [
        net.MatMul(x, noise(WIDTH, WIDTH, seed=seed) * np.float32(weight), out=name)
        for seed, (name, weight) in enumerate({"loud": 1, "soft": 0.1, "faint": 0.002}.items())
    ]
    return net.model(net.Concat(*layers, axis=1, out="y"))


MODEL = branches()
OPTIONS = {"inputs": [sample(i) for i in range(12)], "estimator": ByRung(), "backends": "tvm"}
UNSEEN = [sample(i) for i in range(100, 110)]


def rungs(plan):
    return {region.nodes[0]: region.rung for region in plan.regions if region.nodes != ("y",)}


def error_of(bundle):
    session = collage.load(bundle, strict=True)
    actual = np.concatenate([session.run(None, feeds)[0] for feeds in UNSEEN])
    return rms_error(actual, np.concatenate([on_host(MODEL, feeds)[0] for feeds in UNSEEN]))


def test_joined_layers_share_the_rung_that_the_loudest_can_afford(tmp_path):
    plan = collage.partition(MODEL, accuracy={"error": 0.004}, **OPTIONS | {"estimator": ByRung(1)})
    assert [(r.label, r.rung) for r in plan.regions if r.rung] == [("siblings", "int16")]
    collage.build(MODEL, plan).save(tmp_path)
    assert 1e-6 < error_of(tmp_path) < 0.004


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (0.05, ["int8", "int8", "int8"]),
        (0.004, ["int16", "int8", "int8"]),
        (4e-4, ["int16", "int16", "int8"]),
        (1e-6, ["", "", "int16"]),
    ],
)
def test_each_layer_gets_the_rung_that_it_can_afford(limit, expected, tmp_path):
    plan = collage.partition(MODEL, accuracy={"error": limit}, **OPTIONS)
    assert [rungs(plan)[name] for name in ("loud", "soft", "faint")] == expected
    [score] = plan.accuracy.scores
    assert score.value < score.bound <= limit

    plan.save(tmp_path / "plan.json")  # It carries all that the build needs.
    collage.build(MODEL, tmp_path / "plan.json").save(tmp_path / "bundle")
    assert error_of(tmp_path / "bundle") == pytest.approx(score.value, rel=0.15)


def test_without_a_budget_no_rung_is_offered():
    plan = collage.partition(MODEL, **OPTIONS)
    assert not plan.is_lowered and "accuracy" not in plan.to_json()


@pytest.mark.parametrize("accuracy", ["error=1e-12", "cosine=1"])
def test_a_budget_that_no_rung_meets_gives_the_exact_plan(accuracy):
    plan = collage.partition(MODEL, accuracy=accuracy, **OPTIONS)
    assert not plan.is_lowered and "No lower precision meets" in plan.notes[0]
    assert plan.accuracy.frontier[0].chosen and plan.accuracy.frontier[-1].lowered == 3


def test_a_plan_that_misses_on_the_held_out_samples_is_not_kept(monkeypatch, tmp_path):
    def hopeful(*arguments):
        return {candidate: share / 50 for candidate, share in true(*arguments).items()}

    true, said = lowering.damages, []
    monkeypatch.setattr(lowering, "damages", hopeful)
    plan = collage.partition(
        MODEL, accuracy="error=0.004", progress=said.append, cache=tmp_path, **OPTIONS
    )
    assert rungs(plan) == {"loud": "int16", "soft": "int8", "faint": "int8"}
    assert sum(message.startswith("Scoring") for message in said) > 1


def test_narrow_misses_in_a_row_do_not_use_up_the_tries(monkeypatch, tmp_path):
    def at_the_goal(search, damages, goal):
        goals.append(goal)
        return replace(true(search, damages, 1.0), damage=goal)

    true, goals = lowering.cheapest_within, []
    monkeypatch.setattr(lowering, "cheapest_within", at_the_goal)
    monkeypatch.setattr(lowering, "used_by", lambda _: 1.01 if goals[-1] > goals[0] / 50 else 0.5)
    plan = collage.partition(MODEL, accuracy="error=0.05", cache=tmp_path, **OPTIONS)
    assert set(rungs(plan).values()) == {"int8"}


@pytest.mark.parametrize("accuracy", ["cosine=0.99999", "kl=0.002", "top1=0.99"])
def test_the_other_metrics_keep_the_loud_layer_finer(accuracy):
    plan = collage.partition(MODEL, accuracy=accuracy, **OPTIONS)
    assert (rungs(plan)["loud"], rungs(plan)["faint"]) == ("int16", "int8")


def test_a_distance_of_the_users_own_sees_only_what_it_cares_for():
    def faint_part(outputs, reference):
        return rms_error(outputs[0][:, -WIDTH:], reference[0][:, -WIDTH:])

    plan = collage.partition(MODEL, accuracy=(faint_part, 0.002), **OPTIONS)
    assert rungs(plan) == {"loud": "int8", "soft": "int8", "faint": "int16"}


def test_a_bundle_is_raced_explained_and_judged_again_by_its_budget(tmp_path, capsys):
    options = OPTIONS | {"pin": {"MatMul": "tvm"}, "budget": 5}  # A pin needs no luck in the race.
    result = collage.optimize(MODEL, accuracy="error=0.004", **options)
    result.save(bundle := tmp_path / "bundle")
    assert result.comparison.error_rule == "budget" and 1e-4 < error_of(bundle) < 0.004

    assert main(["explain", str(bundle), "--html", str(tmp_path / "report.html")]) == 0
    text = capsys.readouterr().out
    assert "They keep to the accuracy budget on 6 held-out samples: error of 'y' is" in text
    assert "What other budgets would buy" in text and "this plan" in text and "damage" in text

    for name, feeds in (
        ("usual", UNSEEN[0]),
        ("spiky", {"x": np.eye(30, WIDTH, dtype="f") * 1e-3}),
    ):
        np.savez(tmp_path / name, **feeds)
        assert (
            main(["bench", str(bundle), "--inputs", f"{tmp_path / name}.npz", "--seconds=0"]) == 0
        )
        assert ("They miss" if name == "spiky" else "They keep to") in capsys.readouterr().out


def test_another_budget_calibrates_only_for_other_samples(tmp_path):
    def calibrates(accuracy, **options):
        said, options = [], OPTIONS | options
        plan = collage.partition(
            MODEL, accuracy=accuracy, progress=said.append, cache=tmp_path, **options
        )
        return any(line.startswith("Calibrating") for line in said), plan.calibration["faint"]

    first, again = calibrates("error=0.05"), calibrates("error=0.004")
    other = calibrates("error=0.05", inputs=[sample(i) for i in range(50, 62)])
    assert (first[0], again[0], other[0]) == (True, False, True)
    assert first[1] == again[1] != other[1]


def test_random_numbers_are_not_taken_for_damage():
    net = Net()
    y = net.MatMul(
        net.input("x", sample(0)["x"], ["rows", WIDTH]), noise(WIDTH, WIDTH), out="layer"
    )
    model = net.model(net.Mul(y, net.RandomNormalLike(y), out="y"))
    plan = collage.partition(model, accuracy="error=0.05", **OPTIONS)
    assert "int8" in rungs(plan).values()


def test_a_damaged_calibration_is_named(tmp_path):
    document = collage.partition(MODEL, accuracy="error=0.05", **OPTIONS).to_json()
    document["calibration"]["loud"] = "AAAA"
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(collage.InputError, match="calibration is damaged"):
        collage.build(MODEL, tmp_path / "plan.json")


@pytest.mark.skipif("avx512_bf16" not in features(), reason="OpenVINO has no bfloat16 here")
@pytest.mark.parametrize(("limit", "rung"), [(0.02, "bfloat16"), (1e-4, "")])
def test_openvinos_bfloat16_is_a_rung(limit, rung, tmp_path):
    class ForOpenVino:
        def estimate(self, candidates):
            return {c: Seconds(1 if c.on_host else 0.1 if c.rung else 0.2) for c in candidates}

    options = OPTIONS | {"estimator": ForOpenVino(), "backends": "openvino"}
    plan = collage.partition(MODEL, accuracy={"error": limit}, **options)
    assert [(region.backend, region.rung) for region in plan.regions] == [("openvino", rung)]
    collage.build(MODEL, plan).save(tmp_path / "bundle")
    assert (error_of(tmp_path / "bundle") > 1e-3) == bool(rung)


class ForOrtInt8:
    def estimate(self, candidates):
        return {c: Seconds(1 if c.on_host else 0.1) for c in candidates}


@pytest.mark.parametrize(("limit", "placed"), [(0.1, ("ort_int8", "dynamic_int8")), (1e-6, None)])
def test_onnx_runtimes_dynamic_quantiser_is_a_rung(limit, placed, tmp_path, capfd):
    options = OPTIONS | {"estimator": ForOrtInt8(), "backends": "ort_int8"}
    plan = collage.partition(MODEL, accuracy={"error": limit}, **options)
    assert {(region.backend, region.rung) for region in plan.regions} == {placed or ("ort", "")}
    collage.build(MODEL, plan).save(tmp_path / "bundle")
    assert (2e-3 < error_of(tmp_path / "bundle") < limit) == bool(placed)
    assert capfd.readouterr() == ("", "")
    if placed:
        with pytest.warns(RuntimeWarning, match="NaN"):
            (y,) = collage.load(tmp_path / "bundle").run(None, {"x": sample(0)["x"] * np.nan})
        assert np.isnan(y).all()


def test_a_backend_that_always_rounds_needs_a_budget():
    with pytest.raises(collage.InputError, match=r"'ort_int8' always lowers.*pass --accuracy"):
        collage.partition(MODEL, backends="ort_int8", estimator="mock")
    plan = collage.partition(MODEL, estimator="mock")
    assert "ort_int8" not in [spec.name for spec in plan.target.backends]
