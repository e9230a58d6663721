"""Environments of their own, for libraries whose needs clash."""

import subprocess
import venv
from collections.abc import Sequence
from pathlib import Path


def python_with(folder: Path, requirements: Sequence[str]) -> Path:
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, with_pip=True)
        install = ["-m", "pip", "install", "--quiet", *requirements]
        subprocess.run([folder / "bin/python", *install], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"
