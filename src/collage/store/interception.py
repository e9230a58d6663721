"""Steps in where a program opens a session, in this process and in those that it starts.

ONNX Runtime's class is changed in place, so it does not matter who has imported or subclassed it.
This module may be imported while the runtime's are, so it imports them only for the first session.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

from collage.files import StrPath
from collage.store.folder import Store

RECORDING, SERVING = "recording", "serving"  # the modules that open sessions
_MODE, _STORE = "COLLAGE_MODE", "COLLAGE_STORE"
_STARTUP = str(Path(__file__).parent / "startup")
_LOCK = threading.Lock()

_WITH_OWN_WEIGHTS: WeakSet[Any] = WeakSet()  # session options that replace some of a model's


class _Arguments(NamedTuple):
    """Those of ONNX Runtime's session."""

    path_or_bytes: StrPath | bytes
    sess_options: Any = None
    providers: Any = None
    provider_options: Any = None


def enable(store: StrPath) -> None:
    """Serve each session that is opened from now on from its bundle in `store`, if it has one."""
    if os.environ.get(_MODE) != RECORDING:
        os.environ.update(variables(SERVING, Store.open(Path(store))))
        intercept(import_module("onnxruntime"))


def variables(mode: str, store: Store) -> dict[str, str]:
    """Of the environment, for a program and its children."""
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = dict.fromkeys([_STARTUP, *(others if any(others) else ())])
    return {_MODE: mode, _STORE: str(store.folder), "PYTHONPATH": os.pathsep.join(path)}


@cache
def intercept(onnxruntime: ModuleType) -> None:
    usual = onnxruntime.InferenceSession.__init__
    at_first = {name: os.environ.get(name) for name in (_MODE, _STORE)}  # if a program clears them

    @wraps(usual)
    def open_session(self: Any, *arguments: Any, **keywords: Any) -> None:
        mode, store = (os.environ.get(name, first) for name, first in at_first.items())
        own = import_module("collage.runtime.ort").OwnSession
        if mode not in (RECORDING, SERVING) or not store or isinstance(self, own):
            usual(self, *arguments, **keywords)
            return
        with _LOCK:
            opener = _opener(mode)
        named = {name: keywords[name] for name in _Arguments._fields if name in keywords}
        given, as_usual = (
            _Arguments(*arguments, **named),
            partial(usual, self, *arguments, **keywords),
        )
        request = import_module("collage.store.request").Request(
            *given, given.sess_options in _WITH_OWN_WEIGHTS, as_usual
        )
        opener(Store(Path(store)), self, request)

    onnxruntime.InferenceSession.__init__ = open_session
    _notice_weights(onnxruntime.SessionOptions)


@cache
def _opener(mode: str) -> Callable[..., None]:
    module = import_module(f"collage.store.{mode}")
    module.change_host()
    return module.open_session  # type: ignore[no-any-return]


def _notice_weights(options: type) -> None:
    """Options do not tell afterwards, and a bundle has the model's weights built in."""

    def noticing(usual: Callable[..., None]) -> Callable[..., None]:
        def method(self: Any, *arguments: Any, **keywords: Any) -> None:
            usual(self, *arguments, **keywords)
            _WITH_OWN_WEIGHTS.add(self)

        return method

    for name in dir(options):
        if name.startswith(("add_initializer", "add_external_initializers")):
            setattr(options, name, noticing(getattr(options, name)))


@cache
def say_once(line: str) -> None:
    if sys.stderr:
        print(f"collage: {line}", file=sys.stderr)
