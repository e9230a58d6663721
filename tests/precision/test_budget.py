"""How a budget is written, and which outputs, nodes and samples it then applies to."""

import threading

import numpy as np
import pytest

import collage
from collage.cli.main import main
from collage.plan.target import Target
from collage.precision.budget import budget_for
from collage.precision.calibration import lowerable
from collage.precision.samples import distinct, split, timed
from tests.nets import Net, graph_of, noise


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    net = Net()
    trunk = net.Relu(net.input("x", noise(3, 8)), out="trunk")
    outputs = [
        net.MatMul(trunk, noise(8, n), out=name) for name, n in (("a:logits", 5), ("score", 1))
    ]
    model = net.model(*outputs, net.ArgMax(net.Neg("x", out="apart"), out="label"))
    return model, graph_of(model, net.feeds, tmp_path_factory.mktemp("heads"))


def samples(count):
    return [{"x": noise(3, 8, seed=seed)} for seed in range(count)]


@pytest.mark.parametrize(
    ("wanted", "rules"),
    [
        ("error=0.01", [("a:logits", "error", 0.01), ("score", "error", 0.01)]),
        (["error=1e-3", "a:logits:kl=.1"], [("a:logits", "kl", 0.1), ("score", "error", 1e-3)]),
        ({"a*:top1": 0.9, "*logits:kl": 1}, [("a:logits", "top1", 0.9), ("a:logits", "kl", 1)]),
    ],
)
def test_a_rule_with_a_glob_replaces_those_without(heads, wanted, rules):
    assert [(r.output, r.metric, r.limit) for r in budget_for(wanted, heads[1]).rules] == rules


@pytest.mark.parametrize(
    ("wanted", "count", "message"),
    [
        ("cosin=0.9", 8, "No metric is called 'cosin'.*cosine"),
        ("cosine", 8, r"not \[GLOB:\]METRIC=VALUE"),
        ({}, 8, r"not \[GLOB:\]METRIC=VALUE"),
        (0.99, 8, r"not \[GLOB:\]METRIC=VALUE"),
        ("cosine=99.9", 8, "from 0 to 1"),
        ("error=0,01", 8, "from 0 up"),
        ({"kl": np.nan}, 8, "from 0 up"),
        (["kl=1", "kl=2"], 8, "two values"),
        ("scor:error=1", 8, "names no output: 'scor'.*score"),
        ("label:error=1", 8, "no sense for the output 'label'"),
        ("cosine=0.9", 8, "no sense for the output 'score'.*score:error"),
        ("error=1", 7, "at least 8 different samples, and has 7"),
        ("error=1", None, "made-up"),
        ("a*:top1=0.99", 8, "about 24 decisions: pass at least 34"),
        ((lambda a, b, lock=threading.Lock(): 0, 1), 8, "cannot be sent"),  # noqa: B008
        ((lambda a: 0, 1), 8, "The distance fails.*two lists"),
    ],
)
def test_a_budget_that_cannot_be_judged_is_refused(heads, wanted, count, message):
    with pytest.raises(collage.InputError, match=message):
        inputs = count and samples(count) * 2
        collage.partition(heads[0], inputs=inputs, accuracy=wanted, backends="ort")


def test_the_command_exits_with_2_without_real_samples(capsys, tmp_path):
    assert main(["optimize", "m.onnx", "--accuracy", "kl=0.1", "-o", str(tmp_path / "b")]) == 2
    assert "pass real --inputs" in capsys.readouterr().err


def test_what_reaches_an_output_without_a_budget_stays_exact(heads):
    graph = heads[1]
    names = {graph.nodes[i].name for i in lowerable(graph, {"a:logits"})}
    assert names == {"a:logits"}
    assert {graph.nodes[i].name for i in lowerable(graph, {"a:logits", "score"})} > {"trunk"}


def test_what_is_rounded_to_whole_numbers_stays_exact(tmp_path):
    net = Net()
    x = net.input("x", noise(3, 8))
    model = net.model(
        net.Mul(net.Ceil(net.Exp(x, out="durations")), net.Sin(x, out="wave"), out="y")
    )
    graph = graph_of(model, net.feeds, tmp_path)
    names = {graph.nodes[index].name for index in lowerable(graph, {"y"})}
    assert "wave" in names and "durations" not in names


def test_rounding_a_size_keeps_nothing_exact(tmp_path):
    net = Net()
    layer = net.Exp(net.input("x", noise(3, 8), [None, 8]), out="layer")
    half = net.Floor(net.Mul(net.Cast(net.Shape(layer), to=1), 0.5))
    model = net.model(net.Mul(layer, net.ReduceSum(half), out="y"))
    graph = graph_of(model, net.feeds, tmp_path)
    assert graph.producers["layer"].index in lowerable(graph, {"y"})


@pytest.mark.parametrize("count", [8, 9, 5000])
def test_held_out_samples_take_no_other_part_and_many_cost_no_more(heads, count):
    every, graph = distinct(samples(count)), heads[1]
    sets = split(every, graph, Target(), budget_for("error=1", graph))
    used = {id(feeds) for feeds in (*sets.calibration, *timed(every, freeze=False))}
    assert used.isdisjoint(map(id, sets.held_out))
    assert 4 <= len(sets.calibration) <= 16 and 4 <= len(sets.held_out) <= 1024


def test_freezing_sees_every_size_that_differs():
    every = [{"x": noise(1, 4 + i % 3, 8)} for i in range(20)] + [{"x": noise(1, 4, 9)}]
    assert len(timed(every, freeze=False)) == 2
    shapes = np.array([feeds["x"].shape for feeds in timed(every, freeze=True)])
    assert np.ptp(shapes, axis=0).astype(bool).tolist() == [False, True, True]
