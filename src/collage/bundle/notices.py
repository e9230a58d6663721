"""`NOTICES.txt`: the terms of the code that a bundle carries, where it is not Collage's own."""

from collections.abc import Iterable
from pathlib import Path

from collage.backends.backend import Backend

NOTICES = "NOTICES.txt"


def write_notices(backends: Iterable[Backend], folder: Path) -> None:
    if texts := [text for backend in backends if (text := backend._notice(folder))]:
        (folder / NOTICES).write_text("\n\n".join(texts), encoding="utf-8")
