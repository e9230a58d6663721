import pytest

from collage import InputError
from collage.cli.main import main
from collage.plan.target import BackendSpec, Target
from collage.plan.target_file import read_target, target_to_toml

TARGET = Target("Other", "neon", 4, backends=(BackendSpec("npu", "2", ("Relu",), 3, 1, 0.5),))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding, newline):
    (tmp_path / "t.toml").write_text(target_to_toml(TARGET), encoding, newline=newline)
    assert read_target(tmp_path / "t.toml") == TARGET


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("thread = 2", "Did you mean 'threads'"),
        ("[[backends]]", "Did you mean 'backend'"),
        ("threads = true", "whole number"),
        ("isa = 'avx3'", "one of amx, avx512"),
        ("ops = []", "belongs under"),
        ("[backend]\nname = 'a'", "double brackets"),
        ("[[backend]]\nops = []", "has no name"),
        ("[[backend]]\nname = 'a'\nops = 'Relu'", "a list of op names"),
        ("[[backend]]\nname = 'a'\nmock_cost = nan", "a number from 0 up"),
        ("[[backend]]\nname = 'a'\n" * 2, "listed twice"),
        ("\n", "is empty"),
        ("threads = ", "not valid TOML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, cause):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_target(tmp_path / "t.toml")


def test_no_break_spaces_are_spaces(tmp_path):
    (tmp_path / "t.toml").write_text(target_to_toml(TARGET).replace(" ", "\xa0"), "utf-8")
    assert read_target(tmp_path / "t.toml") == TARGET


def test_collage_target_describes_this_machine(tmp_path):
    assert main(["target", "-o", str(tmp_path / "t.toml")]) == 0
    target = read_target(tmp_path / "t.toml")
    assert target.is_this_machine
    assert target.spec("ort").version
