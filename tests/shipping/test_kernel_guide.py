"""Follows `docs/kernels.md` in a copy of the project, and runs the tests that it shows.

A Python block that opens with a path is that file. A diff names the file that it changes.
"""

import os
import re
import shutil
import subprocess
import sys

from tests.shipping.manual import ROOT, blocks


def apply_diff(diff, root):
    header, *lines = diff.splitlines()
    path = root / header.removeprefix("--- ")
    before, after = ("\n".join(line[1:] for line in lines if line[:1] != sign) for sign in "+-")
    assert path.read_text().count(before) == 1, f"{header}: it has changed"
    path.write_text(path.read_text().replace(before, after))


def test_its_micro_kernel_and_its_family_pass_their_tests(tmp_path):
    for folder in ("src", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("fixtures"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    written = []
    for block in blocks("docs/kernels.md"):
        if block.language == "diff":
            apply_diff(block.code, tmp_path)
        elif match := re.match(r"# (\S+\.py)\n", block.code):
            (tmp_path / match[1]).write_text(block.code[match.end() :])
            written.append(match[1])

    tests = [name for name in written if name.startswith("tests/")]
    assert len(tests) == 2
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    subprocess.run(
        [sys.executable, "-m", "pytest", *tests], cwd=tmp_path, env=environment, check=True
    )
