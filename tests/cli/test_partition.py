"""The situations of Apache TVM's Collage and BYOC tests, through the command line."""

import json

import onnx
import pytest

from collage.cli.main import main
from tests.search.tiny import CHAIN, DIAMOND, model_of, target_text

ONE = "a=Relu(x)"
MIDDLE = "a=Relu(x) b=Abs(a) c=Relu(b) d=Add(b,c)"
WHOLE_DIAMOND = "a=Relu(x) b=Relu(a) c=Add(a,b) d=Add(b,c)"

# The graph; its outputs; the depth and cost of `wide` and of `narrow`; the least cost; and each
# placement that reaches it, as the backend's initial for each node.
SEARCHES = {
    "one_op_wide_cheaper": (ONE, "", (8, 1), (8, 2), 1, "w"),
    "one_op_narrow_cheaper": (ONE, "", (8, 2), (8, 1), 1, "n"),
    "unsupported_op_in_the_middle": (MIDDLE, "", (1, 2), (3, 1), 4.9, "nwnn"),
    "no_fusion_at_depth_1": (MIDDLE, "", (1, 2), (1, 1), 5, "nwnn"),
    "wide_depth_1": (CHAIN, "", (1, 100), (1, 99), 297, "nnn"),
    "wide_depth_2": (CHAIN, "", (2, 100), (1, 99), 289, "nww wwn"),
    "wide_depth_3": (CHAIN, "", (3, 100), (1, 99), 271, "www"),
    "narrow_depth_2": (CHAIN, "", (1, 99), (2, 100), 289, "nnw wnn"),
    "narrow_depth_3": (CHAIN, "", (1, 99), (3, 100), 271, "nnn"),
    "every_value_is_an_output": ("a=Relu(x) b=Relu(a) c=Abs(b)", "a b", (2, 2), (2, 1), 4, "nnw"),
    "two_branches_into_concat": (
        "a=Relu(x) b=Relu(y) c=Concat(a,b)",
        "",
        (3, 2),
        (5, 1),
        2.71,
        "nnn",
    ),
    "whole_diamond": (WHOLE_DIAMOND, "", (4, 2), (4, 1), 3.439, "nnnn"),
}


def wide_and_narrow(wide, narrow):
    offered = {"wide": (["*"], *wide), "narrow": (["Relu", "Add", "Concat"], *narrow)}
    return [
        {"name": name, "ops": ops, "max_depth": depth, "max_exits": 1, "mock_cost": cost}
        for name, (ops, depth, cost) in offered.items()
    ]


@pytest.fixture
def partition(tmp_path, capsys):
    """Gives the plan, or for status 2 the message."""

    def run(text, tables, *words, outputs=""):
        model, target, plan = (tmp_path / name for name in ("m.onnx", "t.toml", "plan.json"))
        onnx.save(model_of(text, outputs)[0], model)
        target.write_text(target_text(*tables))
        call = ["partition", model, "-o", plan, "--target", target, "--estimator", "mock", *words]
        status = main(list(map(str, call)))
        assert status in (0, 2)
        return capsys.readouterr().err if status else json.loads(plan.read_text())

    return run


def regions(plan):
    return {"".join(sorted(region["nodes"])): region["backend"] for region in plan["regions"]}


@pytest.mark.parametrize("case", SEARCHES)
def test_search_finds_the_least_cost(partition, case):
    text, outputs, wide, narrow, cost, placements = SEARCHES[case]
    plan = partition(text, wide_and_narrow(wide, narrow), "--no-prune", outputs=outputs)
    nodes = sorted((node, r["backend"][0]) for r in plan["regions"] for node in r["nodes"])
    assert plan["estimated_cost"] == pytest.approx(cost)
    assert "".join(initial for _, initial in nodes) in placements.split()
    assert plan["search"]["exact"]


def test_pruning_leaves_two_estimates_of_the_whole_diamond(partition):
    plan = partition(WHOLE_DIAMOND, wide_and_narrow((4, 2), (4, 1)))
    assert regions(plan) == {"abcd": "narrow"}
    assert plan["search"]["offered"] > plan["search"]["kept"] == plan["search"]["measured"] == 2


@pytest.mark.parametrize(
    ("text", "ops", "expected"),
    [
        (DIAMOND, {"accel": "Abs Relu Add"}, {"ab": "accel", "c": "ort", "d": "accel"}),
        (
            "a=Relu(x) b=Add(a,x)",
            {"first": "Relu", "second": "Relu Add"},
            {"a": "first", "b": "second"},
        ),
    ],
)
def test_greedy(partition, text, ops, expected):
    tables = [{"name": name, "ops": listed.split()} for name, listed in ops.items()]
    assert regions(partition(text, tables, "--strategy", "greedy")) == expected


@pytest.mark.parametrize("strategy", ["search", "greedy"])
@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ("b=ort", {"a": "wide", "b": "ort", "c": "wide"}),
        ("[bc]=narrow", {"a": "wide", "bc": "narrow"}),
        ("Rel*=narrow", {"abc": "narrow"}),
    ],
)
def test_pins_are_obeyed_where_they_are_slower(partition, strategy, pin, expected):
    tables = wide_and_narrow((8, 1), (8, 5))
    assert regions(partition(CHAIN, tables, "--pin", pin, "--strategy", strategy)) == expected


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ("Rleu=wide", "matches no node's name, output or op type. Did you mean 'Relu'?"),
        ("a=wid", "Did you mean 'wide'?"),
        ("Abs=narrow", "Abs 'b' cannot be placed on narrow: narrow offers no region with it"),
        ("a=wide Relu=narrow", "matches Relu 'a', which another pin puts on wide"),
        ("a=wide a=narrow", "a is pinned to both wide and narrow"),
        ("Relu", "is not GLOB=BACKEND"),
    ],
)
def test_a_bad_pin_says_which_node_and_why(partition, pins, message):
    words = [f"--pin={pin}" for pin in pins.split()]
    assert message in partition(MIDDLE, wide_and_narrow((8, 1), (8, 1)), *words)


def test_a_refusal_is_recorded_once_with_its_reason(partition):
    table = {"name": "npu", "ops": ["MatMul", "Relu"], "needs_multiply_accumulate": True}
    plan = partition("a=MatMul(x,y) b=Relu(a) c=Abs(b) d=Relu(c) e=Relu(d)", [table])
    assert regions(plan) == {"ab": "npu", "cde": "ort"}
    reason = "it has no multiply-accumulate work"
    refusal = {"backend": "npu", "nodes": ["d", "e"], "reason": reason, "kind": "rejected"}
    assert plan["refused"] == [refusal]
