from dataclasses import replace

import pytest

from collage.graph.region import Region
from collage.kernels.family import Unsupported, need_whole
from tests.kernels.harness import backend_for, offered
from tests.nets import Net, noise


@pytest.mark.parametrize("fault", ["not read 'gain'", "not compute 'inner'", "not write 'y'"])
def test_a_call_must_account_for_its_whole_region(fault, tmp_path):
    net, backend = Net(), backend_for()
    inner = net.Mul(net.input("x", noise(4, 32)), net.input("gain", noise(32)), out="inner")
    model = net.model(net.Tanh(inner, out="y"))
    candidate, *_ = offered(model, net.feeds, "chain", tmp_path, backend)
    graph, call = candidate.region.graph, backend.call(candidate)
    changes = {
        "read": {"inputs": {"x": graph.values["x"]}},
        "compute": {"inputs": {**call.inputs, "inner": graph.values["inner"]}},
        "write": {"outputs": {}},
    }
    with pytest.raises(Unsupported, match=fault):
        need_whole(Region.whole(graph), replace(call, **changes[fault.split()[1]]))
