"""A plan: which backend runs which nodes, and its file format."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from collage.errors import InputError
from collage.files import StrPath, read_text, replacing
from collage.plan.target import Target
from collage.plan.target_file import target_from_table, target_to_table

FORMAT = 1

Shape = tuple[int, ...]


@dataclass(frozen=True)
class PlannedRegion:
    backend: str
    nodes: tuple[str, ...]
    label: str = ""
    variant: Mapping[str, int | str] = field(default_factory=dict)
    cost: float | None = None


@dataclass(frozen=True)
class Refusal:
    backend: str
    nodes: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class SearchReport:
    """Counts of candidates leave out the host's, which one profile prices."""

    strategy: str = "search"
    estimator: str = ""
    offered: int = 0
    kept: int = 0
    distinct: int = 0
    measured: int = 0  # distinct candidates priced in this run, not found in the cache
    exact: bool = True  # the cheapest cover of the kept candidates, not a beam's best


@dataclass(frozen=True)
class Plan:
    model_sha256: str
    target: Target
    regions: tuple[PlannedRegion, ...]  # in an order in which they can run
    estimated_cost: float | None = None
    frozen: bool = False
    search: SearchReport = field(default_factory=SearchReport)
    refused: tuple[Refusal, ...] = ()
    # For each value whose shape the model leaves open, its shape in each sample.
    shapes: Mapping[str, tuple[Shape, ...]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "estimated_cost": self.estimated_cost,
            "model_sha256": self.model_sha256,
            "frozen": self.frozen,
            "target": target_to_table(self.target),
            "search": asdict(self.search),
            "regions": [
                {key: value for key, value in asdict(region).items() if value not in ("", {}, None)}
                for region in self.regions
            ],
            "refused": [asdict(refusal) for refusal in self.refused],
            "shapes": dict(self.shapes),
        }

    def save(self, path: StrPath) -> None:
        with replacing(Path(path)) as partial:
            partial.write_text(_one_entry_a_line(self.to_json()), encoding="utf-8")


def _one_entry_a_line(document: Mapping[str, Any]) -> str:
    def flat(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def section(value: Any) -> str:
        if value and isinstance(value, list):
            return "[\n" + ",\n".join(f"    {flat(entry)}" for entry in value) + "\n  ]"
        if value and isinstance(value, dict):
            entries = (f"    {flat(key)}: {flat(entry)}" for key, entry in value.items())
            return "{\n" + ",\n".join(entries) + "\n  }"
        return flat(value)

    sections = (f"  {flat(key)}: {section(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(sections) + "\n}\n"


def read_plan(path: Path) -> Plan:
    """Read a plan file, or the plan inside a bundle."""
    if path.is_dir():
        path /= "plan.json"
    text = read_text(path, "plan")
    try:
        return _from_json(json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"The plan {path} is not valid JSON: {error}.") from None
    except InputError as error:
        raise InputError(f"In the plan {path}: {error}") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path} is not a plan ({problem}): write one with `collage partition`."
        ) from None


def _from_json(document: Mapping[str, Any]) -> Plan:
    if document["format"] != FORMAT:
        raise InputError(f"format {document['format']!r} is not known here: upgrade Collage.")
    return Plan(
        model_sha256=document["model_sha256"],
        target=target_from_table(document["target"]),
        regions=tuple(map(_region_from_json, document["regions"])),
        estimated_cost=document.get("estimated_cost"),
        frozen=bool(document.get("frozen")),
        search=SearchReport(**document.get("search", {})),
        refused=tuple(
            Refusal(entry["backend"], tuple(entry["nodes"]), entry["reason"])
            for entry in document.get("refused", ())
        ),
        shapes={
            name: tuple(tuple(map(int, shape)) for shape in shapes)
            for name, shapes in document.get("shapes", {}).items()
        },
    )


def _region_from_json(entry: Mapping[str, Any]) -> PlannedRegion:
    region = PlannedRegion(**{**entry, "nodes": tuple(entry["nodes"])})
    texts = (region.backend, region.label, *region.nodes)
    if not (
        isinstance(entry["nodes"], list)
        and all(isinstance(text, str) for text in texts)
        and all(isinstance(knob, int | str) for knob in region.variant.values())
    ):
        raise InputError(f"a region needs a backend's name and a list of node names: {entry}.")
    return region
