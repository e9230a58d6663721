import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graph.test_rewrites import rewritten, size
from tests.nets import Net, noise


@pytest.mark.parametrize("form", ["computed", "left out", "fixed"])
def test_pytorchs_heads_are_cut_out_in_three_steps(form, tmp_path):
    net = Net()
    x = net.input("x", noise(5, 1, 72), [5, 1 if form == "fixed" else "batch", 72])
    batch = size(net, x, 1) if form == "computed" else [-1]
    merged = net.Mul(batch, [4]) if form == "computed" else [-1]
    parts = net.Unsqueeze(net.Reshape(x, net.Concat([5], batch, [3, 24], axis=0)), [0])
    parts = net.Squeeze(net.Transpose(parts, perm=[3, 1, 2, 0, 4]), [-2])
    heads = net.Reshape(net.Gather(parts, -2), net.Concat([5], merged, [6], axis=0))
    heads = net.Transpose(heads, perm=[1, 0, 2])
    model = net.model(net.Relu(net.Reshape(heads, net.Concat(batch, [4, 5, 6], axis=0))))
    samples = [{"x": noise(5, count, 72)} for count in ([1] if form == "fixed" else [1, 3, 4])]
    assert rewritten(model, samples, tmp_path) == ["Slice", "Reshape", "Transpose", "Relu"]


def moved_at_random(net, x, shape, draw):
    """The batch is 7, which no other size shares a factor with, and is never stated."""
    op = draw(st.sampled_from(["Gather", "Reshape", "Reshape", "Transpose", "Unsqueeze"]))
    array, axis = np.empty(shape), draw(st.integers(-len(shape), len(shape) - 1))
    if op == "Transpose":
        order = draw(st.permutations(range(len(shape))))
        return net.Transpose(x, perm=order), array.transpose(order).shape
    if op == "Unsqueeze":
        return net.Unsqueeze(x, [axis]), np.expand_dims(array, axis).shape
    if op == "Gather" and shape[axis] % 7:
        pick = draw(st.integers(-shape[axis], shape[axis] - 1))
        picked = net.Squeeze(x, [axis]) if shape[axis] == 1 else net.Gather(x, pick, axis=axis)
        return picked, array.take(pick, axis).shape
    sizes, axis = list(shape), axis % len(shape)
    part = draw(st.sampled_from([n for n in (0, 2, 3, 4) if not n or shape[axis] % n == 0]))
    if part:
        sizes[axis : axis + 1] = draw(st.permutations([part, shape[axis] // part]))
    else:
        sizes[axis : axis + 2] = [int(np.prod(shape[axis : axis + 2]))]
    kept = draw(st.integers(0, axis))
    return net.Reshape(x, [0] * kept + [n if n % 7 else -1 for n in sizes[kept:]]), tuple(sizes)


@settings(max_examples=150)
@given(st.data(), st.sampled_from([(7, 2, 24), (4, 7, 12), (7, 1, 6), (7, 4, 1)]))
def test_any_run_of_moves_keeps_its_answer(tmp_path_factory, data, shape):
    net = Net()
    x = net.input("x", noise(*shape), [n if n % 7 else "batch" for n in shape])
    samples = [net.feeds, {"x": noise(*(n if n % 7 else 12 for n in shape))}]
    for _ in range(count := data.draw(st.integers(3, 6))):
        x, shape = moved_at_random(net, x, shape, data.draw)
    model = net.model(net.Neg(x), net.Transpose("x"))
    assert len(rewritten(model, samples, tmp_path_factory.mktemp("moves"))) <= count + 2
