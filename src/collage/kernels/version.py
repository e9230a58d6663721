"""Names the source that generates a kernel, so that no stale code or timing is ever reused."""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from collage.files import digest

_HERE = Path(__file__).parent
_PACKAGE = "collage.kernels"


@cache
def version_of(module: str) -> str:
    """Changes with the custom op, with a module of this package, and with all that it imports."""
    sources = {*_HERE.glob("*.[ch]"), _HERE / "library.py"}
    pending = [module]
    while pending:
        if (path := _source_of(pending.pop())) and path not in sources:
            sources.add(path)
            pending += _imports(path)
    return digest([path.read_bytes() for path in sorted(sources)])


def _source_of(module: str) -> Path | None:
    path = _HERE.joinpath(*module.split(".")[2:]).with_suffix(".py")
    return path if module.startswith(f"{_PACKAGE}.") and path.is_file() else None


@cache
def _imports(path: Path) -> list[str]:
    def names() -> Iterator[str]:
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.ImportFrom) and statement.module:
                yield statement.module
                yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
            elif isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)

    return list(names())
