import numpy as np
import onnx
import pytest
from onnx import TensorProto

import collage
from collage.confirm.accuracy import worst_error
from tests.nets import Net, noise, on_host


def half(*shape):
    return (noise(*shape) / 8).astype(np.float16)


def classifier(net, x):
    features = net.Relu(net.Conv(x, half(16, 16, 3, 3), half(16), pads=[1] * 4))
    pooled = net.Flatten(net.GlobalAveragePool(net.Add(features, x)))
    return net.Softmax(net.MatMul(net.LayerNormalization(pooled, half(16)), half(16, 64)))


def test_a_whole_fp16_model_keeps_its_types_and_runs_on_kernels(tmp_path):
    net = Net()
    model = net.model(classifier(net, net.input("x", half(1, 16, 8, 8), ["batch", 16, 8, 8])))
    sample = {"x": noise(1, 16, 8, 8)}  # converted, as only last digits are lost
    result = collage.optimize(model, inputs=sample, strategy="greedy", threads=1, budget=1)
    result.save(tmp_path)
    feeds = {"x": half(3, 16, 8, 8)}
    [found] = collage.load(tmp_path).run(None, feeds)
    assert found.dtype == np.float16
    assert {"conv", "product", "chain"} <= {region.label for region in result.plan.regions}
    np.testing.assert_array_max_ulp(found, *on_host(model, feeds), maxulp=1)
    source = onnx.load(tmp_path / "source.onnx")
    own = source.graph.node[-len(model.graph.node) :]  # Those before them derive the weights.
    assert [(n.op_type, n.input) for n in own] == [(n.op_type, n.input) for n in model.graph.node]


def test_the_host_alone_gets_the_model_as_it_came(tmp_path):
    net = Net()
    model = net.model(classifier(net, net.input("x", half(1, 16, 8, 8))))
    collage.optimize(model, inputs=net.feeds, backends="ort", threads=1, budget=1).save(tmp_path)
    assert "Cast" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    np.testing.assert_equal(collage.load(tmp_path).run(None, net.feeds), on_host(model, net.feeds))


@pytest.mark.parametrize("backend", ["tvm", "openvino"])
def test_other_backends_take_the_float_parts_around_an_fp16_body(backend, tmp_path):
    net = Net()
    x = net.Tanh(net.input("x", noise(1, 16, 8, 8), ["batch", 16, 8, 8]))
    body = classifier(net, net.Cast(x, to=TensorProto.FLOAT16))
    model = net.model(net.Tanh(net.Cast(body, to=TensorProto.FLOAT)))
    options = {"strategy": "greedy", "estimator": "mock", "threads": 1, "budget": 1}
    result = collage.optimize(model, inputs=net.feeds, backends=backend, **options)
    assert backend in result.shares, result.notes
    result.save(tmp_path)
    feeds = {"x": noise(3, 16, 8, 8)}
    assert worst_error(collage.load(tmp_path).run(None, feeds), on_host(model, feeds)) < 1e-3
