"""The search over layouts, planned for Arm, where the blocks are Collage's own."""

import random
from itertools import product

import pytest

from collage.backends.registry import backends_of, with_backends
from collage.cost import Candidate, Seconds
from collage.graph.region import Region
from collage.plan.target import Target
from collage.rules import Offer
from collage.search.cover import cheapest_cover
from collage.search.offers import Offers
from collage.search.reorders import Reorders
from tests.nets import Net, graph_of, noise

BACKENDS = backends_of(with_backends(Target(isa="neon", threads=2), ["tvm"]))


def choices_for(net, outputs, folder):
    """The graph, and for each node the host, a kernel in blocks and a plain one."""
    graph = graph_of(net.model(*outputs), net.feeds, folder)
    offers, choices = Offers(graph, BACKENDS, {}), []
    for node in graph.nodes:
        region, label = Region(graph, node.index, 1), "conv" if node.op == "Conv" else "chain"
        choices.append(
            [Candidate(region, "ort"), *offers.candidates("tvm", Offer(region, label))[:2]]
        )
    return graph, choices


def conv(net, x):
    return net.Conv(x, noise(16, 16, 3, 3), pads=[1] * 4)


@pytest.mark.parametrize("seed", range(8))
def test_equals_brute_force(seed, tmp_path):
    net, dice = Net(), random.Random(seed)
    values = [net.input("x", noise(1, 16, 40, 40))]
    for _ in range(3):
        values.append(conv(net, dice.choice(values[-2:])))
        values.append(net.Add(values[-1], dice.choice(values[:-1])))
    graph, choices = choices_for(net, [values[-1], dice.choice(values[1:-1])], tmp_path)
    costs = {c: Seconds(dice.uniform(1e-5, 3e-5)) for own in choices for c in own}
    reorders = Reorders(graph, costs, BACKENDS)

    def total(cover):
        return sum(costs[candidate].value for candidate in cover) + reorders.seconds_of(cover)

    found = cheapest_cover(len(graph.nodes), costs, reorders).candidates
    assert total(found) == pytest.approx(min(map(total, product(*choices))), abs=1e-12)


@pytest.mark.parametrize(("layers", "blocked"), [(1, 0), (3, 1)])
def test_blocks_pay_only_for_a_stretch_that_earns_its_two_reorders(layers, blocked, tmp_path):
    net = Net()
    y = net.input("x", noise(1, 16, 40, 40))
    for _ in range(layers):
        y = conv(net, y)
    graph, choices = choices_for(net, [y], tmp_path)
    reorders = Reorders(graph, [c for own in choices for c in own], BACKENDS)
    both = reorders.seconds_of([own[1] for own in choices])
    costs = {c: Seconds(x * both) for own in choices for c, x in zip(own, (9, 1, 1.5), strict=True)}
    cover = cheapest_cover(layers, costs, reorders).candidates
    assert [dict(candidate.variant)["blocked"] for candidate in cover] == [blocked] * layers
