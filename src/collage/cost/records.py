"""How the cache stores one record, and how a damaged one is told from a sound one."""

import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from collage.plan.cost import Seconds, Unknown
from collage.plan.decode import decoded

# Checksums have a table of their own, which release 0.1.0 lacks and does not mind.
SCHEMA = (
    """CREATE TABLE IF NOT EXISTS records (
    kind TEXT, key TEXT, subject TEXT NOT NULL, value BLOB NOT NULL, written REAL NOT NULL,
    PRIMARY KEY (kind, key))""",
    """CREATE TABLE IF NOT EXISTS checksums (
    kind TEXT, key TEXT, written REAL NOT NULL, sha256 BLOB NOT NULL, PRIMARY KEY (kind, key))""",
)
# As bytes, since damaged text need not be UTF-8.
SELECT = f"""SELECT
    {", ".join(f"CAST(IFNULL({c}, '') AS BLOB)" for c in ("kind", "key", "subject", "value"))},
    CAST(IFNULL(written, 0) AS REAL), CAST(sha256 AS BLOB)
    FROM records LEFT JOIN checksums USING (kind, key, written)"""
CODE = "object"  # the kind whose values are bytes


class Record(NamedTuple):
    kind: str
    key: str
    subject: str
    data: bytes
    written: float
    has_checksum: bool = True

    @property
    def value(self) -> Any:
        return self.data if self.kind == CODE else json.loads(self.data)

    @property
    def checksum(self) -> bytes:
        return hashlib.sha256(f"{self.kind} {self.key} ".encode() + self.data).digest()

    def is_well_formed(self) -> bool:
        """All that can be said for a record without a checksum."""
        try:
            if self.kind == "cost":
                cost = decoded(Unknown if "reason" in self.value else Seconds, self.value, "")
                return isinstance(cost, Unknown) or cost.value >= 0
            if self.kind == "profile":
                return all(seconds >= 0 for seconds in decoded(list[float], self.value, ""))
            return self.value is not None
        except (ValueError, TypeError):
            return False


def sound(rows: Sequence[Any], path: Path) -> Iterator[Record]:
    for *names, data, written, checksum in rows:
        kind, key, subject = (name.decode(errors="replace") for name in names)
        record = Record(kind, key, subject, data, written, checksum is not None)
        if record.checksum == checksum if record.has_checksum else record.is_well_formed():
            yield record
        else:
            warnings.warn(f"A corrupt record in {path} is passed over.", stacklevel=1)
