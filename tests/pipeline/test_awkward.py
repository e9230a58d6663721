"""Models as exporters write them. Each case gives its model, and feeds that it was not tuned on."""

import random
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import collage
from collage.confirm.accuracy import worst_error
from tests.nets import Net, noise, on_host
from tests.pipeline.backends import BACKENDS, GREEDY
from tests.strict import expecting

X = noise(3, 8)


def start(opset=20):
    """Every backend takes some of this, so that there are cuts around what follows."""
    net = Net(opset)
    x = net.input("x", X, ["rows", 8])
    return net, net.Tanh(net.Mul(net.Sigmoid(x), x), out="h")


def body(op, inputs, name):
    node = helper.make_node(op, inputs, [name], "same name")
    return helper.make_graph([node], name, [], [helper.make_empty_tensor_value_info(name)])


def control_flow():
    net, h = start()
    flag = net.input("flag", np.array(True))
    picked = net.If(
        flag, then_branch=body("Identity", [h], "yes"), else_branch=body("Sub", [h, "x"], "no")
    )
    step = onnx.parser.parse_graph(
        """step (int64 i, bool go, float[?, 8] sum) => (bool on, float[?, 8] next, float[?, 8] seen)
        { on = Identity(go)  next = Add(sum, h)  seen = Neg(next) }"""
    )
    trips = net.input("trips", np.array(2))
    total, seen = net.Loop(trips, "", picked, body=step, out=["total", "all"])
    later = {"x": noise(5, 8), "flag": np.array(False), "trips": np.array(3)}
    return net, net.model(net.Tanh(net.Neg(total)), seen), later


def odd_interface():
    """Outputs that are inputs, constants or used inside; a default; unused and empty inputs."""
    net, h = start()
    net.input("unused", np.int32([1]))
    past = net.input("past:0/ü", noise(0, 8), ["past", 8])
    net.constants += [numpy_helper.from_array(noise(8), name) for name in ("gain", "table")]
    net.inputs.append(helper.make_tensor_value_info("gain", TensorProto.FLOAT, [8]))
    joined = net.Concat(past, net.Mul(h, "gain"), axis=0)
    model = net.model("table", net.Clip(joined, "", 0.25, out="a b"), "x", h)
    model.graph.node.reverse()
    return net, model, net.feeds | {"gain": -noise(8), past: noise(2, 8)}


def odd_types():
    net, h = start()
    count = net.Div(net.Add(net.input("count", np.int64([1])), np.int64(7)), np.int64(3))
    small = net.Div(net.input("small", np.int32([9])), np.int32(3))
    byte = net.Add(net.input("byte", np.uint8([1])), np.uint8(200))
    half = net.Cast(net.Cast(net.Add(net.Floor(h), 2049.0), to=TensorProto.FLOAT16), to=1)
    mask = net.Cast(net.Cast(net.Relu("x"), to=TensorProto.BOOL), to=1)
    double = net.Exp(net.Cast("x", to=TensorProto.DOUBLE))
    number = net.Cast(net.input("text", np.array(["1.5"])), to=1)
    parts = net.SplitToSequence(h)
    scalar = net.Sqrt(net.Abs(net.ReduceSum(net.Mul(h, number), keepdims=0)))
    later = {"count": np.int64([2**40 + 1]), "small": np.int32([2**30 + 7])}
    later |= {"byte": np.uint8([100]), "x": X / 100}
    return net, net.model(count, small, byte, half, mask, double, parts, scalar), net.feeds | later


def data_dependent_shapes():
    net, h = start()
    found = net.Cast(net.NonZero(net.Greater("x", 0.5)), to=1)
    rows = net.Gather(net.Shape(h), np.int64([0]))
    folded = net.Reshape(h, net.Concat(rows, np.int64([2, -1]), axis=0))
    model = net.model(net.Sigmoid(net.Mul(found, 0.5)), net.Neg(net.Exp(folded)))
    return net, model, {"x": -abs(noise(6, 8))}


def untrue_declarations():
    """An output declared at the exporter's batch size, and one name for two sizes."""
    net, h = start()
    y = net.Sigmoid(net.Add(h, net.input("other", X, ["rows", 8])))
    model = net.model(y)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, [3, 8]))
    return net, model, {"x": noise(5, 8), "other": noise(1, 8)}


def old_opset():
    net, h = start(opset=8)
    cube = net.Reshape(net.Clip(h, min=-0.1, max=0.5), np.int64([-1, 2, 4]))
    model = net.model(net.Softmax(cube, axis=1))
    model.ir_version = 3
    for tensor in model.graph.initializer:
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(info)
    return net, model, {"x": noise(1, 8)}


def functions_private_ops_and_sparse_weights():
    net, h = start()
    values = numpy_helper.from_array(np.float32([2, 3]), "sparse")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1, 6])), [8])
    first = net.Leak(net.Add(h, "sparse"), domain="local", slope=0.5)
    product = net.FusedMatMul(first, noise(8, 8), domain="com.microsoft", alpha=0.5)
    model = net.model(net.Tanh(net.Leak(product, domain="local", slope=0.125)))
    model.graph.sparse_initializer.append(sparse)
    model.functions.append(
        onnx.parser.parse_function(
            """<domain: "local", opset_import: ["": 20]>
            Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
        )
    )
    model.opset_import.extend(helper.make_opsetid(name, 1) for name in ("local", "com.microsoft"))
    return net, model, {"x": noise(4, 8)}


def odd_windows_and_infinities():
    net = Net()
    x = net.input("x", noise(1, 16, 9, 9), ["n", 16, "height", "width"])
    plain = net.Conv(x, noise(16, 16, 3, 3), pads=[1, 1, 1, 1])
    odd = net.Conv(x, noise(4, 8, 3, 3), group=2, dilations=[2, 1], pads=[0, 2, 1, 0])
    pooled = net.MaxPool(plain, kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1)
    later = noise(2, 16, 8, 10)
    later[0, 0, 4, 4] = np.inf
    return net, net.model(pooled, odd), {"x": later}


def decoder_with_a_cache():
    net = Net()
    token = net.Gather(noise(10, 16), net.input("ids", np.int64([[3]]), [1, "new"]))
    past = net.input("past", noise(1, 4, 16), [1, "past", 16])
    present = net.Concat(past, net.MatMul(token, noise(16, 16) / 4), axis=1)
    scores = net.Mul(net.MatMul(token, net.Transpose(present, perm=[0, 2, 1])), 0.25)
    logits = net.MatMul(net.MatMul(net.Softmax(scores), present), noise(16, 10))
    prompt = {"ids": np.int64([[1, 5, 7]]), "past": noise(1, 0, 16)}
    return net, net.model(net.ArgMax(logits, axis=-1), logits, present), prompt


def tangle():
    """Layers that read any earlier ones: diamonds, dead nodes, and values with many readers."""
    net, h = start()
    values, draw = ["x", h], random.Random(0)
    layers = [
        lambda a, b: getattr(net, draw.choice(["Add", "Sub", "Mul", "Max"]))(a, b),
        lambda a, b: getattr(net, draw.choice(["Tanh", "Relu", "Softmax", "Erf"]))(a),
        lambda a, b: net.MatMul(a, noise(8, 8, seed=len(values)) / 3),
        lambda a, b: net.Sub(a, net.ReduceMean(b, np.int64([draw.randrange(2)]))),
        lambda a, b: net.Where(net.Less("x", 0.0), a, b),
    ]
    for _ in range(24):
        values.append(draw.choice(layers)(draw.choice(values[-3:]), draw.choice(values)))
    return net, net.model(*values[-3:]), {"x": noise(17, 8)}


def no_nodes():
    net = Net()
    return net, net.model(net.input("x", X)), {"x": -X}


CASES = [
    control_flow,
    odd_interface,
    odd_types,
    data_dependent_shapes,
    untrue_declarations,
    old_opset,
    functions_private_ops_and_sparse_weights,
    odd_windows_and_infinities,
    decoder_with_a_cache,
    tangle,
]


# Where the later feeds are declined by design, and the host answers.
DECLINED = {
    (data_dependent_shapes, "mnn"): "empty tensor",
    (decoder_with_a_cache, "mnn"): "empty tensor",
    (odd_windows_and_infinities, "mnn"): "huge values or NaN",
    (odd_windows_and_infinities, "openvino"): "huge values or NaN",
}


def run_bundle(case, folder, **options):
    """Returns the backends in the plan."""
    net, model, later = case()
    result = collage.optimize(model, inputs=net.feeds, threads=1, budget=1, **options)
    result.save(folder / "bundle")
    session = collage.load(folder / "bundle")
    for feeds in (net.feeds, later):
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-5
    host = onnxruntime.InferenceSession(model.SerializeToString())
    for get in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = ([(a.name, a.type) for a in getattr(s, get)()] for s in (session, host))
        assert ours == theirs
    return {region.backend for region in result.plan.regions}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_greedy_is_right(case, backend, tmp_path):
    reason = DECLINED.get((case, backend))
    caught = pytest.warns(RuntimeWarning, match=reason) if reason else nullcontext()
    with (
        expecting("declined") if (case, backend) == (odd_windows_and_infinities, "tvm") else caught
    ):
        assert backend in run_bundle(case, tmp_path, backends=[backend], **GREEDY)


@pytest.mark.usefixtures("onednn")
def test_greedy_is_right_on_the_library(tmp_path):
    assert "dnnl" in run_bundle(odd_windows_and_infinities, tmp_path, backends=["dnnl"], **GREEDY)


@pytest.mark.parametrize("case", [control_flow, odd_interface, no_nodes])
def test_the_default_is_right(case, tmp_path):
    assert run_bundle(case, tmp_path) <= {"ort", *BACKENDS}
