import numpy as np
import pytest
from onnx import TensorProto, helper

from collage import InputError
from collage.graph.extract import extract
from collage.graph.graph import Value
from collage.graph.host import literal_session
from collage.graph.prepare import kept_shapes, open_model, prepare, prepare_again
from collage.graph.region import Region
from tests.nets import Net, graph_of, noise

WEIGHT = noise(32, 32)


def layer(weight=WEIGHT, name="x"):
    net = Net()
    x = net.input(name, noise(2, 32), ["batch", 32])
    product = net.MatMul(x, net.Transpose(weight), out="product")
    return net.model(net.Tanh(net.Relu(product, out="hidden"), out="y")), net.feeds


def test_constants_are_folded_and_nodes_sorted(tmp_path):
    model, feeds = layer()
    model.graph.node.reverse()
    graph = graph_of(model, feeds, tmp_path)
    assert [node.op for node in graph.nodes] == ["MatMul", "Relu", "Tanh"]
    np.testing.assert_array_equal(graph.nodes[0].inputs[1].array(), WEIGHT.T)


def test_observed_shapes_are_not_proven(tmp_path):
    model = open_model(layer()[0], tmp_path)
    graph = prepare(model, [{"x": noise(2, 32)}, {"x": noise(5, 32)}], threads=1, freeze=False)
    hidden = graph.values["hidden"]
    assert (hidden.dims, hidden.observed) == (("batch", 32), ((2, 32), (5, 32)))
    assert prepare_again(model, kept_shapes(graph), freeze=False).fingerprint == graph.fingerprint


def test_freezing_proves_the_samples_shapes(tmp_path):
    model, feeds = layer()
    graph = prepare(open_model(model, tmp_path), [feeds], threads=1, freeze=True)
    assert graph.values["hidden"].static_shape == (2, 32)


def test_an_extracted_region_runs_at_other_sizes(tmp_path):
    region = Region.of(graph_of(*layer(), tmp_path), [0, 1])
    x = noise(7, 32)
    [hidden] = literal_session(extract(region), tmp_path).run(["hidden"], {"x": x})
    np.testing.assert_allclose(hidden, np.maximum(x @ WEIGHT.T, 0), atol=1e-5)


def test_fingerprints_leave_out_names_and_weights(tmp_path):
    first, renamed, wider = (
        graph_of(*model, tmp_path).fingerprint
        for model in (layer(), layer(-WEIGHT, "z"), layer(noise(48, 32)))
    )
    assert first == renamed != wider


def test_a_sample_that_the_model_fails_on_is_the_inputs_fault(tmp_path):
    net = Net()
    model = net.model(net.Gather(WEIGHT, net.input("ids", np.int64([99]))))
    with pytest.raises(InputError, match="fails on sample 1"):
        graph_of(model, net.feeds, tmp_path)


def declaring(dims, hidden):
    model, feeds = layer()
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, dims))
    model.graph.value_info.append(
        helper.make_tensor_value_info("hidden", TensorProto.FLOAT, hidden)
    )
    return model, feeds


@pytest.mark.parametrize(
    ("dims", "hidden", "for_the_host"),
    [
        ([-1, 32], [-1, 32], (None, 32)),
        ([None, 32], [2, 32], (None, None)),
        (["batch", 32], [2, None], (None, None)),
        (["batch", 32], ["batch", 32], ("batch", 32)),
    ],
)
def test_a_declared_size_is_not_proven(dims, hidden, for_the_host, tmp_path):
    graph = graph_of(*declaring(dims, hidden), tmp_path)
    assert not any(isinstance(graph.values[name].dims[0], int) for name in ("x", "hidden", "y"))
    (kept,) = (info for info in graph.shell.graph.value_info if info.name == "hidden")
    assert Value("hidden", kept.type).dims == for_the_host


def test_a_plan_may_leave_out_the_shapes_that_the_model_declares(tmp_path):
    model = open_model(declaring(["batch", 32], [2, 32])[0], tmp_path)
    graph = prepare_again(model, {"x": ((2, 32),), "product": ((2, 32),)}, freeze=False)
    assert graph.values["hidden"].observed == graph.values["y"].observed == ((2, 32),)


@pytest.mark.parametrize(
    ("add_table", "kept"),
    [
        (lambda net: net.Cast(net.Neg(WEIGHT), to=TensorProto.BFLOAT16), "Cast"),
        (lambda net: net.Gather(net.Neg(WEIGHT), net.Abs(np.int64([99]))), "Gather"),
    ],
)
def test_a_constant_that_cannot_be_folded_stops_no_other(add_table, kept, tmp_path):
    net = Net()
    product = net.MatMul(net.input("x", noise(2, 32)), net.Transpose(WEIGHT))
    row = net.Gather(add_table(net), net.input("row", np.int64([0])))
    model = open_model(net.model(net.Add(product, net.Cast(row, to=TensorProto.FLOAT))), tmp_path)
    ops = [node.op_type for node in model.proto.graph.node]
    assert sorted(ops) == sorted([kept, "Gather", "Cast", "MatMul", "Add"])


def test_the_cast_of_an_early_output_stays_beside_its_input(tmp_path):
    net = Net()
    early = net.Relu(net.input("x", noise(2, 3)))
    model = net.model(net.Sin(net.Cos(early)), net.Cast(early, to=TensorProto.FLOAT16))
    ops = [node.op for node in graph_of(model, net.feeds, tmp_path).nodes]
    assert ops == ["Relu", "Cast", "Cos", "Sin"]
