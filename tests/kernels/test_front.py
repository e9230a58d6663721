"""Row-wise nodes in front of a product of a few rows."""

import pytest

from collage.graph.region import Region
from tests.kernels.harness import assert_agrees, backend_for, kernel, reference, runnable_isas
from tests.nets import Net, graph_of, noise

DEPTH = 75


def normalized(net, x, y):
    return net.LayerNormalization(x, noise(DEPTH), noise(DEPTH, seed=1))


def gated(net, x, y):
    return net.Mul(net.Mul(x, net.Sigmoid(x)), y)


def layer(front, rows=1):
    net = Net()
    x, y = (net.input(name, noise(1, rows, DEPTH), [None, None, DEPTH]) for name in "xy")
    weights = noise(DEPTH, DEPTH) / 8
    return net.model(net.Add(net.MatMul(front(net, x, y), weights), y)), net.feeds


def feeds_of(*shape):
    return {name: 1 + noise(*shape, DEPTH, seed=ord(name)) for name in "xy"}


@pytest.mark.parametrize("isa", runnable_isas()[:2])
@pytest.mark.parametrize("front", [normalized, gated])
def test_they_are_computed_as_the_rows_are_packed(front, isa):
    model, feeds = layer(front)
    cases = [feeds_of(*shape) for shape in ((1, 1), (2, 3), (3, 200))]
    with kernel(model, feeds, "product", isa=isa) as run:
        assert_agrees(run, [(own, reference(model, own)) for own in cases], 2e-6)


def test_a_tensor_that_would_broadcast_is_declined():
    with kernel(*layer(gated), "product") as run, pytest.raises(Exception, match="declined"):
        run(feeds_of(1, 4) | {"y": noise(1, 1, DEPTH)})


def test_many_rows_keep_their_normalisation_apart(tmp_path):
    offers = backend_for().rule().offers(Region.whole(graph_of(*layer(normalized, 50), tmp_path)))
    assert max(len(offer.region) for offer in offers if offer.label == "product") == 2
