import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from collage.backends import EngineBackend
from collage.backends.registry import with_backends
from collage.cost import Candidate, Invalid, Seconds, Unknown
from collage.cost.measured import MeasuredEstimator
from collage.cost.playoff import finalists
from collage.cost.profile import _optimized, _Profiled
from collage.cost.runner import open_runner
from collage.cost.timing import Ratio
from collage.cost.trials import _next_trial
from collage.graph.region import Region
from collage.plan.target import Target
from tests.nets import Net, graph_of, noise


def chain_of(ops, folder):
    net = Net()
    value = net.input("x", noise(64, 512))
    for op in ops:
        value = getattr(net, op)(value)
    return graph_of(net.model(value), net.feeds, folder), net.feeds


def on_tvm(graph, index, variant=()):
    return Candidate(Region.of(graph, [index]), "tvm", "chain", variant)


@contextmanager
def estimator_for(graph, feeds, budget):
    target, deadline = with_backends(Target(threads=1), ["tvm"]), time.monotonic() + budget
    with open_runner(target, graph.folder, graph.folder, None, deadline) as runner:
        yield MeasuredEstimator(graph, [feeds], runner)


def costs_with(trial, kernels, feeds, host_seconds):
    """What the estimator makes of a made-up trial. The kernels' knob `rank` orders them."""
    with estimator_for(kernels[0].region.graph, feeds, budget=600) as estimator:
        estimator._trials.host_seconds, estimator._trials._trial = host_seconds, trial
        estimator._rank = lambda candidate: dict(candidate.variant)["rank"]
        return dict(estimator.estimate(kernels))


def test_a_repeated_layer_tries_its_variants_in_one_trial(tmp_path):
    graph, _ = chain_of(["Sin"] * 4, tmp_path)
    pending = [[on_tvm(graph, i, (("knob", knob),)) for i in range(4)] for knob in range(5)]
    trial, later = _next_trial(pending)
    assert sorted(c.region.first for _, placed in trial for c in placed) == [0, 1, 2, 3]
    assert [instances for instances, _ in trial] == pending[:4] and later == pending[4:]


def test_one_backends_kernels_do_not_keep_anothers_from_being_measured(tmp_path, monkeypatch):
    graph, feeds = chain_of(["Sin", "Relu"], tmp_path)
    whole, part = Region.whole(graph), Region.of(graph, [0])
    slow = [Candidate(region, "slow") for region in (whole, part)]
    fast = [Candidate(part, "fast", variant=(("rank", rank),)) for rank in range(2)]

    def trial(entries):
        return [(c, Seconds(9.0 if c in slow else 0.5)) for each, _ in entries for c in each]

    with estimator_for(graph, feeds, budget=600) as estimator:
        estimator._runner.backends.update(dict.fromkeys(("slow", "fast"), Mock(identity=str)))
        estimator._trials.host_seconds = [1.0, 0.1]
        monkeypatch.setattr(estimator, "_rank", lambda c: dict(c.variant).get("rank", 0))
        monkeypatch.setattr(estimator._trials, "_trial", trial)
        costs = dict(estimator.estimate([*slow, *fast]))
    assert [costs[candidate] for candidate in fast] == [Seconds(0.5)] * 2


@pytest.mark.parametrize(("first_price", "is_tried"), [(0.05, True), (0.95, False)])
def test_a_light_layer_counts_for_more_once_the_rest_is_fast(first_price, is_tried, tmp_path):
    graph, feeds = chain_of(["Sin", "Cos"], tmp_path)
    heavy, light = (on_tvm(graph, index, (("rank", 0),)) for index in (0, 1))

    def trial(entries):
        return [(c, Seconds(first_price * (c == heavy))) for each, _ in entries for c in each]

    costs = costs_with(trial, [heavy, light], feeds, [1.0, 0.0009])
    assert isinstance(costs[light], Seconds) == is_tried


def test_an_algorithm_that_is_far_behind_gets_no_further_variant(tmp_path):
    graph, feeds = chain_of(["Sin"], tmp_path)
    prices = {"direct": 0.5, "close": 0.54, "far": 0.9}
    names = ["direct", "close", "far", "close", "far"]
    kernels = [on_tvm(graph, 0, (("algorithm", x), ("rank", i))) for i, x in enumerate(names)]

    def trial(entries):
        return [(c, Seconds(prices[c.variant[0][1]])) for each, _ in entries for c in each]

    costs = costs_with(trial, kernels, feeds, [1.0])
    assert [type(costs[kernel]) for kernel in kernels] == [*[Seconds] * 4, Unknown]


@pytest.mark.parametrize(
    ("prices", "again"),
    [
        ([[0.5], [0.53], [0.8]], [0, 1]),
        ([[0.5, 0.51], [0.53], [0.8]], [1]),
        ([[0.3, 0.7], [0.53, 0.54], []], [0]),
        ([[1.05], [1.5], [2.0]], [0]),
    ],
)
def test_prices_that_luck_may_have_ordered_are_measured_again(prices, again, tmp_path):
    graph, _ = chain_of(["Sin"], tmp_path)
    kernels = [[on_tvm(graph, 0, (("knob", knob),))] for knob in range(3)]
    by_key = {kernel.key: own for (kernel,), own in zip(kernels, prices, strict=True)}
    assert finalists(kernels, by_key, lambda _: 1.0) == [kernels[i] for i in again]


@pytest.mark.parametrize(("ratios", "price"), [([0.5, 1.25], 1.25), ([1.5], 1.5)])
def test_an_engines_gain_must_show_twice(ratios, price, tmp_path, monkeypatch):
    graph, feeds = chain_of(["Sin"], tmp_path)
    found = [Ratio(ratio, ratio, ratio) for ratio in ratios]
    with estimator_for(graph, feeds, budget=600) as estimator:
        estimator._trials.host_seconds = [1.0]
        monkeypatch.setattr(estimator._trials, "_timed", lambda job: found.pop(0))
        cost = estimator._trials.engine(Candidate(Region.whole(graph), "engine"), to_beat=1.0)
    assert cost.value == price and not found


@pytest.mark.expects_fault("^Cos ")
def test_a_kernel_that_fails_in_a_trial_spoils_no_other(tmp_path):
    graph, feeds = chain_of(["Sin", "Cos", "Sin"], tmp_path)
    candidates = [on_tvm(graph, index) for index in range(3)]
    with estimator_for(graph, feeds, budget=600) as estimator:
        backend = estimator._runner.backends["tvm"]
        symbol = backend.symbol(backend.call(candidates[1]).code)
        estimator._runner.cache.put("object", symbol, "spoilt", b"not an object file")
        costs = dict(estimator.estimate(candidates))
    assert [type(costs[candidate]) for candidate in candidates] == [Seconds, Invalid, Seconds]
    assert costs[candidates[0]] == costs[candidates[2]]


@pytest.mark.parametrize(
    ("dims", "is_charged"), [([64, 512], False), (["n", 512], False), (["n", "length"], True)]
)
def test_code_for_new_shapes_is_charged_where_sizes_are_open(dims, is_charged, tmp_path):
    net = Net()
    y = net.Sin(net.input("x", noise(64, 512), dims))
    graph = graph_of(net.model(y), net.feeds, tmp_path)
    with estimator_for(graph, net.feeds, budget=600) as estimator:
        estimator._runner.backends["tvm"].new_shape_seconds = 1000.0
        (cost,) = dict(estimator.estimate([on_tvm(graph, 0)])).values()
    assert (cost.value > 1000) == is_charged


def test_past_the_budget_a_cost_is_unknown_and_not_settled(tmp_path):
    graph, feeds = chain_of(["Sin"], tmp_path)
    with estimator_for(graph, feeds, budget=0) as estimator:
        [(_, cost)] = estimator.estimate([on_tvm(graph, 0)])
    assert isinstance(cost, Unknown) and "budget" in cost.reason and not cost.settled


def test_the_hosts_fused_and_blocked_nodes_are_traced_to_their_own(tmp_path):
    net = Net()
    value = net.input("x", noise(1, 16, 8, 8))
    for seed in range(3):
        value = net.Relu(net.Conv(value, noise(16, 16, 3, 3, seed=seed), pads=[1] * 4))
    graph = graph_of(net.model(value), net.feeds, tmp_path)
    profiled = _Profiled(_optimized(graph), 1, None)
    for _ in range(2):
        profiled.session.run(None, net.feeds)
    groups = profiled.finish(graph, [], [net.feeds]).groups
    assert {tuple(sorted(group)) for group in groups} == {(0, 1), (2, 3), (4, 5)}


def test_a_kind_that_keeps_losing_is_spared_on_light_layers_of_the_next_model(tmp_path):
    def measured(ops, host_seconds):
        graph, feeds = chain_of(ops.split(), tmp_path)
        kinds = [
            (("algorithm", name), ("rank", rank)) for rank, name in enumerate(("good", "poor"))
        ]
        kernels = [on_tvm(graph, i, kind) for i in range(len(host_seconds)) for kind in kinds]

        def trial(entries):
            ratios = ((c, 0.5 if c.variant == kinds[0] else 0.6) for own, _ in entries for c in own)
            return [(c, Seconds(ratio * host_seconds[c.region.first])) for c, ratio in ratios]

        costs = costs_with(trial, kernels, feeds, host_seconds)
        return [isinstance(costs[kernel], Seconds) for kernel in kernels[1::2]]

    assert measured("Exp Log", [0.95, 0.05]) == [True, True]
    assert all(measured("Sin Cos Tanh Erf Abs Neg Relu Sigmoid", [1.0] * 8))
    assert measured("Floor Ceil", [0.95, 0.05]) == [True, False]


@pytest.mark.parametrize("is_best", [True, False])
def test_a_kind_that_wins_on_a_heavy_layer_jumps_the_queue_on_light_ones(is_best, tmp_path):
    graph, feeds = chain_of(["Sin", "Cos", "Tanh", "Erf", "Abs", "Neg", "Relu"], tmp_path)
    host_seconds, names = [0.94, *[0.01] * 6], ("first", "second", "third", "late")
    ratios = dict.fromkeys(names, 0.6) | {"late": 0.5 if is_best else 0.7}
    kinds = [(("algorithm", name), ("rank", rank)) for rank, name in enumerate(names)]
    kernels = [on_tvm(graph, i, kind) for i in range(len(host_seconds)) for kind in kinds]

    def trial(entries):
        placed = (c for own, _ in entries for c in own)
        return [
            (c, Seconds(ratios[c.variant[0][1]] * host_seconds[c.region.first])) for c in placed
        ]

    costs = costs_with(trial, kernels, feeds, host_seconds)
    assert [isinstance(costs[c], Seconds) for c in kernels[3::4]] == [True, *[is_best] * 6]


@pytest.mark.parametrize("has_rival", [True, False])
def test_a_layer_is_tuned_alone_too_where_another_may_take_their_sum(has_rival, tmp_path):
    net = Net()
    x = net.input("x", noise(8, 16))
    model = net.model(net.Add(net.MatMul(x, noise(16, 16)), net.MatMul(net.Relu(x), noise(16, 16))))
    graph = graph_of(model, net.feeds, tmp_path)
    own, other, add = (node.index for node in graph.nodes if node.op != "Relu")
    regions = [[own], [own, add], *[[other, add]] * has_rival]
    kernels = [
        Candidate(Region.of(graph, indices), "tvm", "product", (("rank", rank),))
        for indices in regions
        for rank in range(2)
    ]

    def trial(entries):
        return [(c, Seconds(0.5)) for each, _ in entries for c in each]

    costs = costs_with(trial, kernels, net.feeds, [1.0] * len(graph.nodes))
    assert [isinstance(costs[c], Seconds) for c in kernels[:4]] == [True, has_rival, True, True]


@pytest.mark.parametrize(
    ("kernel_price", "untried", "is_measured"),
    [(0.5, 0.01, False), (0.95, 0.01, True), (0.5, 0.3, True)],
)
def test_an_engine_is_left_to_the_race_where_kernels_are_far_ahead(
    kernel_price, untried, is_measured, tmp_path, monkeypatch
):
    graph, feeds = chain_of(["Sin", "Cos"], tmp_path)
    engine = Candidate(Region.whole(graph), "engine")
    with estimator_for(graph, feeds, budget=600) as estimator:
        estimator._runner.backends["engine"] = Mock(EngineBackend, is_device=False)
        estimator._trials.host_seconds = [1.0, untried]
        priced = [(on_tvm(graph, 0), Seconds(kernel_price))]
        monkeypatch.setattr(estimator._trials, "_trial", lambda entries: priced)
        monkeypatch.setattr(estimator._trials, "engine", lambda *_: Seconds(1.0))
        costs = dict(estimator.estimate([on_tvm(graph, 0), engine]))
    assert isinstance(costs[engine], Seconds) == is_measured
