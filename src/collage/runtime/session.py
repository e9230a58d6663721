"""ONNX Runtime's session, with a bundle behind it."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from collage.errors import InputError
from collage.files import StrPath
from collage.runtime import ort
from collage.runtime.bundle import Bundle
from collage.runtime.settings import Providers, Settings
from collage.workarounds import is_host_field, name_model

Class = TypeVar("Class", bound=type)

_BUNDLE = "_collage_bundle"
_ANSWERED_BY_THE_BUNDLE = (
    *("run", "get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"),
    *("get_session_options", "get_providers", "get_provider_options", "set_providers"),
)


def attach(session: Any, bundle: Bundle, model: StrPath | bytes) -> None:
    """Takes the place of the host's `__init__`."""
    setattr(session, _BUNDLE, bundle)
    name_model(session, model)


def serving_bundles(cls: Class) -> Class:
    """A session that has a bundle attached then asks that. Any other works as before.

    The host's remaining methods, such as IO binding, find their fields on the bundle's own session.
    """

    def asking_the_bundle(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(usual)
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            if bundle := vars(self).get(_BUNDLE):
                return getattr(bundle, name)(*arguments, **keywords)
            return usual(self, *arguments, **keywords)

        return method

    def host_field(self: Any, name: str) -> Any:
        if is_host_field(name) and (bundle := vars(self).get(_BUNDLE)):
            return getattr(bundle.host, name)
        return object.__getattribute__(self, name)  # It raises.

    methods = {n: asking_the_bundle(n, getattr(cls, n)) for n in _ANSWERED_BY_THE_BUNDLE}
    for name, method in {**methods, "__getattr__": host_field}.items():
        setattr(cls, name, method)
    return cls


@serving_bundles
class InferenceSession(ort.HostSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, which also opens a bundle's folder."""

    def __init__(
        self,
        path_or_bytes: StrPath | bytes,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: Providers = None,
        **kwargs: Any,
    ) -> None:
        settings = Settings.of(sess_options, providers, provider_options)
        if isinstance(path_or_bytes, str | os.PathLike) and Path(path_or_bytes).is_dir():
            bundle = Bundle(Path(path_or_bytes), settings)
            attach(self, bundle, bundle.source)
            return
        earlier = set(vars(self))
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self._collage_opened = path_or_bytes, settings, kwargs, vars(self).keys() - earlier

    def __getstate__(self) -> dict[str, Any]:
        *_, of_the_host = vars(self).get("_collage_opened", [()])
        return {name: value for name, value in vars(self).items() if name not in of_the_host}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The model or the bundle is opened anew."""
        self.__dict__.update(state)
        if "_collage_opened" in state:
            model, settings, kwargs, _ = state["_collage_opened"]
            options = settings.applied_to(ort.SessionOptions())
            providers = settings.providers, settings.provider_options
            InferenceSession.__init__(self, model, options, *providers, **kwargs)


Session = InferenceSession


def load(bundle: StrPath, *, threads: int | None = None, strict: bool = False) -> Session:
    """Load a bundle. It holds native code, so loading it means trusting it.

    Where the CPU, a device or an engine's version does not fit the bundle, the model runs on plain
    ONNX Runtime with a warning; `strict` refuses instead. `threads` defaults to the plan's, or to
    the usable CPUs if they are fewer. The session does not depend on the folder afterwards.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}, but must be 1 or more.")
    loaded = Bundle(Path(bundle), Settings.with_threads(threads), strict)
    session: Session = Session.__new__(Session)
    attach(session, loaded, loaded.source)
    return session
