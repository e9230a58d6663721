"""Which of the model's nodes the host's own nodes are charged to."""

import pytest

from collage.cost import profile, profiler
from collage.plan.machine import this_isa
from tests.nets import Net, graph_of, noise

BLOCK = this_isa().block
pytestmark = pytest.mark.skipif(not BLOCK, reason="the host has no blocked layout here")


def charged(layer, channels, folder):
    """For a layer between two convolutions: each op that the host runs, and the ops that pay."""
    net = Net(opset=17)
    x = net.Conv(net.input("x", noise(1, BLOCK, 8, 8)), noise(channels, BLOCK, 3, 3))
    model = net.model(net.Conv(layer(net, x), noise(BLOCK, channels, 3, 3)))
    graph = graph_of(model, net.feeds, folder)
    session = profile._Profiled(profile._optimized(graph), 1, None)
    groups = zip(session._ops, session._origins(graph, []), strict=True)
    return [(op, {graph.nodes[index].op for index in group}) for op, group in groups]


def test_an_activation_does_not_count_with_the_next_layer(tmp_path):
    def gelu(net, x):
        return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)

    found = charged(gelu, BLOCK, tmp_path)
    assert ("Gelu", {"Div", "Erf", "Add", "Mul"}) in found
    assert found.count(("Conv", {"Conv"})) == 2


def test_a_pool_pays_for_leaving_the_blocks(tmp_path):
    found = charged(lambda net, x: net.MaxPool(x, kernel_shape=[2, 2]), BLOCK + 4, tmp_path)
    paid = [op for op, group in found if group == {"MaxPool"}]
    assert paid == ["ReorderOutput", "MaxPool", "ReorderInput"]


def test_what_profiling_adds_is_taken_off_each_node(monkeypatch):
    monkeypatch.setattr(profiler, "_idle_node", lambda threads, inputs: (0.5, 3.0 + inputs))
    calls = {0: [(104.0, 1), (10.0, 5)], 1: [(3.0, 1)]}
    monkeypatch.setattr(profiler, "_as_profiled", lambda session: calls)
    assert profiler.node_seconds(None, 2) == {0: [100.0, 2.0], 1: [0.5]}
