import json

import pytest

from collage import InputError
from collage.plan.plan import Plan, PlannedRegion, Refusal, read_plan
from collage.plan.target import BackendSpec, Target

PLAN = Plan(
    "ab12",
    Target(backends=(BackendSpec("npu", "2", ("Relu",), 3, settings={"taps": False}),)),
    (PlannedRegion("npu", ("a", 'ü"'), "pair", {"tile": 4}, 0.0), PlannedRegion("ort", ("c",))),
    estimated_cost=1.5,
    refused=(Refusal("npu", ("c",), "too small"),),
    shapes={"x": ((1, 2), (1, 3))},
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_comes_back_as_it_was_saved(tmp_path, encoding):
    path = tmp_path / "plan.json"
    PLAN.save(path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert read_plan(path) == read_plan(tmp_path) == PLAN


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("", "not valid JSON"),
        ("[1]", "not a JSON object"),
        pytest.param("[" * 100_000, "not a plan", id="nested"),
        ("{}", "it has no 'format'"),
        ({"format": 2}, "upgrade Collage"),
        ({"frozen": "false"}, "must be true or false"),
        ({"estimated_cost": "1"}, "must be a number"),
        ({"regions": ["a"]}, "not a JSON object"),
        ({"regions": [{"nodes": ["a"]}]}, "it has no 'backend'"),
        ({"regions": [{"backend": "ort", "nodes": "ab"}]}, "must be a list"),
        ({"regions": [{"backend": "ort", "nodes": [1]}]}, "names in quotes"),
        ({"regions": [{"backend": "ort", "node": ["a"]}]}, "Did you mean 'nodes'"),
        ({"shapes": {"x": [["wide"]]}}, "not a plan"),
        ({"estimated_cost": float("nan")}, "NaN is not a JSON number"),
        ({"format": "1"}, "must be a whole number"),
        ({"target": {"threads": 0}}, "threads is 0"),
    ],
)
def test_junk_is_refused_with_the_cause(tmp_path, change, cause):
    path = tmp_path / "plan.json"
    path.write_text(change if isinstance(change, str) else json.dumps(PLAN.to_json() | change))
    with pytest.raises(InputError, match=cause):
        read_plan(path)
