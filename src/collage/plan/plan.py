"""A plan: which backend runs which nodes, and its file format."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from collage.errors import InputError, suggestion
from collage.files import StrPath, digest, read_text, replacing
from collage.plan.accuracy import Accuracy
from collage.plan.decode import decoded
from collage.plan.survey import Survey
from collage.plan.target import Target
from collage.plan.target_file import target_from_table, target_to_table

FORMAT = 1

Shape = tuple[int, ...]

_Kind = tuple[str, tuple[type, ...]]
_TEXT, _LIST, _OBJECT = ("text in quotes", (str,)), ("a list", (list,)), ("an object", (dict,))
_COST = "a number or null", (int, float, type(None))
_PLAN_KEYS: dict[str, _Kind] = {
    "format": ("a whole number", (int, float)),
    "estimated_cost": _COST,
    "model_sha256": _TEXT,
    "frozen": ("true or false", (bool,)),
    "rewritten": ("true or false", (bool,)),
    "target": _OBJECT,
    "search": _OBJECT,
    "regions": _LIST,
    "refused": _LIST,
    "shapes": _OBJECT,
    "race": _OBJECT,
    "notes": _LIST,
    "survey": _OBJECT,
    "accuracy": _OBJECT,
    "calibration": _OBJECT,
    "bodies": _OBJECT,
}
_REGION_KEYS: dict[str, _Kind] = {
    "backend": _TEXT,
    "nodes": _LIST,
    "label": _TEXT,
    "variant": _OBJECT,
    "cost": _COST,
    "damage": _COST,
}


@dataclass(frozen=True)
class PlannedRegion:
    backend: str
    nodes: tuple[str, ...]
    label: str = ""
    variant: Mapping[str, int | str] = field(default_factory=dict)
    cost: float | None = None
    damage: float | None = None  # the predicted share of an accuracy budget that it takes

    @property
    def rung(self) -> str:
        return str(self.variant.get("rung", ""))


@dataclass(frozen=True)
class Refusal:
    backend: str
    nodes: tuple[str, ...]
    reason: str
    kind: str = ""  # of `Invalid`. The first plans do not record it.
    label: str = ""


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
    race: Mapping[str, Any] = field(default_factory=dict)  # what `optimize` measured end to end
    notes: tuple[str, ...] = ()  # what `optimize` had to say, such as why it dropped a cover
    survey: Survey = field(default_factory=Survey, repr=False)
    accuracy: Accuracy | None = None  # of a search under a budget
    calibration: Mapping[str, str] = field(default_factory=dict, repr=False)  # `Channels`, by node
    rewritten: bool = False  # Its nodes are those of the model after `graph/rewrites`.
    # By the name of an If, a Loop or a Scan, and the attribute that holds the body.
    bodies: Mapping[str, Mapping[str, "Plan"]] = field(default_factory=dict, repr=False)

    @property
    def is_lowered(self) -> bool:
        return any(region.rung for region in self.regions)

    def to_json(self) -> dict[str, Any]:
        under_budget = {"accuracy": asdict(self.accuracy)} if self.accuracy else {}
        under_budget |= {"calibration": dict(self.calibration)} if self.calibration else {}
        bodies = {n: {a: p.to_json() for a, p in own.items()} for n, own in self.bodies.items()}
        return {
            "format": FORMAT,
            "estimated_cost": self.estimated_cost,
            "model_sha256": self.model_sha256,
            "frozen": self.frozen,
            **({"rewritten": True} if self.rewritten else {}),
            "target": target_to_table(self.target),
            "search": asdict(self.search),
            "regions": list(map(_without_blanks, self.regions)),
            "refused": list(map(_without_blanks, self.refused)),
            "shapes": dict(self.shapes),
            "race": dict(self.race),
            "notes": list(self.notes),
            "survey": self.survey.to_json(),
            **under_budget,
            **({"bodies": bodies} if bodies else {}),
        }

    def save(self, path: StrPath) -> None:
        with replacing(Path(path)) as partial:
            partial.write_text(_one_entry_a_line(self.to_json()) + "\n", encoding="utf-8")


def _without_blanks(entry: PlannedRegion | Refusal) -> dict[str, Any]:
    fields = asdict(entry)
    return {key: x for key, x in fields.items() if x not in ("", {}, None) or key == "reason"}


def placement_digest(regions: Iterable[PlannedRegion]) -> str:
    return digest(sorted((r.backend, sorted(r.nodes), repr(r.variant)) for r in regions))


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

    def nested(value: Any) -> str:
        return _one_entry_a_line(value).replace("\n", "\n  ")

    sections = (
        f"  {flat(key)}: {nested(value) if key == 'survey' else section(value)}"
        for key, value in document.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}"


def read_plan(path: Path) -> Plan:
    """Read a plan file, or the plan inside a bundle."""
    if path.is_dir():
        path /= "plan.json"
    elif path.suffix == ".onnx":
        raise InputError(f"{path} is a model, not a plan: write one with `collage partition`.")
    text = read_text(path, "plan")
    try:
        return _from_json(json.loads(text, parse_constant=_refuse_constant))
    except json.JSONDecodeError as error:
        raise InputError(f"The plan {path} is not valid JSON: {error}.") from None
    except InputError as error:
        raise InputError(f"In the plan {path}: {error}") from None
    except (
        KeyError,
        TypeError,
        AttributeError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(
            f"{path} is not a plan ({problem}): write one with `collage partition`."
        ) from None


def _refuse_constant(word: str) -> NoReturn:
    raise InputError(f"{word} is not a JSON number. For an unknown cost, write null.")


def _from_json(document: Any) -> Plan:
    if not isinstance(document, dict):
        raise TypeError("it is not a JSON object")
    _check_keys({"format": document["format"]}, _PLAN_KEYS)  # A later format may have other keys.
    if document["format"] != FORMAT:
        raise InputError(f"format {document['format']!r} is not known here: upgrade Collage.")
    _check_keys(document, _PLAN_KEYS)
    return Plan(
        model_sha256=document["model_sha256"],
        target=target_from_table(document["target"]),
        regions=tuple(map(_region_from_json, document["regions"])),
        estimated_cost=decoded(float | None, document.get("estimated_cost"), "estimated_cost"),
        frozen=bool(document.get("frozen")),
        rewritten=bool(document.get("rewritten")),
        bodies={
            node: {attribute: _from_json(own) for attribute, own in plans.items()}
            for node, plans in document.get("bodies", {}).items()
        },
        search=decoded(SearchReport, document.get("search", {}), "search"),
        refused=decoded(tuple[Refusal, ...], document.get("refused", ()), "refused"),
        shapes={
            name: tuple(tuple(map(int, shape)) for shape in shapes)
            for name, shapes in document.get("shapes", {}).items()
        },
        race=document.get("race", {}),
        notes=decoded(tuple[str, ...], document.get("notes", ()), "notes"),
        survey=decoded(Survey, document.get("survey", {}), "survey"),
        accuracy=decoded(Accuracy | None, document.get("accuracy"), "accuracy"),
        calibration=decoded(Mapping[str, str], document.get("calibration", {}), "calibration"),
    )


def _region_from_json(entry: Any) -> PlannedRegion:
    if not isinstance(entry, dict):
        raise TypeError(f"the region {entry!r} is not a JSON object")
    _check_keys(entry, _REGION_KEYS)
    if not all(isinstance(name, str) for name in entry["nodes"]):
        raise InputError(f"a region's nodes must be names in quotes: {entry['nodes']}.")
    for key in ("cost", "damage"):
        decoded(float | None, entry.get(key), f"a region's {key}")
    details = {key: entry[key] for key in entry.keys() - {"backend", "nodes"}}
    return PlannedRegion(entry["backend"], tuple(entry["nodes"]), **details)


def _check_keys(table: Mapping[str, Any], kinds: Mapping[str, _Kind]) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise InputError(f"unknown key {key!r}. {suggestion(key, kinds)}")
        description, types = kinds[key]
        if type(value) not in types:
            raise InputError(f"{key} is {reprlib.repr(value)}, but must be {description}.")
