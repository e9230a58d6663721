"""The released files of format 1 keep opening, with all that they hold."""

import json
import shutil
import sqlite3
import tomllib
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import collage
from collage.cli.main import main
from collage.confirm.comparison import Comparison
from collage.plan.plan import read_plan
from collage.plan.target_file import read_target, target_to_table
from collage.runtime import manifest
from tests.nets import noise, on_host

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
MODEL = FIXTURES / "model.onnx"
FEEDS = {"x": noise(8192, 32)}
BUNDLES = ["kernel_bundle", "engine_bundle"]


def assert_holds(found, stored):
    """All that was stored is there. Later versions may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value)
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def assert_right(session):
    np.testing.assert_allclose(
        session.run(None, FEEDS), on_host(onnx.load(MODEL), FEEDS), atol=1e-5
    )


def answer(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    printed = capsys.readouterr()
    assert "warning" not in printed.err
    return json.loads(printed.out)


@pytest.mark.parametrize("folder", [".", *BUNDLES])
def test_a_plan_is_read_whole(folder):
    path = FIXTURES / folder / "plan.json"
    assert_holds(read_plan(path).to_json(), json.loads(path.read_bytes()))


def test_a_plan_is_rewritten(tmp_path):
    collage.rewrite(MODEL, FIXTURES / "plan.json", tmp_path / "parts.onnx")
    functions = onnx.load(tmp_path / "parts.onnx").functions
    assert [(f.domain, len(f.node)) for f in functions] == [("collage.npu", 3), ("collage.tvm", 2)]


@pytest.mark.filterwarnings("ignore:.*the variant .* is not offered")
@pytest.mark.parametrize(("name", "backend"), list(zip(BUNDLES, ["tvm", "openvino"], strict=True)))
def test_a_bundles_plan_is_built_again(name, backend, tmp_path):
    plan = json.loads((FIXTURES / name / "plan.json").read_bytes())
    del plan["target"]["isa"]  # so that it is this machine's
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    result = collage.build(MODEL, tmp_path / "plan.json")
    assert [region.backend for region in result.plan.regions] == [backend, "ort"]
    shutil.copytree(FIXTURES / name, tmp_path / name)
    result.save(tmp_path / name)  # over the released one
    assert_right(collage.load(tmp_path / name, strict=True))


def test_a_target_file_is_read_whole_and_planned_for():
    path = FIXTURES / "target.toml"
    assert_holds(target_to_table(read_target(path)), tomllib.loads(path.read_text()))
    plan = collage.partition(MODEL, inputs=FEEDS, target=path, backends="npu", estimator="mock")
    assert (plan.regions[0].backend, plan.regions[0].nodes) == ("npu", ("dense", "sine", "square"))


def test_a_cache_is_read_whole_and_merged(tmp_path, capsys):
    old = shutil.copy(FIXTURES / "cache.sqlite", tmp_path)
    with closing(sqlite3.connect(old)) as database:
        query = "SELECT kind, subject, value FROM records ORDER BY kind, written"
        stored = [
            {"kind": kind, "subject": subject, "value": json.loads(value)}
            for kind, subject, value in database.execute(query)
        ]
    assert answer(capsys, "cache", "merge", old, "--cache", tmp_path / "new") == {"merged": 18}
    for folder in (tmp_path, tmp_path / "new"):
        assert_holds(answer(capsys, "cache", "--cache", folder)["records"], stored)
    [race] = (record["value"]["comparison"] for record in stored if record["kind"] == "race")
    assert_holds(asdict(Comparison.from_json(race)), race)
    assert main(["cache", "--cache", str(tmp_path)]) == 0
    assert "0.5094 ms" in capsys.readouterr().out


@pytest.mark.parametrize("name", BUNDLES)
def test_a_manifest_is_read_whole(name):
    stored = json.loads((FIXTURES / name / "manifest.json").read_bytes())
    assert stored.pop("collage_bundle") == 1
    assert_holds(asdict(manifest.read_manifest(FIXTURES / name)), stored)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_runs_on_the_host_after_an_upgrade_of_its_engine(name, monkeypatch):
    monkeypatch.setattr(manifest, "installed_version", lambda distribution: "9999")
    with pytest.warns(RuntimeWarning, match="runs on plain ONNX Runtime"):
        assert_right(collage.load(FIXTURES / name))


def fitting(name):
    if misfit := manifest.read_manifest(FIXTURES / name).misfit():
        pytest.skip(f"{name} is not for this machine: {misfit}")
    return FIXTURES / name


def test_a_bundle_runs_its_compiled_steps_where_they_fit(tmp_path):
    bundle = shutil.copytree(fitting("engine_bundle"), tmp_path / "bundle")
    session = collage.load(bundle, strict=True)
    assert_right(session)
    with pytest.raises(collage.InputError, match="frozen to x=8192x32"):
        session.run(None, {"x": noise(2, 32)})


def test_a_bundle_that_fits_asks_for_its_library():
    with pytest.raises(collage.InputError, match=r"libcollage-\w+\.so is missing"):
        collage.load(fitting("kernel_bundle"))
