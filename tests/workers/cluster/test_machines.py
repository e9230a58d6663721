from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest

from collage.backends.registry import with_backends
from collage.plan.target import Target
from collage.workers.cluster.machines import left_out, this_machine
from collage.workers.cluster.parcel import pack, unpack

TARGET = with_backends(Target(threads=1), ["tvm", "openvino"])
HERE = this_machine(TARGET)


def with_version(backend, version):
    return replace(HERE, versions={**HERE.versions, backend: version})


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (replace(HERE, cpu="Other 9000"), "it is Other 9000"),
        (replace(HERE, isa="other"), "with other"),
        (replace(HERE, cores=0), "too few cores"),
        (replace(HERE, source="older"), "its Collage differs"),
        (replace(HERE, unavailable={"tvm": "no C compiler"}), "'tvm' cannot run there: no C"),
        (with_version("ort", "1.0"), "it has onnxruntime 1.0"),
        (with_version("tvm", "0.1"), "it has apache-tvm 0.1"),
        (with_version("openvino", "2020"), "differ from those of the machines in use"),
        (replace(HERE, identities={**HERE.identities, "openvino": "GPU"}), "or devices differ"),
    ],
)
def test_an_unlike_machine_is_left_out(other, reason):
    reasons = left_out({"other": other, "a": HERE, "b": replace(HERE, cores=64)}, TARGET)
    assert list(reasons) == ["other"] and reason in reasons["other"]


def test_an_engine_need_not_match_this_machines():
    assert not left_out({"a": with_version("openvino", "2020")}, TARGET)


def test_a_tie_between_kinds_does_not_depend_on_the_nodes_order():
    machines = [(version, with_version("openvino", version)) for version in "123"]
    (losers,) = {frozenset(left_out(dict(order), TARGET)) for order in permutations(machines)}
    assert len(losers) == 2


def test_only_paths_inside_the_workspace_move():
    paths = [Path("/here"), Path("/here/plan 1/model.onnx"), Path("/hereafter"), "/here"]
    moved = unpack(pack(paths, Path("/here")), Path("/there"))
    assert moved == [Path("/there"), Path("/there/plan 1/model.onnx"), *paths[2:]]
