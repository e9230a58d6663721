"""All that Collage takes from its dependencies' private parts, or does behind their backs.

`tests/test_workarounds.py` has a test for each, which fails once the dependency changes.
"""

import ctypes
import importlib
import os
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


def is_host_field(name: str) -> bool:
    """Whether ONNX Runtime's session may keep some of its state under this name.

    All of that is private, and its methods and `IOBinding` only read it.
    """
    return name.startswith("_") and not name.endswith("_")


def name_model(session: Any, model: str | os.PathLike[str] | bytes) -> None:
    """Libraries such as optimum read where a session's model came from."""
    session._model_path = None if isinstance(model, bytes) else os.fspath(model)
    session._model_bytes = model if isinstance(model, bytes) else None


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
