"""Python runs this at start-up, in each process under `collage record` or `collage exec`.

That Python need not have Collage, so the package is loaded from around this file, and only once
the program imports ONNX Runtime.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "onnxruntime":
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            usual = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                usual(module)
                _intercept(module)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _intercept(onnxruntime: ModuleType) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        print("collage: it needs Python 3.11, so it leaves this program alone.", file=sys.stderr)
        return
    if "collage" not in sys.modules:
        _run(spec_from_file_location("collage", _HERE.parents[1] / "__init__.py"))
    import_module("collage.store.interception").intercept(onnxruntime)


def _run(spec: Any) -> None:
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


sys.meta_path.insert(0, _Finder())
sys.path[:] = [folder for folder in sys.path if Path(folder) != _HERE]
if hidden := PathFinder.find_spec("sitecustomize"):  # The environment may have one of its own.
    _run(hidden)
