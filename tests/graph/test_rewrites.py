import numpy as np
import pytest
from onnx import TensorProto, helper

from collage.graph.extract import source_model, whole_model
from collage.graph.host import literal_session
from collage.graph.prepare import open_model, prepare
from collage.runtime import ort
from tests.nets import Net, assert_close, noise


def rewritten(model, samples, folder, freeze=False):
    """The ops that are left for the first sample, after checking the answers on all."""
    opened = open_model(model, folder)
    graph = prepare(opened, samples[:1], threads=1, freeze=freeze, rewrite=True)
    session, original = (literal_session(own, folder) for own in (whole_model(graph), model))
    for feeds in samples:
        for found, expected in zip(
            session.run(None, feeds), original.run(None, feeds), strict=True
        ):
            assert_close(found, expected)
    assert source_model(graph).graph.node == opened.proto.graph.node
    return [node.op for node in graph.nodes]


def size(net, x, axis):
    return net.Unsqueeze(net.Gather(net.Shape(x), axis), [0])


def tokens(net, name="x"):
    return net.input(name, noise(2, 5, 12), ["batch", "length", 12])


TOKENS = [{"x": noise(*shape, 12)} for shape in [(2, 5), (1, 1), (3, 7)]]


def test_copies_go_unless_they_are_outputs(tmp_path):
    net = Net()
    x = net.Relu(net.Cast(net.Identity(tokens(net)), to=TensorProto.FLOAT))
    model = net.model(net.Identity(net.Identity(x)), net.Cast(x, to=TensorProto.DOUBLE))
    assert sorted(rewritten(model, TOKENS, tmp_path)) == ["Cast", "Identity", "Relu"]


@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_reshape_that_keeps_open_sizes_gets_a_constant(allowzero, tmp_path):
    net = Net()
    y = x = tokens(net)
    for _ in range(8):  # Each shape is proven only by the one before.
        half = net.Div(size(net, y, -1), [2])
        cut = net.Concat(size(net, x, 0), size(net, y, 1), [2], half, axis=0)
        heads = net.Reshape(net.MatMul(y, noise(12, 12) / 4), cut, allowzero=allowzero)
        y = net.Reshape(heads, net.Concat(net.Shape(heads, end=2), [12], axis=0))
    assert set(rewritten(net.model(y), TOKENS, tmp_path)) == {"MatMul", "Reshape"}


def test_two_sizes_of_one_name_are_not_taken_to_be_equal(tmp_path):
    net = Net()
    x, other = tokens(net), tokens(net, "other")
    model = net.model(net.Reshape(x, net.Concat(size(net, other, 0), [-1], axis=0)))
    samples = [net.feeds, {"x": noise(4, 3, 12), "other": noise(2, 3, 12)}]
    assert "Shape" in rewritten(model, samples, tmp_path)


def test_work_on_a_constant_is_done_once_though_the_batch_is_open(tmp_path):
    net = Net()
    x = net.input("x", noise(1, 3, 8, 8), ["batch", 3, 8, 8])
    sizes = net.Concat([1, 3], net.Slice(net.Shape(x), [2], [4]), axis=0)
    model = net.model(net.Add(x, net.Resize(noise(1, 3, 4, 4), "", "", sizes, mode="cubic")))
    assert rewritten(model, [net.feeds, {"x": noise(2, 3, 8, 8)}], tmp_path) == ["Add"]


def test_a_gemm_on_flattened_rows_becomes_a_product(tmp_path):
    net = Net()
    x = tokens(net)
    flat = net.Gemm(net.Reshape(x, [-1, 12]), noise(12, 7), noise(7))
    model = net.model(net.Reshape(flat, net.Concat(net.Shape(x, end=2), [7], axis=0)))
    assert rewritten(model, TOKENS, tmp_path) == ["MatMul", "Add"]


def test_a_branch_that_frozen_sizes_decide_is_inlined(tmp_path):
    def branch(op):
        node = helper.make_node(op, ["x", "own"], ["result"])
        own = helper.make_tensor("own", TensorProto.FLOAT, [], [3.0])
        return helper.make_graph(
            [node], op, [], [helper.make_empty_tensor_value_info("result")], [own]
        )

    net = Net()
    is_long = net.Greater(net.Gather(net.Shape(tokens(net)), 1), 4)
    bodies = {"then_branch": branch("Add"), "else_branch": branch("Mul")}
    model = net.model(
        net.Relu(net.Sub(net.If(is_long, **bodies), net.If(net.Not(is_long), **bodies)))
    )
    assert "If" in rewritten(model, TOKENS, tmp_path)
    assert {*rewritten(model, TOKENS[:1], tmp_path, freeze=True)} == {"Add", "Mul", "Sub", "Relu"}


@pytest.mark.parametrize(
    ("padding", "settings", "is_folded"),
    [
        ([[0, 0, 1, 0, 2, 0]], {"pads": [1, 0]}, False),
        ([[0, 0, 1, 0, 0, 2]], {"pads": [1, 0]}, True),
        ([[0, 0, 0, 0, 0, 1], 0.0], {"auto_pad": "VALID", "strides": [2]}, True),
        ([[0, 0, 1, 0, 0, 2], 1.0], {}, False),
        ([[0, 0, -1, 0, 0, 2]], {}, False),
        ([[0, 0, 1, 0, 0, 2]], {"auto_pad": "SAME_UPPER"}, False),
    ],
)
def test_a_convolution_takes_over_a_pad_of_zeros(padding, settings, is_folded, tmp_path):
    net = Net()
    padded = net.Pad(net.input("x", noise(2, 4, 9)), *padding)
    model = net.model(net.Conv(padded, noise(3, 4 + padding[0][4], 3), **settings))
    assert ("Pad" not in rewritten(model, [net.feeds], tmp_path)) == is_folded


def test_a_reshape_or_expand_that_changes_nothing_goes(tmp_path):
    net = Net()
    x = tokens(net)
    model = net.model(net.Relu(net.Expand(net.Reshape(net.Tanh(x), net.Shape(x)), [1, 1, 12])))
    assert rewritten(model, TOKENS, tmp_path) == ["Tanh", "Relu"]


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(
            lambda net, x: net.Resize(x, "", np.float32([1, 1, 0.7, 0.7])),
            marks=pytest.mark.skipif(ort.RELEASE < (1, 28), reason="Its inference is right."),
        ),
        lambda net, x: net.MaxPool(
            x, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 0, 1], ceil_mode=1
        ),
    ],
)
def test_a_size_that_inference_gets_wrong_is_not_folded(layer, tmp_path):
    net = Net(opset=17)
    y = layer(net, net.input("x", noise(1, 2, 10, 5), ["batch", 2, 10, 5]))
    model = net.model(
        net.Add(y, net.Cast(net.ReduceProd(net.Shape(y, start=2)), to=TensorProto.FLOAT))
    )
    assert "Shape" in rewritten(model, [net.feeds], tmp_path)


def test_a_size_picks_a_column_of_a_table(tmp_path):
    net = Net()
    position = net.Sub(net.Gather(net.Shape(tokens(net)), 2), 11)
    model = net.model(net.Neg(net.Gather(np.arange(9).reshape(3, 3), position, axis=1)))
    assert rewritten(model, TOKENS, tmp_path) == []


def test_a_copy_stays_if_a_body_has_its_own_value_by_the_originals_name(tmp_path):
    net = Net()
    copy, infos = net.Identity(tokens(net)), helper.make_tensor_value_info
    formal = [infos("i", TensorProto.INT64, []), infos("on", TensorProto.BOOL, [])]
    nodes = [helper.make_node("Add", ["x", copy], ["sum"])]
    state, total = (infos(name, TensorProto.FLOAT, None) for name in ("x", "sum"))
    body = helper.make_graph(nodes, "body", [*formal, state], [formal[1], total])
    assert "Identity" in rewritten(net.model(net.Loop(3, "", "x", body=body)), TOKENS, tmp_path)


def test_a_float16_models_own_cast_still_overflows(tmp_path):
    net = Net()
    narrow = net.Cast(net.input("x", np.float32([[1, 1e9]])), to=TensorProto.FLOAT16)
    product = net.MatMul(narrow, np.float16([[1], [1]]))
    model = net.model(net.IsInf(net.Cast(narrow, to=TensorProto.FLOAT)), product)
    graph = prepare(open_model(model, tmp_path), [net.feeds], threads=1, freeze=False, rewrite=True)
    found = literal_session(whole_model(graph), tmp_path).run(None, net.feeds)
    assert graph.source is not None and found[0].tolist() == [[False, True]]


def test_repeated_arithmetic_on_sizes_is_done_once(tmp_path):
    net = Net()
    x = tokens(net)
    shapes = [net.Mul(size(net, x, axis), [2]) for axis in (1, 1, 0)]
    ops = rewritten(net.model(*map(net.ConstantOfShape, shapes)), TOKENS, tmp_path)
    assert [ops.count(op) for op in ("Shape", "Gather", "Mul", "ConstantOfShape")] == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("filters", "taps", "resize", "first"),
    [
        (4, 1, {"mode": "nearest"}, "Conv"),
        (6, 1, {"mode": "linear"}, "Conv"),
        (4, 1, {"mode": "cubic", "coordinate_transformation_mode": "align_corners"}, "Conv"),
        (7, 1, {"mode": "nearest"}, "Resize"),
        (4, 3, {"mode": "nearest"}, "Resize"),
    ],
)
def test_a_pointwise_layer_moves_in_front_of_an_upsampling(filters, taps, resize, first, tmp_path):
    net = Net()
    x = net.input("x", noise(1, 6, 5, 4), [None, 6, None, None])
    large = net.Resize(x, "", np.float32([1, 1, 2, 1.5]), **resize)
    model = net.model(net.Conv(large, noise(filters, 6, taps, taps), noise(filters)))
    assert rewritten(model, [net.feeds, {"x": noise(2, 6, 3, 7)}], tmp_path)[0] == first


@pytest.mark.parametrize(("last", "transposes"), [((4, "length"), True), (("length", 4), False)])
def test_keys_that_are_transposed_as_one_batch_need_one_transpose(last, transposes, tmp_path):
    net = Net()
    x = tokens(net)
    keys, length = net.Transpose(net.Reshape(x, [0, 0, 3, 4]), perm=[0, 2, 1, 3]), size(net, x, 1)
    flat = net.Transpose(net.Reshape(keys, net.Concat([-1], length, [4], axis=0)), perm=[0, 2, 1])
    sizes = (length if own == "length" else [own] for own in last)
    model = net.model(net.Reshape(flat, net.Concat(net.Shape(keys, end=2), *sizes, axis=0)))
    assert (rewritten(model, TOKENS, tmp_path) == ["Reshape", "Transpose"]) == transposes
