import pytest

from collage import InputError
from collage.backends.registry import backends_of, installed_backends, with_backends
from collage.plan.target import BackendSpec, Target
from tests.search.tiny import declared


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (declared("npu", "Rleu"), "unknown op 'Rleu'. Did you mean 'Relu'"),
        (declared("npu", "*", settings={"max_dept": 2}), "Did you mean 'max_depth'"),
        (declared("npu", "*", settings={"taps": "no"}), "like its default, True"),
        (BackendSpec("npu", settings={"op": ["Relu"]}), "Did you mean 'ops'"),
        (BackendSpec("openvno"), "Did you mean 'openvino'"),
        (declared("ort", "*"), "is the host"),
    ],
)
def test_mistakes_get_a_suggestion(spec, cause):
    with pytest.raises(InputError, match=cause):
        backends_of(Target(backends=(spec,)))


@pytest.mark.parametrize(("names", "order"), [(["b"], "b ort"), (["ort", "b", "a"], "ort b a")])
def test_the_host_is_last_unless_it_is_listed(names, order):
    target = Target(backends=(declared("a", "*"), declared("b", "*")))
    assert list(backends_of(with_backends(target, names))) == order.split()


def test_a_target_may_name_a_version_that_is_not_installed():
    backend = backends_of(Target(backends=(BackendSpec("ort", "0.1"),)))["ort"]
    assert backend.version == "0.1"
    assert "asks for version 0.1" in backend.unavailable()


def test_a_broken_plugin_does_not_break_the_others(tmp_path, monkeypatch):
    info = tmp_path / "broken-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[collage.backends]\nbroken = nowhere:Backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    backends, broken = installed_backends(Target())
    assert backends[-1].name == "ort"
    assert "No module named 'nowhere'" in broken["broken"]
