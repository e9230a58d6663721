"""The host's sessions."""

import ctypes
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime

Feeds = Mapping[str, Any]
HostSession: TypeAlias = onnxruntime.InferenceSession
SessionOptions: TypeAlias = onnxruntime.SessionOptions

VERSION: str = onnxruntime.__version__
RELEASE = tuple(map(int, VERSION.split(".")[:2]))
CPU = "CPUExecutionProvider"

_SESSIONS: weakref.WeakSet[HostSession] = weakref.WeakSet()


class OwnSession(HostSession):  # type: ignore[misc]
    """One that Collage has opened, which is neither recorded nor served from a store."""


def _keep_inherited_sessions() -> None:
    """In a forked child, freeing one would wait for ever for threads that are the parent's."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


def session_options(threads: int, *, optimize: bool = True, library: Path | None = None) -> Any:
    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors arrive as exceptions.
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if library is not None:
        options.register_custom_ops_library(str(library.absolute()))
    return options


def open_session(
    model: Path,
    options: Any,
    custom_ops: Iterable[str] = (),
    providers: Sequence[Any] | None = None,
    provider_options: Sequence[Any] | None = None,
) -> HostSession:
    """`custom_ops` names the user's own libraries, by paths from the model's folder."""
    for name in custom_ops:
        options.register_custom_ops_library(str(model.absolute().parent / name))
    session = OwnSession(
        str(model), options, providers or [CPU], provider_options, enable_fallback=0
    )
    _SESSIONS.add(session)
    return session


def has_raised(error: Exception) -> bool:
    return type(error).__module__.partition(".")[0] == "onnxruntime"


def dtype_of(type_name: str) -> np.dtype[Any] | None:
    """The NumPy type behind a name such as `tensor(float)`, if there is one."""
    element = type_name.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype({"float": "f4", "double": "f8", "string": "O"}.get(element, element))
    except (TypeError, ValueError, SyntaxError):
        return None
