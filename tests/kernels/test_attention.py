import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import assert_agrees, kernel, reference, runnable_isas
from tests.nets import Net, noise, on_host

TOLERANCE = 3e-6
LOWEST = float(np.finfo(np.float32).min)


def declare(net, feeds):
    return [net.input(name, array, [None] * array.ndim) for name, array in feeds.items()]


@settings(max_examples=8)
@given(st.sampled_from([5, 32, 36]), st.integers(1, 40), st.integers(1, 120), st.integers(1, 300))
def test_heads_behind_transposes_with_an_added_mask(key_size, value_size, queries, keys):
    def feeds_for(batch, queries, keys):
        return {
            "q": noise(batch, queries, 3, key_size),
            "k": noise(batch, keys, 3, key_size, seed=1),
            "v": noise(batch, keys, 3, value_size, seed=2),
            "mask": np.float32(LOWEST) * (np.arange(keys) % 4 == 3).reshape(1, 1, 1, -1),
        }

    net = Net()
    q, k, v, mask = declare(net, feeds_for(1, 16, 16))
    scores = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
    weights = net.Softmax(net.Add(net.Div(scores, key_size**0.5), mask))
    y = net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3]))
    model = net.model(net.Transpose(y, perm=[0, 2, 1, 3]))
    cases = [(f, reference(model, f)) for f in (net.feeds, feeds_for(2, queries, keys))]
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, cases, TOLERANCE)


@pytest.mark.parametrize("isa", runnable_isas())
def test_merged_heads_with_a_causal_choice(isa):
    net = Net()
    q, k, v, allowed = declare(
        net,
        {"q": noise(4, 61, 12), "k": noise(4, 12, 61), "v": noise(4, 61, 20), "m": np.tri(61) > 0},
    )
    model = net.model(net.MatMul(net.Softmax(net.Where(allowed, net.MatMul(q, k), -np.inf)), v))
    with kernel(model, net.feeds, "attention", isa=isa) as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)


def test_groups_of_queries_share_keys_and_values():
    net = Net()
    shapes = {"q": (2, 3, 9, 8), "k": (2, 1, 8, 11), "v": (2, 1, 11, 8)}
    q, k, v = declare(net, {name: noise(*shape) for name, shape in shapes.items()})
    model = net.model(net.MatMul(net.Softmax(net.MatMul(q, k)), v))
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)
        with pytest.raises(Exception, match="declined"):
            run(net.feeds | {"q": noise(1, 3, 9, 8)})


def test_scaled_dot_product_form_with_a_row_that_is_all_masked():
    net = Net()
    mask = np.where(np.tri(19, k=-1) > 0, 0, -np.inf).astype(np.float32)
    feeds = {name: noise(1, 19, 2, 8, seed=ord(name)) for name in "qkv"}
    q, k, v, mask = declare(net, feeds | {"mask": mask})
    root = net.input("root", np.array([8**-0.25], np.float32))
    q, k = net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1])
    weights = net.Softmax(net.Add(net.MatMul(net.Mul(q, root), net.Mul(0.6, k)), mask))
    weights = net.Where(net.IsNaN(weights), 0.0, weights)
    model = net.model(net.MatMul(weights, net.Transpose(v, perm=[0, 2, 1, 3])))
    (expected,) = on_host(model, net.feeds)
    assert not expected[:, :, 0].any()
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(net.feeds, expected)], TOLERANCE)


def test_one_scaled_tensor_as_queries_keys_and_values():
    net = Net()
    x, gain = declare(net, {"x": noise(1, 2, 8, 16), "gain": np.ones((), np.float32)})
    x = net.Mul(x, gain)
    weights = net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])))
    model = net.model(net.MatMul(weights, x))
    later = net.feeds | {"gain": np.array(0.5, np.float32)}
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(f, reference(model, f)) for f in (net.feeds, later)], TOLERANCE)


def test_a_scale_that_has_grown_into_a_vector_is_declined():
    net = Net()
    q, k, gain = declare(net, {"q": noise(2, 8, 16), "k": noise(2, 16, 8), "gain": noise(1)})
    model = net.model(net.MatMul(net.Softmax(net.MatMul(net.Mul(q, gain), k)), q))
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(net.feeds, reference(model, net.feeds))], TOLERANCE)
        with pytest.raises(Exception, match="declined"):
            run(net.feeds | {"gain": noise(16)})


def split_before_heads(net, x):
    parts = net.Split(x, [24, 24, 24], axis=2, out=["q", "k", "v"])
    return [net.Transpose(net.Reshape(p, [0, 0, -1, 8]), perm=[0, 2, 1, 3]) for p in parts]


def sliced_before_heads(net, x):
    parts = (net.Slice(x, [start], [end], [-1]) for start, end in ((24, 48), (-24, 99), (0, 24)))
    return [net.Transpose(net.Reshape(p, [0, 0, 3, 8]), perm=[0, 2, 1, 3]) for p in parts]


def gathered_from_heads(net, x):
    heads = net.Transpose(net.Reshape(x, [0, -1, 3, 2, 12]), perm=[2, 0, 3, 1, 4])
    return [net.Gather(heads, position) for position in (0, 1, -1)]


def split_from_heads(net, x):
    heads = net.Transpose(net.Reshape(x, [0, 0, 3, 2, 12]), perm=[2, 0, 3, 1, 4])
    return [net.Squeeze(p, [0]) for p in net.Split(heads, num_outputs=3, out=["q", "k", "v"])]


@pytest.mark.parametrize(
    "parts", [split_before_heads, sliced_before_heads, gathered_from_heads, split_from_heads]
)
def test_it_reads_queries_keys_and_values_from_one_tensor(parts):
    net = Net()
    q, k, v = parts(net, *declare(net, {"x": noise(2, 9, 72)}))
    scores = net.MatMul(net.Mul(q, 0.3), net.Transpose(k, perm=[0, 1, 3, 2]))
    model = net.model(net.MatMul(net.Softmax(scores), v))
    inputs = [{"x": noise(*shape, 72)} for shape in [(2, 9), (1, 1), (3, 70)]]
    with kernel(model, net.feeds, "attention") as run:
        assert_agrees(run, [(feeds, reference(model, feeds)) for feeds in inputs], TOLERANCE)
        with pytest.raises(Exception, match="declined"):
            run({"x": noise(2, 9, 144)})
