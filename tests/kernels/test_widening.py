"""Narrow weights, which are widened a piece at a time for a prompt and in registers for a step."""

import numpy as np
import pytest

from collage.graph.prepare import open_model, prepare
from collage.graph.region import Region
from collage.kernels.family import Unsupported
from collage.rules import Offer
from tests.kernels.harness import assert_agrees, backend_for, kernel, reference, runnable_isas
from tests.kernels.test_paired import product_of
from tests.kernels.test_product import TOLERANCE
from tests.nets import noise

pytestmark = pytest.mark.skipif("avx2" not in runnable_isas(), reason="it needs AVX2")

NARROWED = {
    "bfloat16": lambda w: (w.view(np.uint32) & 0xFFFF0000).view(np.float32),
    "float16": lambda w: w.astype(np.float16).astype(np.float32),
    "float24": lambda w: w,
}


def widened(model, feeds, algorithm, row, isa="avx2"):
    rows, vectors = (5, 2) if isa == "avx2" else (7, 3)
    knobs = {"algorithm": algorithm, "rows": rows, "vectors": vectors, "block": 70}
    return kernel(model, feeds, "product", isa=isa, micro_kernel=row, **knobs)


@pytest.mark.parametrize(
    ("algorithm", "row", "depth", "columns"),
    [
        ("widened", "bfloat16", 1601, 37),
        ("widened_pairs", "float16", 75, 128),
        ("widened_pairs", "float24", 1601, 128),
    ],
)
def test_any_number_of_rows(algorithm, row, depth, columns, pairing_isa):
    scales = np.float32(2) ** (np.arange(depth) % 3)[:, None] * 3 ** (np.arange(columns) % 2)
    model, feeds = product_of(NARROWED[row](np.float32(noise(depth, columns) * scales)))
    cases = [{"x": noise(rows, depth)} for rows in (1, 2, 31, 32, 33, 150)]
    tolerance = 2**-16 if row == "float24" else TOLERANCE
    with widened(model, feeds, algorithm, row, pairing_isa) as run:
        assert_agrees(run, [(own, reference(model, own)) for own in cases], tolerance)


def test_only_a_prompt_is_paired():
    model, feeds = product_of(NARROWED["bfloat16"](noise(64, 32)))
    feeds["x"][0, 0] = np.nan
    with widened(model, feeds, "widened_pairs", "bfloat16") as run:
        assert np.isnan(run({"x": feeds["x"][:2]})).all(axis=1).tolist() == [True, False]
        with pytest.raises(Exception, match="declined"):
            run(feeds)


def test_floats_are_refused():
    model, feeds = product_of(noise(64, 32))
    with pytest.raises(Unsupported, match="narrow"), widened(model, feeds, "widened", "float32"):
        pass


@pytest.mark.parametrize(
    ("rows", "expected"), [((1,), ["packed"]), ((1, 100), ["widened", "widened_pairs"])]
)
def test_what_a_decoder_is_offered(rows, expected, tmp_path):
    model, _ = product_of(noise(512, 256))
    samples = [{"x": noise(count, 512)} for count in rows]
    graph = prepare(open_model(model, tmp_path), samples, threads=1, freeze=False)
    variants = map(dict, backend_for("avx2").variants(Offer(Region.whole(graph), "product")))
    assert [v["algorithm"] for v in variants if v["micro_kernel"] == "float24"] == expected
