"""Runs regions that ONNX Runtime's dynamic quantiser has rewritten."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from collage.runtime import ort
from collage.runtime.guard import require_ordinary


def load(path: Path, threads: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    options = ort.session_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.open_session(path, options)
    names = [argument.name for argument in session.get_inputs()]

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        # It would round a NaN to an ordinary code.
        require_ordinary("ort_int8", (x for x in inputs if x.dtype.kind == "f"), masks=True)
        return session.run(None, dict(zip(names, inputs, strict=True)))  # type: ignore[no-any-return]

    return run
