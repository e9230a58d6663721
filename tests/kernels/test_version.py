"""Editing one family keeps the others' cached measurements."""

import shutil
from pathlib import Path

import pytest

import collage.kernels
from collage.cost.runner import open_runner
from collage.kernels import version
from collage.plan.target import BackendSpec, Target

MULTIPLYING = {"attention", "conv", "product", "quantized", "recurrent", "bottleneck", "siblings"}
MULTIPLYING |= {"cached", "nbits"}


@pytest.mark.parametrize(
    ("edited", "affected"),
    [
        ("families/attention.py", {"attention"}),
        ("codegen/chain.py", {"chain"}),
        ("families/conv_tuning.py", {"conv"}),
        ("codegen/product/strassen.py", {"product", "siblings"}),
        ("codegen/conv/outputs.py", {"conv", "quantized"}),
        ("codegen/gemm/macro_kernel.py", MULTIPLYING),
        ("codegen/builder.py", {*MULTIPLYING, "depthwise", "chain", "shapes"}),
        ("packed.c", {*MULTIPLYING, "depthwise", "chain", "shapes"}),
    ],
)
def test_an_edit_outdates_just_the_families_that_depend_on_it(edited, affected, tmp_path, request):
    def contexts():
        version.version_of.cache_clear()
        labels = [*runner.backends["tvm"].families(), None]
        return {label: runner.context("tvm", label) for label in labels}

    request.addfinalizer(version.version_of.cache_clear)
    copy = shutil.copytree(Path(collage.kernels.__file__).parent, tmp_path / "kernels")
    target = Target(backends=(BackendSpec("tvm"),))
    with (
        open_runner(target, tmp_path, tmp_path, None, 0) as runner,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(version, "_HERE", copy)
        before = contexts()
        (copy / edited).write_text((copy / edited).read_text() + "\n")
        after = contexts()
    assert {label for label in before if before[label] != after[label]} == {*affected, None}
