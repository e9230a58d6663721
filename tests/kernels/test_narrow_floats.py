import numpy as np
import pytest

from tests.kernels.harness import backend_for, kernel, offered, runnable_isas
from tests.kernels.test_grouped import dense, relative_error
from tests.nets import noise


@pytest.mark.parametrize("isa", runnable_isas())
def test_each_weight_keeps_sixteen_bits(isa):
    weights = noise(330, 320) * np.float32(10) ** (8 * noise(330, 320, seed=1)).clip(-25, 25)
    weights[::3, ::5] = 0
    model, feeds = dense(weights, noise(1, 330))
    with kernel(model, feeds, "product", isa=isa, micro_kernel="float24") as run:
        found = run({"x": np.eye(330, dtype=np.float32)})
        np.testing.assert_allclose(found, weights, rtol=2**-16)
        assert not np.array_equal(found, weights)
        for rows in (1, 2, 5):
            assert np.array_equal(run({"x": np.eye(rows, 330, 7, np.float32)}), found[7 : 7 + rows])


def test_the_error_of_a_product():
    weights, x = noise(512, 256), noise(1, 512)
    with kernel(*dense(weights, x), "product", micro_kernel="float24") as run:
        assert relative_error(run({"x": x}), x.astype(float) @ weights) < 8e-6


@pytest.mark.parametrize(
    ("rows", "change", "is_offered"),
    [(1, np.array, True), (50, np.array, False), (1, np.rint, False), (1, lambda w: w / 0, False)],
)
def test_only_few_rows_get_it_and_only_if_nothing_is_narrower(rows, change, is_offered, tmp_path):
    with np.errstate(all="ignore"):
        model, feeds = dense(change(noise(512, 256)), noise(rows, 512))
    variants = (c.variant for c in offered(model, feeds, "product", tmp_path, backend_for()))
    assert any(("micro_kernel", "float24") in own for own in variants) == is_offered
