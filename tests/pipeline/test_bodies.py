"""Kernels inside If, Loop and Scan."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import collage
from collage.confirm.accuracy import worst_error
from collage.errors import InputError
from collage.graph.graph import nested_nodes
from tests.nets import Net, noise, on_host

KERNELS = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "threads": 2, "budget": 1}

pytestmark = pytest.mark.usefixtures("lasting_workers")


def body_of(net, write, *inputs):
    """A graph of the nodes that `write` adds. Their constants stay in the outer graph."""
    start = len(net.nodes)
    outputs = write(*(info.name for info in inputs))
    nodes, net.nodes[start:] = net.nodes[start:], []
    net.skipped += len(nodes)
    return helper.make_graph(
        nodes, "body", inputs, map(helper.make_empty_tensor_value_info, outputs)
    )


def tensor(name, element=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, element, shape)


def branches():
    """Both read one tensor of weights, and so does the outer graph."""
    net = Net()
    x = net.input("x", noise(1, 32, 12, 12), ["batch", 32, "height", "width"])
    first = net.Conv(x, noise(32, 32, 3, 3) / 17, pads=[1] * 4)
    weights = net.nodes[-1].input[1]

    def twice():
        return [net.Conv(net.Relu(net.Conv(first, weights, pads=[1] * 4)), noise(16, 32, 1, 1))]

    bodies = body_of(net, twice), body_of(net, lambda: [net.Relu(net.Conv(x, weights))])
    y = net.If(net.input("which", np.array(True)), then_branch=bodies[0], else_branch=bodies[1])
    samples = [net.feeds | {"which": np.array(which)} for which in (True, False)]
    return net.model(y), samples, [own | {"x": noise(2, 32, 7, 9)} for own in samples]


def loop():
    """With an If inside, which only its first iteration is seen to take one way."""
    net = Net()
    x = net.input("x", noise(3, 48), ["batch", 48])

    def step(i, going, state):
        even = body_of(net, lambda: [net.MatMul(state, noise(48, 48) / 7)])
        odd = body_of(net, lambda: [net.MatMul(x, noise(48, 48, seed=1) / 7)])
        mixed = net.If(net.Equal(net.Mod(i, 2), 0), then_branch=even, else_branch=odd)
        new = net.Tanh(net.MatMul(net.Add(mixed, state), noise(48, 48, seed=2) / 7))
        return [net.Identity(going), new, net.Identity(new)]

    formal = tensor("i", TensorProto.INT64, []), tensor("going", TensorProto.BOOL, [])
    body = body_of(net, step, *formal, tensor("state", shape=[3, 48]))
    outputs = net.Loop(net.input("count", np.array(3)), "", x, body=body, out=["last", "all"])
    return net.model(*outputs), [net.feeds], [{"x": noise(3, 48, seed=1), "count": np.array(6)}]


def scan():
    net = Net()
    x = net.input("x", noise(2, 5, 40), ["batch", "steps", 40])

    def step(state, row):
        new = net.Tanh(net.Add(net.MatMul(row, noise(40, 40) / 6), state))
        return [new, net.Neg(new)]

    body = body_of(net, step, tensor("state"), tensor("row"))
    start = net.ReduceMean(x, [1], keepdims=0)
    outputs = net.Scan(start, x, body=body, num_scan_inputs=1, scan_input_axes=[1], out=["h", "y"])
    return net.model(*outputs), [net.feeds], [{"x": noise(7, 3, 40)}]


def inner_kernels(bundle):
    nodes = onnx.load(bundle / "model.onnx", load_external_data=False).graph.node
    return sum(n.op_type == "Kernel" for node in nodes for n in list(nested_nodes(node))[1:])


@pytest.mark.parametrize(("case", "kernels"), [(branches, 3), (loop, 2), (scan, 1)])
def test_kernels_run_inside_and_the_plan_builds_again(case, kernels, tmp_path):
    model, samples, others = case()
    collage.optimize(model, inputs=samples, **KERNELS).save(tmp_path / "first")
    collage.build(model, tmp_path / "first/plan.json").save(tmp_path / "second")
    for bundle in (tmp_path / "first", tmp_path / "second"):
        assert inner_kernels(bundle) >= kernels
        session = collage.load(bundle, strict=True)
        for feeds in (*samples, *others):
            assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-5


def test_a_branch_that_no_sample_takes_stays_on_the_host():
    model, samples, _ = branches()
    (plans,) = collage.partition(model, inputs=samples[1:], **KERNELS).bodies.values()
    assert list(plans) == ["else_branch"]


def test_they_are_measured_and_priced_in_place():
    model, samples, _ = branches()
    plan = collage.partition(model, inputs=samples, backends="tvm", threads=1, budget=60)
    assert all(region.cost is not None for region in plan.regions)
    assert all(p.search.measured for plans in plan.bodies.values() for p in plans.values())


def test_a_plan_for_a_body_that_is_not_there_is_refused(tmp_path):
    model, samples, _ = scan()
    document = collage.partition(model, inputs=samples, **KERNELS).to_json()
    document["bodies"] = {"x": document["bodies"]["h"]}
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="no node 'x' with a body"):
        collage.build(model, tmp_path / "plan.json")


@pytest.mark.parametrize("as_node", [False, True])
def test_the_weights_of_a_body_are_stored_once(as_node, tmp_path):
    net = Net()
    x = net.input("x", noise(3, 512))
    bodies = [body_of(net, lambda n=n: [net.MatMul(x, noise(512, 512, seed=n))]) for n in (0, 1)]
    for body in reversed(bodies):
        weights = net.constants.pop()
        if as_node:
            body.node.insert(0, helper.make_node("Constant", [], [weights.name], value=weights))
        else:
            body.initializer.append(weights)
    which = net.input("which", np.array(True))
    model = net.model(net.If(which, then_branch=bodies[0], else_branch=bodies[1]))
    plan = collage.partition(model, inputs=net.feeds, **KERNELS)
    collage.build(model, plan).save(bundle := tmp_path / "bundle")
    assert inner_kernels(bundle)
    assert sum(path.stat().st_size for path in bundle.iterdir()) < 1.3 * model.ByteSize()
    for feeds in (net.feeds, net.feeds | {"which": np.array(False)}):
        expected = on_host(model, feeds)
        for path in (bundle, bundle / "source.onnx"):
            assert worst_error(collage.InferenceSession(path).run(None, feeds), expected) < 1e-5
