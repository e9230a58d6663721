import numpy as np
import pytest

import collage
from collage.confirm.accuracy import worst_error
from collage.cost import Seconds
from tests.bundle.test_plain_path import session_for
from tests.kernels.harness import backend_for, kernel, offered, refusal, runnable_isas
from tests.kernels.test_rungs import assert_rounds
from tests.nets import Net, noise, on_host
from tests.strict import expecting


def projections(biased=(True, False, True), depth=200, columns=208, opset=20):
    net = Net(opset)
    x, outputs = net.input("x", noise(1, 100, depth), [None, None, depth]), []
    for seed, (has_bias, width) in enumerate(np.broadcast(biased, columns)):
        y = net.MatMul(x, noise(depth, width, seed=seed) / np.float32(depth**0.5))
        outputs.append(net.Add(noise(width, seed=seed), y) if has_bias else y)
    return net.model(*outputs), net.feeds


def others(depth=200):
    return [{"x": noise(*shape, depth)} for shape in [(1, 100), (1, 1), (3, 71)]]


def test_each_variant_fills_each_output(tmp_path):
    model, feeds = projections()
    for variant in range(len(offered(model, feeds, "siblings", tmp_path, backend_for())[:4])):
        with kernel(model, feeds, "siblings", variant) as run:
            assert max(worst_error(run(own), on_host(model, own)) for own in others()) < 4e-6


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(
    ("biased", "columns"), [((False, False), 48), ((True, False, True, True), (16, 112, 16, 48))]
)
def test_two_or_four(biased, columns, isa):
    model, feeds = projections(biased, 40, columns)
    with kernel(model, feeds, "siblings", isa=isa) as run:
        assert max(worst_error(run(own), on_host(model, own)) for own in others(40)) < 2e-6


@pytest.mark.skipif("avx2" not in runnable_isas(), reason="it names a rung of AVX2")
def test_a_conditioned_rung(tmp_path):
    model, feeds = projections(depth=256)
    first, *_ = offered(model, feeds, "siblings", tmp_path, backend_for("avx2"), "int8")
    assert ("conditioned", 1) in first.variant
    with kernel(model, feeds, "siblings", isa="avx2", rung="int8") as run:
        for found, expected in zip(run(feeds), on_host(model, feeds), strict=True):
            assert_rounds(found, expected, "int8")


def test_an_output_that_would_share_a_vector_is_refused(tmp_path):
    reason = refusal(*projections(columns=30), "siblings", tmp_path)
    assert reason == "its columns do not fill vectors"


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_the_plain_path_has_the_joined_weights_and_no_copy(opset, tmp_path):
    model, feeds = projections(depth=256, columns=(128, 512, 128), opset=opset)
    session = session_for(model, feeds, tmp_path)
    feeds["x"][0, 3, 5] = np.inf
    with expecting("declined 1 layers"):
        assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-5
    assert (tmp_path / "model.onnx.kernels").stat().st_size < 1.1 * 3 * 256 * 256 * 4


@pytest.mark.parametrize(("joined", "winner"), [(2.9, "siblings"), (3.1, "product")])
def test_the_price_decides_between_one_product_and_three(joined, winner):
    class Prices:
        def estimate(self, candidates):
            prices = {"siblings": joined, "product": 1.0}
            return {c: Seconds(prices.get(c.label, 9.0)) for c in candidates}

    model, feeds = projections()
    plan = collage.partition(model, inputs=feeds, backends="tvm", estimator=Prices())
    assert {region.label for region in plan.regions} == {winner}
