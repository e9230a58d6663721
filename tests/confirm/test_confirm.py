import numpy as np
import pytest

import collage
from collage.confirm.race import TWIN, Times
from collage.confirm.racing import Racing
from collage.cost import Seconds
from tests.nets import Net, noise
from tests.precision.test_lowering import MODEL, OPTIONS


@pytest.mark.parametrize("backend", ["tvm", "openvino"])
def test_random_ops_are_fixed_for_the_checks_and_live_in_the_bundle(backend, tmp_path):
    net = Net()
    x = net.input("x", noise(4, 512))
    model = net.model(net.Tanh(net.Mul(net.RandomNormalLike(net.Add(x, noise(512))), x)))
    options = {"strategy": "greedy", "estimator": "mock", "budget": 1}
    result = collage.optimize(model, inputs=net.feeds, backends=[backend], **options)
    assert backend in result.shares and result.comparison.bundle.error < 1e-5
    result.save(tmp_path)
    session = collage.load(tmp_path)
    assert not np.array_equal(session.run(None, net.feeds), session.run(None, net.feeds))
    assert not any(b"seed" in path.read_bytes() for path in tmp_path.glob("*.onnx"))


def test_only_a_clear_win_is_remembered(monkeypatch, tmp_path):
    net = Net()
    model = net.model(net.Sin(net.input("x", noise(4, 512))))
    races = []

    def race(racing, seconds, decides):
        races.append({"ort": [1.0] * 7, TWIN: [1.0] * 7, "plan 1": [0.5 if races else 2.0] * 7})
        return Times(races[-1])

    monkeypatch.setattr(Racing, "run", race)
    options = {"inputs": net.feeds, "backends": "tvm", "cache": tmp_path, "strategy": "greedy"}
    lost, won, again = (collage.optimize(model, estimator="mock", **options) for _ in range(3))
    assert [result.comparison.speedup.value for result in (lost, won, again)] == [0.5, 2, 2]
    assert len(races) == 2 and again.comparison == won.comparison
    assert "from the cache" in again.notes[-1]


def raced_at(paces, monkeypatch):
    """Those that race take these seconds, and the others 1."""

    def race(racing, seconds, among=(), decides=False):
        return Times({name: [paces.get(name, 1.0)] * 7 for name in (TWIN, *racing._judge.admitted)})

    monkeypatch.setattr(Racing, "run", race)


def optimized(backend, mock_cost, folder):
    net = Net()
    model = net.model(net.Tanh(net.input("x", noise(4, 512))))
    (folder / "t.toml").write_text(f'[[backend]]\nname = "{backend}"\nmock_cost = {mock_cost}')
    options = {"target": folder / "t.toml", "estimator": "mock", "cache": folder}
    return collage.optimize(model, inputs=net.feeds, **options)


def test_an_engine_that_wins_the_race_is_shipped_whatever_its_price_was(monkeypatch, tmp_path):
    raced_at({"openvino": 0.6, "plan 1": 0.6}, monkeypatch)
    result = optimized("openvino", 1000, tmp_path)
    assert set(result.shares) == {"openvino"}
    assert "No mix was faster than openvino: the bundle is openvino alone." in result.notes


@pytest.mark.parametrize(("seconds", "is_raced"), [(0.25, False), (0.45, True)])
def test_under_another_budget_only_a_close_engine_races_again(
    seconds, is_raced, monkeypatch, tmp_path
):
    def lowered(limit, paces):
        raced_at(paces, monkeypatch)
        options = OPTIONS | {"estimator": KernelsFirst(), "backends": "tvm,openvino"}
        return collage.optimize(MODEL, accuracy={"error": limit}, cache=tmp_path, **options)

    class KernelsFirst:
        def estimate(self, candidates):
            return {c: Seconds(9 if c.backend != "tvm" else 1 if c.rung else 2) for c in candidates}

    assert lowered(0.05, {"openvino": 0.5, "plan 1": 0.2}).comparison.speedup.value == 2.5
    result = lowered(1e-3, {"openvino": 0.8, "plan 1": seconds})
    assert result.comparison.rival == "openvino"
    assert result.comparison.speedup.value == pytest.approx((0.8 if is_raced else 0.5) / seconds)
    assert any("engines' figures are from the cache" in n for n in result.notes) != is_raced


def test_a_mix_that_lost_is_given_with_its_time(monkeypatch, tmp_path):
    raced_at({"plan 1": 1.25}, monkeypatch)
    result = optimized("tvm", 0.1, tmp_path)
    assert [mix.seconds for mix in result.comparison.mixes] == [1.25]
    assert any("ort alone. The best ran at 0.80x its speed" in note for note in result.notes)


def test_a_search_that_the_budget_cut_short_says_so(tmp_path):
    net = Net()
    model = net.model(net.Tanh(net.input("x", noise(64, 512))))
    result = collage.optimize(model, inputs=net.feeds, backends="tvm", budget=1e-3, cache=tmp_path)
    [note] = result.notes
    assert "not measured, so the bundle is ort alone: run this again with --budget 300" in note
