import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from collage.cli.commands import _COMMANDS
from collage.cli.main import _MODULES, _parser, main
from collage.plan.plan import Plan, PlannedRegion
from collage.plan.target import Target
from tests.bundles import IMAGE, saved

NAME = "[red]größe\x1b[2J" + "x" * 300


def test_help_imports_only_the_standard_library():
    script = """
import contextlib, sys
before = set(sys.modules)
from collage.cli.main import main
for words in (["--help"], ["optimize", "--help"]):
    with contextlib.suppress(SystemExit):
        main(words)
loaded = {name.partition(".")[0] for name in sys.modules.keys() - before}
print(*loaded - sys.stdlib_module_names, file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.split() == ["collage"] and done.stdout.count("usage:") == 2


def test_the_version_is_the_packages(capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"collage {project['version']}\n"


WITHOUT_POSIX = """
import os, signal, sys
sys.modules |= dict.fromkeys("fcntl grp pty pwd readline resource syslog termios tty".split())
for name in "fork getloadavg killpg register_at_fork sched_getaffinity setsid sysconf".split():
    vars(os).pop(name, None)
del signal.SIGKILL, signal.SIGALRM, signal.SIGHUP, signal.SIGCHLD
from collage.cli.main import main
for words in sys.argv[1:]:
    assert main(words.split()) == 0, words
"""


def test_commands_that_measure_nothing_need_no_module_that_windows_lacks(tmp_path):
    saved("host", tmp_path)
    np.savez(tmp_path / "x.npz", image=IMAGE)
    commands = ["target", "backends", "cache", "explain host --html host.html"]
    commands += ["run host --inputs x.npz -o y.npz", "--help"]
    command = [sys.executable, "-c", WITHOUT_POSIX, *commands]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "usage:" in done.stdout, done.stderr


@pytest.mark.parametrize("command", ["", *_COMMANDS, *_MODULES])
def test_each_help_has_an_example_that_parses(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    [example] = re.findall(r"^example: collage (.*)$", capsys.readouterr().out, re.MULTILINE)
    assert _parser().parse_args(shlex.split(example)).command == (command or "optimize")


@pytest.fixture
def printed(tmp_path, capsys, monkeypatch):
    Plan("ab12", Target(), (PlannedRegion("ort", (NAME,)),)).save(tmp_path / "plan.json")
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def run(*, is_terminal):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
        assert main(["explain", str(tmp_path)]) == 0
        return capsys.readouterr().out

    return run


def test_piped_output_is_plain_with_a_row_on_a_line(printed):
    text = printed(is_terminal=False)
    assert NAME.replace("\x1b", r"\x1b") + "\n" in text
    assert "\x1b" not in text and "─" not in text and " \n" not in text


def test_a_terminal_gets_colour_unless_no_color_is_set(printed, monkeypatch):
    assert "\x1b[1;36m" in (text := printed(is_terminal=True)) and "\x1b[2J" not in text
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in printed(is_terminal=True)


@pytest.mark.parametrize("terminal", ["xterm", "dumb"])
def test_a_narrow_terminal_gets_names_whole(printed, monkeypatch, terminal):
    monkeypatch.setenv("TERM", terminal)
    monkeypatch.setenv("COLUMNS", "80")
    assert f"\n     {NAME}\n".replace("\x1b", r"\x1b") in printed(is_terminal=True)


def test_a_name_need_not_fit_the_output_s_encoding(printed):
    sys.stdout.reconfigure(encoding="ascii")
    assert r"gr\xf6\xdfe" in printed(is_terminal=False)
