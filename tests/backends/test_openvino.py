import numpy as np
import pytest
from onnx import TensorProto

from collage.backends.openvino import OpenVino
from collage.graph.region import Region
from collage.plan.target import BackendSpec, Target
from tests.nets import Net, graph_of, noise

IMAGE, IDS = noise(1, 2, 6, 6), np.int64([0, 1])
POOL = {"strides": [2, 2], "ceil_mode": 1}
SCALES = np.float32([1, 1, 0.5, 0.5])

OFFERED = {
    "lookup": (IDS, lambda n, x: n.Gather(IMAGE, x, axis=1)),
    "sizes": (IMAGE, lambda n, x: n.Mul(n.Shape(x), np.int64(2))),
    "open slice": (IMAGE, lambda n, x: n.Slice(x, np.int64([0]), np.int64([2**63 - 1]))),
    "moved bytes": (IDS.astype(np.uint8), lambda n, x: n.Concat(x, x, axis=0)),
    "pool": (IMAGE, lambda n, x: n.MaxPool(x, kernel_shape=[3, 3], **POOL)),
    "resize": (IMAGE, lambda n, x: n.Resize(x, "", SCALES, mode="linear")),
}
DECLINED = {
    "int64": (IDS, lambda n, x: n.Add(x, x)),
    "int32": (IDS.astype(np.int32), lambda n, x: n.Div(x, np.int32(3))),
    "uint8": (IDS.astype(np.uint8), lambda n, x: n.Add(x, x)),
    "float64": (IMAGE.astype(np.float64), lambda n, x: n.Neg(x)),
    "large sizes": (IMAGE, lambda n, x: n.Mul(n.Shape(x), np.int64(2**30))),
    "cast": (IMAGE, lambda n, x: n.Cast(x, to=TensorProto.BOOL)),
    "overhanging pool": (IMAGE, lambda n, x: n.MaxPool(x, kernel_shape=[1, 1], **POOL)),
    "antialias": (IMAGE, lambda n, x: n.Resize(x, "", SCALES, mode="linear", antialias=1)),
    "unlisted": (IMAGE, lambda n, x: n.ReduceMax(x)),
    "random": (IMAGE, lambda n, x: n.Dropout(x, 0.5, np.array(True))),
}


@pytest.mark.parametrize("name", OFFERED | DECLINED)
def test_it_offers_only_what_it_computes_as_the_host_does(name, tmp_path):
    sample, add_nodes = (OFFERED | DECLINED)[name]
    net = Net()
    graph = graph_of(net.model(add_nodes(net, net.input("x", sample))), net.feeds, tmp_path)
    offers = OpenVino(BackendSpec("openvino"), Target()).rule().offers(Region.whole(graph))
    assert any(graph.nodes[-1] in offer.region.nodes for offer in offers) == (name in OFFERED)
