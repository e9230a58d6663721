"""All that Collage takes from its dependencies' private parts, or does behind their backs.

`tests/test_workarounds.py` has a test for each, which fails once the dependency changes.
"""

import ctypes
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from collage.errors import DeviceError


@contextmanager
def hidden_module(name: str) -> Iterator[None]:
    """Inside the block, importing this module fails, unless it is loaded already."""
    is_hidden = sys.modules.setdefault(name, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[name]


def ray_kept_local() -> AbstractContextManager[Any]:
    """Turns off two habits of `ray.init`, whose settings Ray reads only when it is imported.

    It looks up its own address by pointing a socket at a public DNS server. And under `uv run`,
    it uploads the current folder and has the nodes install packages.
    """
    from unittest import mock

    return mock.patch.multiple(
        "ray._private.ray_constants", ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
    )


def restart_mnn_threads(threads: int) -> None:
    """Constructs MNN's thread pool again in place, where the loaded models look for it."""
    library = ctypes.CDLL(importlib.import_module("_mnncengine").__file__)
    try:  # `ThreadPool::init(threads, cpu_mask, pool&)` and `ThreadPool::ThreadPool(threads)`
        find, construct = (
            library._ZN3MNN10ThreadPool4initEimRPS0_,
            library._ZN3MNN10ThreadPoolC1Ei,
        )
    except AttributeError:
        raise DeviceError("this build of MNN cannot run in a forked process") from None
    pool = ctypes.c_void_p()
    threads = find(threads, ctypes.c_ulong(0), ctypes.byref(pool))
    construct(pool, threads)
