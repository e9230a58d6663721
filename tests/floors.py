"""Installs the lowest versions that a project allows: `python -m tests.floors PYPROJECT FOLDER`."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def floors(pyproject):
    """Those with a marker are engines, whose floors are the versions that the tests run with."""
    project = tomllib.loads(pyproject.read_text())["project"]
    texts = [*project["dependencies"], *project["optional-dependencies"].get("cpu", ())]
    plain = (own for own in map(Requirement, texts) if not own.marker)
    return [
        f"{own.name}=={s.version}" for own in plain for s in own.specifier if s.operator == ">="
    ]


if __name__ == "__main__":
    pyproject, folder = map(Path, sys.argv[1:])
    shutil.rmtree(folder, ignore_errors=True)
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([sys.executable, *install, *floors(pyproject)], check=True)
