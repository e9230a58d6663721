"""Chains, pools and means in the host's blocks, behind a convolution that stays on the host."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import collage
from collage.graph.host import replace_all
from collage.kernels.codegen.resize import COORDINATES
from collage.kernels.matching import pools
from collage.plan.machine import this_isa
from collage.runtime.manifest import read_manifest
from collage.runtime.steps import load_steps
from collage.search.offers import Offers
from collage.search.prune import pruned
from tests.kernels.harness import assert_agrees, backend_for, kernel, reference, refusal
from tests.nets import Net, assert_close, graph_of, noise, on_host

BLOCK = this_isa().block
pytestmark = pytest.mark.skipif(not BLOCK, reason="the host has no blocked layout here")
PLACING = {"backends": "tvm", "strategy": "greedy", "estimator": "mock", "pin": {"Conv": "ort"}}
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


def conv(net, x, blocks, stride=1):
    weights = noise(round(blocks * BLOCK), 2 * BLOCK, 1, 1) / 4
    return net.Conv(x, weights, strides=[stride] * 2, kernel_shape=[1, 1])


def gated(net, x):
    y = conv(net, x, 2)
    gate = net.HardSigmoid(conv(net, net.ReduceMean(y, [-1, 2]), 2))
    return net.Add(net.Mul(net.Mul(y, gate), noise(2 * BLOCK, 1, 1)), net.Tanh(y))


def joined(net, x, factors=(2, 2), start=BLOCK):
    coarse = net.Resize(conv(net, x, 1, 2), "", np.float32([1, 1, *factors]), **NEAREST)
    part = net.Slice(conv(net, x, 3), [start], [start + BLOCK], [1])
    return net.Concat(part, coarse, conv(net, x, 2), axis=1)


def masked(net, x):
    brightest = net.ReduceMax(x, [1])
    return net.Mul(net.Relu(conv(net, x, 2)), brightest)


def tripled(net, x):
    return net.Resize(conv(net, x, 1), "", np.float32([1, 1, 1, 3]), **NEAREST)


def averaged(net, x):
    return net.ReduceMean(conv(net, x, 3), [2, 3], keepdims=0)


def with_spare_channels(net, x):
    y = conv(net, x, 1.5)
    return net.Mul(net.Log(net.Add(net.Abs(y), 1.0)), net.GlobalAveragePool(y))


def joined_across_blocks(net, x):
    coarse = net.Resize(conv(net, x, 1.5, 2), "", np.float32([1, 1, 2, 2]), **NEAREST)
    part = net.Slice(conv(net, x, 2.5), [3], [-1], [1])
    return net.Concat(conv(net, x, 1.5), coarse, part, axis=1)


def normalized(blocks, groups=0):
    """As exporters write it, around a mean that is far from zero."""

    def layer(net, x):
        y, count = net.Add(conv(net, x, blocks), 8.0), groups or blocks * BLOCK
        factors = noise(count), noise(count, seed=1)
        if not groups:
            return net.Relu(net.InstanceNormalization(y, *factors, epsilon=0.5))
        grouped = net.InstanceNormalization(net.Reshape(y, [0, groups, -1]), *factors, epsilon=0.5)
        return net.Tanh(net.Mul(net.Reshape(grouped, net.Shape(y)), noise(blocks * BLOCK, 1, 1)))

    return layer


def pooled(op, blocks=1.5, **attributes):
    def layer(net, x):
        return net.Neg(getattr(net, op)(conv(net, x, blocks), kernel_shape=[2, 3], **attributes))

    return layer


@pytest.mark.parametrize(
    ("layer", "blocked"),
    [
        (gated, "add reducemean"),
        (joined, "concat"),
        (masked, "mul"),
        (averaged, "reducemean"),
        (tripled, ""),
        (lambda net, x: net.GlobalAveragePool(conv(net, x, 2)), "globalaveragepool"),
        (lambda net, x: joined(net, x, start=3), "concat"),
        (with_spare_channels, "mul globalaveragepool"),
        (joined_across_blocks, "concat"),
        (pooled("MaxPool", auto_pad="SAME_UPPER"), "neg"),
        (pooled("MaxPool", pads=[1, 1, 0, 2], strides=[2, 2]), "neg"),
        (pooled("AveragePool", pads=[1, 1, 0, 2], strides=[1, 2]), "neg"),
        (pooled("AveragePool", pads=[1, 1, 1, 1], count_include_pad=1), "neg"),
    ],
)
def test_a_layer_keeps_the_blocks_where_it_can(layer, blocked, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 2 * BLOCK, 6, 8), ["batch", 2 * BLOCK, "height", "width"])
    model = net.model(layer(net, x))
    result = collage.build(model, collage.partition(model, inputs=net.feeds, **PLACING))
    result.save(tmp_path / "bundle")
    regions = [region for region in result.plan.regions if region.backend == "tvm"]
    assert regions
    ends = {region.nodes[-1].rstrip("0123456789") for region in regions if region.variant}
    assert ends == set(blocked.split())
    assert not [r for r in result.plan.regions if r.backend == "ort" and "pool" in str(r.nodes)]
    if layer in (gated, joined):  # One reorder on the way in, and one on the way out.
        ops = [node.op_type for node in onnx.load(tmp_path / "bundle/model.onnx").graph.node]
        assert ops.count("ReorderInput") + ops.count("ReorderOutput") <= 2 + 2 * (layer is gated)
    session = collage.load(tmp_path / "bundle", strict=True)
    odd = [(2, 1, 1), (1, 3, 2501)] * ("reducemean" in blocked)
    for batch, *pixels in [(1, 6, 8), (3, 2, 2), (2, 70, 54), *odd]:
        feeds = {"x": noise(batch, 2 * BLOCK, *pixels)}
        (actual,), (expected,) = session.run(None, feeds), on_host(model, feeds)
        assert_close(actual, expected)


@pytest.mark.parametrize(("blocks", "groups"), [(2, 0), (3, 4), (4, 2), (2, 1)])
def test_a_normalization_keeps_the_blocks(blocks, groups, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 2 * BLOCK, 6, 8), ["batch", 2 * BLOCK, "height", "width"])
    model = net.model(normalized(blocks, groups)(net, x))
    plan = collage.partition(model, inputs=net.feeds, **PLACING)
    (region,) = (r for r in plan.regions if "instancenormalization" in str(r.nodes))
    assert region.backend == "tvm" and region.variant == {"blocked": 1}
    collage.build(model, plan).save(tmp_path)
    bundled = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    assert [node.op_type for node in bundled.graph.node].count("ReorderOutput") == 1
    for node in bundled.graph.node:  # The kernel itself must answer.
        replace_all(node.attribute, (a for a in node.attribute if a.name != "plain_model"))
    onnx.save(bundled, tmp_path / "model.onnx")
    steps = read_manifest(tmp_path).steps
    run = load_steps(tmp_path, steps, steps[0].outputs, threads=2)
    sizes = [(1, 6, 8), (3, 1, 1), (2, 70, 54)]
    inputs = [{"x": noise(batch, 2 * BLOCK, *pixels)} for batch, *pixels in sizes]
    assert_agrees(lambda x: run(x)[0], [(x, reference(model, x)) for x in inputs], 2e-5)


def test_a_group_normalization_is_one_op_too(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "follows_convolution", lambda *_: True)
    net, channels = Net(opset=21), 3 * BLOCK
    x = net.input("x", noise(2, channels, 19, 23), [None, channels, None, None])
    factors = noise(channels), noise(channels, seed=1)
    model = net.model(net.GroupNormalization(x, *factors, num_groups=4))
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], 2e-6)


@pytest.mark.parametrize(
    "form",
    [
        *({"mode": "linear", "coordinate_transformation_mode": mode} for mode in COORDINATES),
        NEAREST,
    ],
)
@pytest.mark.parametrize("channels", [2 * BLOCK, 3])
def test_a_resize_to_sizes_that_each_call_states(form, channels):
    net = Net()
    x = net.input("x", noise(1, channels, 5, 7), [None, channels, None, None])
    model = net.model(
        net.Resize(x, "", "", net.input("sizes", np.int64([1, channels, 9, 9])), **form)
    )
    larger_batch = {"x": net.feeds["x"], "sizes": np.int64([2, channels, 9, 9])}
    with kernel(model, net.feeds, "chain") as run:

        @settings(max_examples=60)
        @given(st.integers(1, 2), SIZES, SIZES)
        def agrees(batch, old, new):
            feeds = {"x": noise(batch, channels, *old), "sizes": np.int64([batch, channels, *new])}
            assert_close(run(feeds), on_host(model, feeds)[0])

        agrees()
        with pytest.raises(Exception, match="declined"):
            run(larger_batch)


@pytest.mark.parametrize("scales", [(2, 2), (0.7, 2.3), (1.1, 1.1)])
@pytest.mark.parametrize("channels", [3 * BLOCK // 2, 5])
def test_a_linear_resize_by_scales_takes_an_epilogue(scales, channels):
    net = Net()
    x = net.input("x", noise(1, channels, 5, 7), [None, channels, None, None])
    y = net.Resize(x, "", np.float32([1, 1, *scales]), mode="linear")
    model = net.model(net.Sigmoid(net.Add(y, noise(channels, 1, 1))))
    inputs = [{"x": noise(n, channels, *size)} for n, *size in [(1, 5, 7), (2, 2, 1), (1, 60, 43)]]
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in inputs], 1e-5)


@pytest.mark.parametrize(
    ("family", "taps", "stride", "variant", "tolerance"),
    [
        ("product", 1, 1, 0, 2e-6),
        ("product", 1, 1, 1, 2e-6),
        ("conv", 3, 1, 0, 3e-5),
        ("conv", 3, 2, 0, 3e-5),
    ],
)
def test_a_layer_reads_the_pieces_of_a_concat(family, taps, stride, variant, tolerance):
    def feeds_for(batch, height, width):
        shapes = {"x": (3, 2), "coarse": (1, 1), "y": (2, 2)}
        return {k: noise(batch, c * BLOCK, n * height, n * width) for k, (c, n) in shapes.items()}

    net = Net()
    x, coarse, y = (
        net.input(name, array, [None, array.shape[1], None, None])
        for name, array in feeds_for(1, 3, 4).items()
    )
    fine = net.Resize(coarse, "", np.float32([1, 1, 2, 2]), **NEAREST)
    whole = net.Concat(net.Slice(x, [BLOCK], [3 * BLOCK], [1]), fine, y, axis=1)
    weights, pads = noise(2 * BLOCK, 5 * BLOCK, taps, taps), [taps // 2] * 4
    model = net.model(net.Relu(net.Conv(whole, weights, pads=pads, strides=[stride] * 2)))
    inputs = [feeds_for(*sizes) for sizes in [(1, 3, 4), (3, 1, 1), (2, 19, 23)]]
    with kernel(model, net.feeds, family, variant) as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in inputs], tolerance)


@pytest.mark.parametrize("algorithm", ["direct", "packed"])
@pytest.mark.parametrize(("blocks", "stride"), [((2,), 1), ((1.5,), 2), ((1, 2, 1), 1)])
def test_a_pointwise_layer_normalises_and_activates_its_input(blocks, stride, algorithm):
    def feeds_for(batch, *pixels):
        shapes = ((batch, round(count * BLOCK), *pixels) for count in blocks)
        return {f"x{i}": noise(*shape, seed=i) for i, shape in enumerate(shapes)}

    net, channels = Net(), round(sum(blocks) * BLOCK)
    x, *others = (
        net.input(n, x, [None, x.shape[1], None, None]) for n, x in feeds_for(1, 5, 6).items()
    )
    x = net.Concat(x, *others, axis=1) if others else x
    x = net.BatchNormalization(x, *(abs(noise(channels, seed=i)) + 0.1 for i in range(4)))
    x = net.Add(net.Mul(x, noise(channels, 1, 1)), noise(1, channels, 1, 1))
    model = net.model(net.Conv(net.Relu(x), noise(BLOCK, channels, 1, 1), strides=[stride] * 2))
    inputs = [feeds_for(*sizes) for sizes in [(1, 5, 6), (3, 1, 1), (2, 19, 23)]]
    with kernel(model, net.feeds, "product", algorithm=algorithm) as run:
        assert_agrees(run, [(feeds, on_host(model, feeds)[0]) for feeds in inputs], 3e-6)


def test_a_pre_activation_that_differs_between_pixels_is_refused(tmp_path):
    net = Net()
    x = net.BatchNormalization(net.input("x", noise(1, BLOCK, 3, 3)), *[abs(noise(BLOCK))] * 4)
    x = net.Relu(net.Add(net.Mul(x, noise(3)), 1.0))
    model = net.model(net.Conv(x, noise(BLOCK, BLOCK, 1, 1)))
    assert refusal(model, net.feeds, "product", tmp_path) == "what precedes it is not unary"


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_layer_with_few_filters_reads_the_blocks(op, tmp_path):
    net, channels = Net(), 3 * BLOCK // 2
    x = net.input("x", noise(1, 2 * BLOCK, 6, 8), ["batch", 2 * BLOCK, "height", "width"])
    weights = noise(3, channels, 2, 2) if op == "Conv" else noise(channels, 3, 2, 2)
    last = getattr(net, op)(conv(net, x, 1.5), weights / 8, strides=[2, 2])
    model = net.model(net.Sigmoid(last))
    plan = collage.partition(model, inputs=net.feeds, **PLACING | {"pin": {}})
    assert plan.regions[-1].variant["blocked"] == 2
    collage.build(model, plan).save(tmp_path)
    assert "ReorderOutput" not in {n.op_type for n in onnx.load(tmp_path / "model.onnx").graph.node}
    feeds = {"x": noise(2, 2 * BLOCK, 23, 40)}
    found = collage.load(tmp_path, strict=True).run(None, feeds)
    np.testing.assert_allclose(found, on_host(model, feeds), atol=1e-5)


def test_pruning_keeps_a_layer_without_the_nodes_in_front_of_it(tmp_path):
    net = Net()
    x = net.Conv(
        net.input("x", noise(1, 2 * BLOCK, 8, 8)), noise(2 * BLOCK, 1, 3, 3), group=2 * BLOCK
    )
    graph = graph_of(net.model(net.Relu(conv(net, x, 2))), net.feeds, tmp_path)
    kept = pruned(Offers(graph, {"tvm": backend_for()}, {}), "tvm")
    assert {c.region.indices for c in kept if c.label == "product"} == {(0, 1, 2), (1, 2)}
