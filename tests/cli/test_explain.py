import copy
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import collage
from collage.cli.main import main
from collage.confirm.comparison import Entry
from collage.cost.timing import Ratio
from tests.bundles import saved
from tests.report.plans import RACE, against_host, as_released, layers, plan_for, raced, unpriced
from tests.search.tiny import model_of


@pytest.fixture(scope="module")
def plan():
    return raced(plan_for())


@pytest.fixture
def explain(plan, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plan.save("plan.json")

    def run(line, status=0):
        assert main(["explain", *line.split()]) == status
        printed = capsys.readouterr()
        if "--json" in line:
            return json.loads(printed.out)
        return " ".join((printed.err if status else printed.out).split())

    return run


def test_the_terminal_shows_regions_cuts_refusals_and_the_prediction(explain):
    printed = explain("plan.json")
    assert "3 ort 20 83.7% - Abs, Neg d +1 2 slow 2 8.4% ort +400.0% Tanh c" in printed
    for part in ("2 tensors (800 bytes)", "picky 1 d", "this plan 23.9 40.00 ms", "1.90-2.20"):
        assert part in printed
    assert "Relu 'a' is on fast, in region 1" in explain("plan.json --node a")


def test_the_first_screen_has_the_summary_and_then_the_notes(explain, plan):
    replace(plan, notes=("The sample is a poor one.",)).save("noted.json")
    assert re.match(
        r"Speed: The bundle is 1.25x as fast as .* Answers: They match .* "
        r"Next: Load the bundle [^:]* Note: The sample is a poor one. The race ",
        explain("noted.json"),
    )


def test_a_plan_that_has_not_raced_claims_nothing(explain):
    plan_for().save("searched.json")
    printed = explain("searched.json")
    assert printed.startswith("Speed: No race has measured this plan. The search predicts")
    assert "have not been checked" in printed and "`collage build`" in printed


def test_times_that_disagree_with_the_speed_up_are_explained(explain, plan):
    assert "The times would give" not in explain("plan.json")
    raced(plan, against_host(1.02, 0.95, 1.1, bundle=Entry("bundle", 0.0543, 0.0))).save("odd.json")
    printed = explain("odd.json")
    assert "ort alone 50.00 ms 0 1.02x 0.95-1.10, includes 1 bundle 54.30 ms" in printed
    assert "The times would give 0.92x over ort alone" in printed


def test_the_mixes_that_lost_have_their_times(explain, plan):
    mixes = [
        Entry("plan 1", 0.044, 1e-6, speedup=Ratio(1.1, 1.05, 1.2)),
        Entry("plan 3", error=0.5, problem="it is wrong"),
    ]
    lost = raced(plan, replace(RACE, mixes=mixes))
    for notes in ((), ("Plan 3 was dropped: it is wrong.",)):
        replace(lost, notes=notes).save("lost.json")
        printed = explain("lost.json")
        assert "plan 1, not kept 44.00 ms 1.0e-06 1.10x 1.05-1.20" in printed
        assert "plan 3, not kept - 5.0e-01" in printed and printed.count("it is wrong") == 1


def test_a_race_of_the_last_release_is_explained(explain, plan):
    race = {key: value for key, value in plan.race.items() if key not in ("mixes", "host_error")}
    replace(plan, race=race).save("old.json")
    assert explain("old.json") == explain("plan.json")


def test_one_unpriced_region_leaves_the_shares(explain, plan):
    unpriced(plan, "fast").save("gap.json")
    printed = explain("gap.json")
    assert "fast 1 2 about 20 47.6%" in printed and "slow 1 1 2 4.8%" in printed
    assert "1 of 3 regions had no price" in printed


def test_a_repeated_layer_s_margin_is_that_of_all_its_copies(explain):
    plan = plan_for(
        layers(2), [{"name": "npu", "ops": ["Tanh"], "mock_cost": 0.5}, {"name": "ort"}]
    )
    nodes = (
        n._replace(host_cost=2.0) if n.name == "/layer1/Tanh" else n for n in plan.survey.nodes
    )
    replace(plan, survey=replace(plan.survey, nodes=tuple(nodes))).save("layers.json")
    assert "ort +200.0% Tanh 2 like /layer0/Tanh" in explain("layers.json")


def test_a_repeated_layer_takes_one_row(explain):
    tables = [{"name": "npu", "ops": ["Tanh"], "mock_cost": 0.5}, {"name": "ort"}]
    plan_for(layers(20), tables).save("layers.json")
    printed = explain("layers.json")
    assert printed.count("like /layer0/Tanh") == 1
    assert re.search(r"npu 10 [\d.]+% ort \+100.0% Tanh 20 like /layer0/Tanh", printed)


def test_all_of_it_comes_as_json(explain):
    document = explain("plan.json --json --html report.html")
    assert document["regions"][1]["runner_up"]["margin"] == 4
    assert document["measured"] == {"plan": 0.04, "host": 0.05}
    assert document["output"] == "report.html" and Path("report.html").exists()
    node = explain("plan.json --node d --json")
    assert [a["verdict"] for a in node["answers"]] == ["chosen", *["not offered"] * 2, "refused"]


def test_a_real_bundle_is_explained(explain, tmp_path):
    saved("mixed", tmp_path)
    document = explain("mixed --json")
    assert {region["backend"] for region in document["regions"]} == {"tvm", "ort", "openvino"}
    assert (document["cuts"]["tensors"], document["cuts"]["kernel_tensors"]) == (1, 1)
    assert document["measured"]["plan"] > 0 and "tvm" in document["versions"]
    assert all(engine["speedup"] for engine in document["race"]["engines"] if engine["seconds"])
    assert "openvino pinned it is pinned to tvm" in explain("mixed --node first")


def test_the_notes_of_optimize_are_kept(explain):
    onnx.save(model_of("a=Relu(x)")[0], "m.onnx")
    result = collage.optimize("m.onnx", backends="ort", budget=1, threads=1)
    result.save("bundle")
    printed = explain("bundle")
    assert "Note: The sample was made up" in printed and len(result.notes) > 1
    assert all(f"Note: {note}" in printed for note in result.notes)


def test_a_plan_of_the_first_release_explains_what_it_can(explain, plan):
    Path("old.json").write_text(json.dumps(as_released(plan)))
    printed = explain("old.json")
    assert "3 ort 20 83.7%" in printed and "picky 1 d" in printed and "no survey" in printed
    verdicts = [answer["verdict"] for answer in explain("old.json --node d --json")["answers"]]
    assert verdicts == ["chosen", "unknown", "unknown", "refused"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing", "Cannot read the plan"),
        ("model.onnx", "is a model, not a plan"),
        ("plan.json --node tanh", "Did you mean 'c'"),
        ("plan.json --html plan.json", "is not an .html file"),
        ("plan.json --html .", "is a folder"),
    ],
)
def test_a_bad_call_gets_a_message_and_spares_the_plan(explain, line, message):
    before = Path("plan.json").read_bytes()
    assert message in explain(line, status=2)
    assert Path("plan.json").read_bytes() == before


def test_no_damage_to_a_plan_gives_a_traceback(explain, plan):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    rng, statuses = random.Random(0), set()
    sound = json.loads(json.dumps(plan.to_json()))
    for _ in range(200):
        document = copy.deepcopy(sound)
        holder, key = rng.choice(list(places(document)))
        holder[key] = rng.choice([None, 0, -1, 99, 1e300, 10**400, "", "a", "\ud800", [], {}])
        if rng.random() < 0.2:
            del holder[key]
        Path("plan.json").write_text(json.dumps(document))
        statuses.add(main(["explain", "plan.json", "--html", "report.html"]))
    assert statuses == {0, 2}
