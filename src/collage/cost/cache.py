"""One SQLite file of all that was measured or compiled, shared by runs and models."""

import json
import os
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from collage.cost.records import CODE, SCHEMA, SELECT, Record, sound
from collage.errors import InputError
from collage.files import StrPath, replacing

FORMAT = 1
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT")

T = TypeVar("T")


def default_folder() -> Path:
    if folder := os.environ.get("COLLAGE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "collage"


class Cache:
    """Records by kind and key. Several processes and threads may use one at the same time."""

    def __init__(self, folder: StrPath | None = None) -> None:
        self.path = Path(folder or default_folder()) / "cache.sqlite"
        self._lock = threading.Lock()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = self._open()
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(
                f"Cannot use the cache {self.path} ({error}): pass --cache with a writable folder."
            ) from None

    def close(self) -> None:
        self._database.close()

    def get(self, kind: str, key: str) -> Any:
        """None unless the record is there and sound. Code counts only with its checksum."""
        rows = self._run(f"{SELECT} WHERE kind = ? AND key = ?", (kind, key))
        for record in sound(rows, self.path):
            if (record.kind, record.key) == (kind, key) and (record.has_checksum or kind != CODE):
                return record.value
        return None

    def put(self, kind: str, key: str, subject: str, value: Any) -> None:
        """`value` is an object's bytes, or what JSON can hold. `subject` says what it is about."""
        data = value if kind == CODE else json.dumps(value).encode()
        self._write(Record(kind, key, subject, data, time.time()))

    def _write(self, record: Record) -> None:
        kind, key, subject, data, written, has_checksum = record
        stored = data if kind == CODE else data.decode()

        def write(database: sqlite3.Connection) -> None:
            with database:  # In one transaction, so that no other writer's checksum comes between.
                database.execute("BEGIN IMMEDIATE")
                if has_checksum:
                    row = kind, key, written, record.checksum
                    database.execute("INSERT OR REPLACE INTO checksums VALUES (?, ?, ?, ?)", row)
                statement = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?)"
                database.execute(statement, (kind, key, subject, stored, written))

        self._use(write)

    def remember(self, kind: str, key: str, subject: str, work_out: Callable[[], T]) -> T:
        if (value := self.get(kind, key)) is None:
            self.put(kind, key, subject, value := work_out())
        return value  # type: ignore[no-any-return]

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": record.kind,
                "subject": record.subject,
                "value": None if record.kind == CODE else record.value,
                "bytes": len(record.data),
            }
            for record in sound(self._run(f"{SELECT} ORDER BY kind, written"), self.path)
        ]

    def clear(self) -> int:
        count = len(self._run("DELETE FROM records RETURNING 1"))
        self._run("DELETE FROM checksums")
        self._run("VACUUM")
        return count

    def export(self, path: Path) -> int:
        with replacing(path) as partial:
            self._run("VACUUM INTO ?", (str(partial),))
        return len(self.records())

    def merge(self, path: Path) -> int:
        """Take another cache's records, the newer where both have one. Returns how many."""
        path = path / self.path.name if path.is_dir() else path
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as other:
                _check_format(other, path)
                if not other.execute("PRAGMA table_info(checksums)").fetchall():
                    other.execute(SCHEMA[1].replace("TABLE", "TEMP TABLE"))
                # Compiled code is not taken: a shared file of timings should not run anything.
                rows = other.execute(f"{SELECT} WHERE kind != ?", (CODE,)).fetchall()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise InputError(
                f"Cannot merge {path} ({error}): give a file from `collage cache export`."
            ) from None
        query = "SELECT 1 FROM records WHERE kind = ? AND key = ? AND written >= ?"
        newer = [r for r in sound(rows, path) if not self._run(query, (r.kind, r.key, r.written))]
        for record in newer:
            self._write(record)
        return len(newer)

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(
            self.path, timeout=60, isolation_level=None, check_same_thread=False
        )
        try:
            _check_format(database, self.path)
            database.execute("PRAGMA synchronous = OFF")  # What is lost is measured again.
            for statement in SCHEMA:
                database.execute(statement)
            if database.execute("PRAGMA user_version").fetchone()[0] != FORMAT:
                database.execute(f"PRAGMA user_version = {FORMAT}")
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            database.close()
            return self._start_anew(error)
        return database

    def _start_anew(self, error: Exception) -> sqlite3.Connection:
        if not _is_damage(error):
            raise error
        with suppress(FileNotFoundError):  # Another process has just set it aside.
            aside = self.path.replace(self.path.with_suffix(f".corrupt-{time.time_ns()}"))
            warnings.warn(f"The cache was corrupt, and is set aside as {aside}.", stacklevel=2)
        return self._open()

    def _run(self, statement: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._use(lambda database: database.execute(statement, parameters).fetchall())

    def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            try:
                return work(self._database)
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if not _is_damage(error):
                    raise OSError(f"the cache {self.path} failed: {error}") from None
                self._database.close()
                self._database = self._start_anew(error)
                return work(self._database)


def _is_damage(error: Exception) -> bool:
    """The statements are fixed, so only damage can make them wrong, or SQLite's words garbled."""
    return not isinstance(error, sqlite3.Error) or error.sqlite_errorname.startswith(_DAMAGE)


def _check_format(database: sqlite3.Connection, path: Path) -> None:
    if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
        raise InputError(f"A newer Collage wrote {path}: upgrade, or pass another --cache.")
