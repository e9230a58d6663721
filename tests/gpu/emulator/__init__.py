"""An H100 on the CPU: the driver, NVRTC, cuBLASLt and cuDNN as preloaded libraries.

`python -m tests.gpu.emulator COMMAND...` runs a command with it. It shows that kernels index,
synchronise and round rightly. It says nothing of speed, and has no CUTLASS.
"""

import os
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
_SONAMES = ("libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9")


def environment(folder):
    """Builds it in the folder."""
    core, shared = folder / "libemulator.so", ["c++", "-shared", "-fPIC"]
    intrinsics = f'-DINTRINSICS="{_HERE / "intrinsics.cuh"}"'
    sources = _HERE.glob("*.cpp")
    subprocess.run([*shared, "-std=c++20", "-O2", intrinsics, *sources, "-o", core], check=True)
    for name in _SONAMES:
        command = [*shared, f"-Wl,-soname,{name},--no-as-needed", core, "-o", folder / name]
        subprocess.run(command, check=True)
    return os.environ | {"LD_PRELOAD": " ".join(str(folder / name) for name in _SONAMES)}
