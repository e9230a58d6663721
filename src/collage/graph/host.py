"""Asks the host about models whose weights lie in a graph's folder."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from collage.graph.custom_ops import custom_ops_in
from collage.graph.fused import fused_again
from collage.runtime import ort

_NEARLY_FULL = 1 << 20  # bytes


@contextmanager
def model_file(model: onnx.ModelProto, folder: Path) -> Iterator[Path]:
    """The model on disk beside its weights, which is where engines look for them."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".onnx") as file:
        file.write(model.SerializeToString())
        file.flush()
        yield Path(file.name)


def host_session(model: onnx.ModelProto, folder: Path, options: Any) -> ort.HostSession:
    with model_file(fused_again(model), folder) as path:
        try:
            return ort.open_session(path, options, custom_ops_in(folder))
        except Exception:
            # The host does not say why it cannot save a model, and a candidate would be blamed.
            saved = options.optimized_model_filepath
            if saved and shutil.disk_usage(Path(saved).parent).free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), saved) from None
            raise


def literal_session(model: onnx.ModelProto, folder: Path, threads: int = 1) -> ort.HostSession:
    """A session that runs the nodes as written, and is quick to make."""
    options = ort.session_options(threads, optimize=False)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = False
    return host_session(model, folder, options)


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy of a model that returns these values too."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    returned = {output.name for output in model.graph.output}
    declared = {info.name: info for info in model.graph.value_info}
    copy.graph.output.extend(
        declared.get(name) or onnx.ValueInfoProto(name=name)
        for name in dict.fromkeys(names)
        if name not in returned
    )
    return copy


def replace_all(field: Any, entries: Iterable[Any]) -> None:
    """Set a repeated protobuf field, possibly to some of its own entries."""
    kept = list(entries)
    del field[:]
    field.extend(kept)
