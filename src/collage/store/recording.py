"""Keeps each model that a program opens, and the inputs of its calls. The calls run as ever."""

import ctypes
import math
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from collage.errors import summary
from collage.runtime import ort
from collage.store.folder import Store
from collage.store.interception import say_once
from collage.store.model import Model, name_of
from collage.store.request import Request
from collage.store.samples import Samples

_RECORDER, _BOUND = "_collage_recorder", "_collage_inputs"


class _Pointer(NamedTuple):
    device: str
    shape: tuple[int, ...]
    address: int


class _Recorder:
    def __init__(self, session: Any, samples: Samples, title: str) -> None:
        host = ort.HostSession  # A subclass has not finished its own `__init__`.
        arguments = *host.get_inputs(session), *host.get_overridable_initializers(session)
        self._dtypes = {argument.name: ort.dtype_of(argument.type) for argument in arguments}
        self._samples, self._title = samples, title

    def add(self, feeds: Mapping[str, Any]) -> None:
        try:
            self._samples.add({name: self._array(name, value) for name, value in feeds.items()})
        except Exception as error:  # The program must go on, as it would without Collage.
            cause = getattr(error, "strerror", None) or summary(error)
            say_once(f"a call of {self._title} was not recorded: {cause}")

    def _array(self, name: str, value: Any) -> NDArray[Any]:
        if (dtype := self._dtypes[name]) is None:
            raise TypeError(f"NumPy has no type for its input {name!r}")
        if isinstance(value, _Pointer):
            if value.device != "cpu":
                raise TypeError(f"its input {name!r} is on a device")
            data = ctypes.string_at(value.address, math.prod(value.shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(value.shape)
        value = value.numpy() if isinstance(value, onnxruntime.OrtValue) else value
        return np.asarray(value, str if dtype.kind == "O" else dtype)


def open_session(store: Store, session: Any, request: Request) -> None:
    request.as_usual()
    try:
        if reason := request.why_plain():
            say_once(f"{name_of(request.source)!r} is not recorded, as {reason}.")
            return
        model = Model.of(request.source)
        samples = Samples(store.add(model, request.settings.threads).samples)
    except OSError as error:
        say_once(f"a model was not recorded: {summary(error)}")
        return
    setattr(session, _RECORDER, _Recorder(session, samples, str(model)))
    say_once(f"recording {model}.")


def change_host() -> None:
    for name in ("run", "run_async", "run_with_ort_values"):
        _after(ort.HostSession, name, lambda session, names, feeds, *_: _record(session, feeds))
    _after(ort.HostSession, "run_with_iobinding", lambda s, io, *_: _record(s, _bound(io)))
    binding = onnxruntime.IOBinding
    for name in ("bind_cpu_input", "bind_ortvalue_input"):
        _after(binding, name, lambda io, name, value: _bound(io).update({name: value}))
    _after(binding, "bind_input", _bind_pointer)
    _after(binding, "clear_binding_inputs", lambda io: _bound(io).clear())


def _after(cls: type, name: str, action: Callable[..., None]) -> None:
    """The action gets each successful call's arguments by position."""
    usual = getattr(cls, name)
    parameters = signature(usual)

    @wraps(usual)
    def method(*arguments: Any, **keywords: Any) -> Any:
        result = usual(*arguments, **keywords)
        action(*parameters.bind(*arguments, **keywords).args)
        return result

    setattr(cls, name, method)


def _record(session: Any, feeds: Mapping[str, Any]) -> None:
    if recorder := vars(session).get(_RECORDER):
        recorder.add(feeds)


def _bound(binding: Any) -> dict[str, Any]:
    return vars(binding).setdefault(_BOUND, {})  # type: ignore[no-any-return]


def _bind_pointer(binding: Any, name: str, device: str, *rest: Any) -> None:
    *_, shape, address = rest
    _bound(binding)[name] = _Pointer(device, tuple(shape), address)
