import onnx
import pytest

from collage.plan.machine import this_isa
from tests.bundles import built, saved


@pytest.mark.skipif(not this_isa().block, reason="the host has no blocked layout here")
def test_the_host_goes_on_fusing_behind_a_blocked_kernel(tmp_path):
    assert built("kernel").plan.regions[0].variant["blocked"]
    nodes = onnx.load(saved("kernel", tmp_path) / "model.onnx", load_external_data=False).graph.node
    ops = [node.op_type for node in nodes]
    assert ops[:3] == ["ReorderInput", "Kernel", "Conv"]
    assert not {"ReorderInput", "MaxPool", "Add", "Relu"} & set(ops[3:])
    kernel, conv = nodes[1:3]
    assert conv.input[0] == conv.input[3] == kernel.output[0]
    assert onnx.helper.get_node_attr_value(conv, "activation") == b"Relu"
