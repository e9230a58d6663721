import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from tests.bundle.test_plain_path import KERNELS, session_for
from tests.nets import Net, noise, on_host
from tests.strict import expecting

INPUTS = [{"x": noise(*shape)} for shape in [(2, 9, 5), (1, 1, 1), (7, 3, 40)]]
FAR = 2**63 - 1
# Each makes a list of three sizes from two such lists.
STEPS = [
    *(lambda net, x, y, op=op: getattr(net, op)(x, y) for op in ("Add", "Sub", "Min", "Max")),
    lambda net, x, y: net.Mul(x, net.Gather(y, -1)),
    lambda net, x, y: net.Div(net.Neg(x), [2, 3, 1]),
    lambda net, x, y: net.Mod(net.Max(x, 0), 4),
    lambda net, x, y: net.Where(net.Equal(x, y), -1, x),
    lambda net, x, y: net.Where(net.Less(x, 3), x, net.Where(net.Greater(x, y), y, 2**40)),
    lambda net, x, y: net.Slice(x, [-1], [-FAR], [0], [-1]),
    lambda net, x, y: net.Concat(
        net.Slice(x, [1], [FAR]), net.Unsqueeze(net.Gather(y, 0), [0]), axis=0
    ),
    lambda net, x, y: net.Gather(
        net.Transpose(net.Reshape(net.Concat(x, y, axis=0), [-1, 2])), 1, axis=0
    ),
]


def start():
    net = Net()
    return net, net.Shape(net.input("x", INPUTS[0]["x"], [None] * 3))


def assert_right(model, folder):
    """Gives the plan. No call may be declined, as a plain path would be logged."""
    result = collage.build(model, collage.partition(model, inputs=INPUTS[0], **KERNELS))
    result.save(folder)
    session = collage.load(folder, strict=True)
    for feeds in INPUTS:
        for found, expected in zip(session.run(None, feeds), on_host(model, feeds), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    return result.plan


@pytest.mark.usefixtures("lasting_workers")
@settings(max_examples=5)
@given(st.permutations(STEPS), st.randoms())
def test_any_arithmetic_is_one_node(tmp_path_factory, steps, dice):
    net, shape = start()
    lists = [shape]
    for step in steps:
        lists.append(step(net, lists[-1], dice.choice(lists)))
    model = net.model(*lists[1::2], lists[-1], net.Less(lists[-1], 2))
    plan = assert_right(model, tmp_path_factory.mktemp("bundle"))
    assert [(len(r.nodes) > 1, r.label) for r in plan.regions] == [(False, ""), (True, "shapes")]


def test_more_results_than_a_kernel_has_outputs(tmp_path):
    net, shape = start()
    plan = assert_right(net.model(*(net.Add(shape, n) for n in range(1, 41))), tmp_path)
    assert [len(region.nodes) for region in plan.regions] == [1, 10, 10, 10, 10]


def test_sizes_of_a_tensor_that_sizes_have_made_are_a_node_of_their_own(tmp_path):
    net, shape = start()
    doubled = net.Sub(net.Mul(net.Add(shape, 1), 2), 2)
    later = net.Shape(net.ConstantOfShape(doubled))
    plan = assert_right(net.model(net.Neg(net.Add(net.Mul(later, shape), doubled))), tmp_path)
    assert [region.label for region in plan.regions].count("shapes") == 2


def test_the_host_divides_by_a_negative_size(tmp_path):
    net, shape = start()
    model = net.model(net.Mod(net.Div(100, net.Sub(shape, 6)), 7))
    session = session_for(model, INPUTS[0], tmp_path)
    with expecting("declined 1 layers"):
        assert np.array_equal(session.run(None, INPUTS[2]), on_host(model, INPUTS[2]))
