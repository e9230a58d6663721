import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.emulator import environment

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(sys.argv[1:], env=environment(Path(folder))).returncode)
