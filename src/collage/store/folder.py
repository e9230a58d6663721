"""A store's folder, with an entry for each model. Many processes may write to it at once."""

import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from collage.errors import InputError, summary
from collage.files import check_parent, read_text, replacing
from collage.plan.decode import decoded
from collage.store.model import Model

FORMAT = 1
_MARKER, _ABOUT = "store.json", "about.json"


@dataclass(frozen=True)
class About:
    name: str  # of the model's file
    threads: int | None  # that the program asked for


@dataclass(frozen=True)
class Entry:
    folder: Path

    @property
    def about(self) -> About:
        return _read(self.folder / _ABOUT, About)  # type: ignore[no-any-return]

    @property
    def model(self) -> Path:
        return self.folder / "model" / self.about.name

    @property
    def samples(self) -> Path:
        return self.folder / "samples"

    @property
    def bundles(self) -> Path:
        """It has one for each instruction set."""
        return self.folder / "bundles"


@dataclass(frozen=True)
class Store:
    folder: Path

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / _MARKER).is_file()

    @staticmethod
    def open(path: Path) -> "Store":
        if not Store.is_at(path):
            raise InputError(f"{path} is not a store: make one with `collage record`.")
        if (version := _read(path / _MARKER, dict[str, int]).get("collage_store")) != FORMAT:
            raise InputError(f"{path} has the store format {version}: upgrade Collage to use it.")
        return Store(path.absolute())

    @staticmethod
    def open_or_create(path: Path) -> "Store":
        if not Store.is_at(path):
            if path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
                raise InputError(f"{path} is neither a store nor empty: choose another folder.")
            check_parent(path / _MARKER)
            with replacing(path / _MARKER) as partial:
                partial.write_text(json.dumps({"collage_store": FORMAT}) + "\n")
        return Store.open(path)

    def entries(self) -> list[Entry]:
        return [Entry(about.parent) for about in sorted(self.folder.glob(f"[!.]*/{_ABOUT}"))]

    def entry_of(self, model: Model) -> Entry:
        return Entry(self.folder / model.key)

    def add(self, model: Model, threads: int | None) -> Entry:
        """It appears whole or not at all. Only its owner can read the model and the samples."""
        entry = self.entry_of(model)
        if not entry.folder.exists():
            with tempfile.TemporaryDirectory(".partial", ".", self.folder) as stage:
                new = Entry(Path(stage, "entry"))
                new.folder.mkdir()
                (new.folder / _ABOUT).write_text(json.dumps(asdict(About(model.name, threads))))
                new.model.parent.mkdir(0o700)
                model.copy_to(new.model.parent)
                try:
                    new.folder.rename(entry.folder)
                except OSError:
                    if not entry.folder.exists():  # or another process was first
                        raise
        entry.samples.mkdir(0o700, exist_ok=True)
        return entry


def _read(path: Path, kind: Any) -> Any:
    text = read_text(path, "store's file")
    try:
        return decoded(kind, json.loads(text), path.name)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({summary(error)}): record again.") from None
