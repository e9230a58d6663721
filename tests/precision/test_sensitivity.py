import numpy as np
import pytest

from collage.confirm.untuned import Cases
from collage.graph.region import Region
from collage.precision.sensitivity import _local
from tests.nets import Net, graph_of, noise


@pytest.mark.parametrize("loudness", [1, 1e4])
def test_a_loud_first_token_hides_no_error(loudness, tmp_path):
    net = Net()
    model = net.model(net.Neg(net.input("x", noise(1, 128, 64)), out="y"))
    region, exact = Region.whole(graph_of(model, net.feeds, tmp_path)), noise(1, 128, 64)
    exact[0, 0] *= loudness
    rounded = exact + np.float32(0.01) * noise(1, 128, 64, seed=1)
    local = _local(region, Cases([net.feeds], [], False), [[rounded]], [{"y": exact}])
    assert 0.5e-4 < local.error < 1.1e-4
