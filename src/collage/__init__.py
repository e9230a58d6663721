"""Runs each part of an ONNX model on the backend that is fastest on this machine."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Both engines send telemetry unless told not to before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

from collage.errors import CollageError, InputError

if TYPE_CHECKING:
    from collage.pipeline.api import build, optimize, partition, rewrite
    from collage.pipeline.result import Result
    from collage.plan.plan import Plan
    from collage.runtime.session import InferenceSession, Session, load
    from collage.store.interception import enable

__all__ = [
    "CollageError",
    "InferenceSession",
    "InputError",
    "Plan",
    "Result",
    "Session",
    "build",
    "enable",
    "load",
    "optimize",
    "partition",
    "rewrite",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that serving a bundle never loads the optimiser."""
    if name not in __all__:
        raise AttributeError(f"module 'collage' has no attribute {name!r}")
    homes = {"Plan": "plan.plan", "enable": "store.interception"}
    homes |= dict.fromkeys(("InferenceSession", "Session", "load"), "runtime.session")
    return getattr(import_module(f"collage.{homes.get(name, 'pipeline.api')}"), name)
