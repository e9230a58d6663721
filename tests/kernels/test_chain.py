import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import assert_agrees, kernel, reference, runnable_isas
from tests.nets import Net, noise, on_host

TOLERANCE = 2e-6
MAGNITUDES = np.geomspace(1e-30, 3e38, 4000)
EVERY_SCALE = np.concatenate(
    [np.linspace(-100, 100, 40001), MAGNITUDES, -MAGNITUDES, [0, np.inf, -np.inf, np.nan]]
).astype(np.float32)


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(
    ("op", "definition", "floor"),
    [
        ("Exp", np.exp, 1e-44),
        ("Log", np.log, 0),
        ("Tanh", np.tanh, 0),
        ("Erf", np.vectorize(math.erf), 0),
        ("Sin", np.sin, 2e-7),
        ("Cos", np.cos, 2e-7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 1e-38),
        ("Softplus", lambda x: np.logaddexp(x, 0), 1e-44),
    ],
)
def test_transcendental_functions_at_every_scale(op, definition, floor, isa):
    net = Net()
    model = net.model(getattr(net, op)(net.input("x", EVERY_SCALE)))
    with np.errstate(all="ignore"):
        expected = definition(EVERY_SCALE.astype(np.float64)).astype(np.float32)
    with kernel(model, net.feeds, "chain", isa=isa) as run:
        np.testing.assert_allclose(run(net.feeds), expected, rtol=1e-6, atol=floor)


def test_every_other_op_in_one_chain():
    net = Net()
    x, flag = net.input("x", noise(3, 5, 19)), net.input("flag", noise(5, 19) > 0)
    terms = [
        getattr(net, op)(x)
        for op in (
            "Abs",
            "Floor",
            "Ceil",
            "Neg",
            "Relu",
            "HardSwish",
            "HardSigmoid",
            "Mish",
            "Gelu",
        )
    ]
    terms += [
        net.Gelu(x, approximate="tanh"),
        net.LeakyRelu(x, alpha=0.3),
        net.PRelu(x, noise(5, 1)),
        net.Pow(x, 3.0),
        net.Div(x, 3.0),
        net.Reciprocal(net.Sqrt(net.Max(x, 0.5, noise(19)))),
        net.Min(net.Identity(x), noise(3, 1, 1)),
        net.Clip(x, "", 0.25),
        net.Where(flag, x, -2.0),
        net.BatchNormalization(x, noise(5), noise(5, seed=1), noise(5, seed=2), noise(5) ** 2 + 1),
    ]
    model = net.model(net.Sum(*terms))
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


def test_the_hosts_own_ops_and_recent_ones():
    net, own = Net(24), {"domain": "com.microsoft"}
    x = net.input("x", noise(3, 5, 19))
    terms = [net.Gelu(x, **own), net.QuickGelu(x, alpha=1.3, **own), net.Swish(x, alpha=0.7)]
    terms += [op(x, noise(19), **own) for op in (net.BiasGelu, net.FastGelu)]
    x = net.RMSNormalization(net.Sum(*terms), noise(19, seed=1), epsilon=0.5)
    model = net.model(net.SimplifiedLayerNormalization(x, noise(19, seed=2)))
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(net.feeds, on_host(model, net.feeds)[0])], TOLERANCE)


@st.composite
def broadcast_shapes(draw, ranks):
    sizes = [draw(st.sampled_from([0, 1, 2, 3, 7, 17, 17, 40])) for _ in range(max(ranks))]
    return [[draw(st.sampled_from([n, n, 1])) for n in sizes[len(sizes) - r :]] for r in ranks]


@settings(max_examples=20)
@given(st.data(), st.lists(st.integers(0, 4), min_size=3, max_size=3))
def test_broadcasting_follows_each_call(data, ranks):
    all_feeds = [
        {
            name: noise(*shape, seed=seed)
            for seed, (name, shape) in enumerate(zip("xyz", shapes, strict=True))
        }
        for shapes in (data.draw(broadcast_shapes(ranks)) for _ in range(4))
    ]
    net = Net()
    x, y, z = (net.input(name, a, [None] * a.ndim) for name, a in all_feeds[0].items())
    model = net.model(net.Sub(net.Mul(net.Tanh(x), y), z))
    cases = [
        (f, np.asarray(np.tanh(f["x"].astype("f8")) * f["y"] - f["z"], "f4")) for f in all_feeds
    ]
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, cases, 1e-5)


def written_out_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [2]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Mul(net.Div(centred, deviation), noise(1, 3, 1))


@pytest.mark.parametrize(
    "rows",
    [
        written_out_norm,
        lambda net, x: net.Softmax(net.Mul(x, 4.0)),
        lambda net, x: net.InstanceNormalization(x, noise(3), noise(3, seed=1)),
        lambda net, x: net.Div(x, net.ReduceSum(net.Abs(x), [-1])),
        lambda net, x: net.Sub(x, net.ReduceMax(x, [-1])),
    ],
)
def test_reductions_over_rows_of_any_length(rows):
    net = Net()
    model = net.model(rows(net, net.input("x", noise(2, 3, 21), [None, 3, None])))
    all_feeds = [{"x": noise(2, 3, length) + 1} for length in (3, 8, 21, 32, 1030, 20011)]
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(feeds, reference(model, feeds)) for feeds in all_feeds], TOLERANCE)


def test_layer_normalization_behind_a_residual():
    net = Net()
    x = net.Add(net.input("x", noise(2, 700, 45)), net.input("r", noise(700, 45)))
    model = net.model(net.LayerNormalization(x, noise(45), noise(45, seed=1)))
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


def test_declines_shapes_that_do_not_broadcast():
    net = Net()
    model = net.model(net.Add(net.input("x", noise(4), [None]), net.input("y", noise(4), [None])))
    with kernel(model, net.feeds, "chain") as run, pytest.raises(Exception, match="declined"):
        run({"x": noise(400), "y": noise(3)})


def test_a_residual_sum_is_stored_beside_its_normalisation():
    net = Net()
    x, r = (net.input(n, noise(2, 9, 45, seed=ord(n)), [None, None, 45]) for n in "xr")
    total = net.Add(x, r)
    model = net.model(total, net.LayerNormalization(total, noise(45), noise(45, seed=1)))
    shapes = [((3, 700), (1, 700)), ((2, 0), (2, 0))]
    later = [{"x": noise(*own, 45), "r": noise(*other, 45)} for own, other in shapes]
    with kernel(model, net.feeds, "chain") as run:
        assert_agrees(run, [(f, on_host(model, f)) for f in (net.feeds, *later)], TOLERANCE)


def test_declines_a_sum_that_is_smaller_than_its_normalisation():
    net = Net()
    total = net.Add(*(net.input(name, noise(2, 8), [None, 8]) for name in "xr"))
    model = net.model(total, net.Mul(net.Softmax(total), noise(2, 8)))
    with kernel(model, net.feeds, "chain") as run, pytest.raises(Exception, match="declined"):
        run({"x": noise(1, 8), "r": noise(1, 8)})
