"""Targets as tables: the TOML file that users write, and the same keys inside a plan."""

import json
import math
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from collage.errors import InputError, suggestion
from collage.files import read_text
from collage.plan.machine import ISAS
from collage.plan.target import BackendSpec, Target

_Kind = tuple[str, Callable[[Any], bool]]
_TEXT: _Kind = ("text in quotes", lambda v: isinstance(v, str))
_COUNT: _Kind = ("a whole number from 1 up", lambda v: type(v) is int and v > 0)
_RATE: _Kind = ("a number above 0", lambda v: type(v) in (int, float) and 0 < v < math.inf)
_MACHINE_KEYS: dict[str, _Kind] = {
    "cpu": _TEXT,
    "isa": (f"one of {', '.join(ISAS)}", lambda v: isinstance(v, str) and v in ISAS),
    "threads": _COUNT,
    "gflops": _RATE,
    "gbytes_per_second": _RATE,
}
BACKEND_KEYS: dict[str, _Kind] = {
    "name": (
        "a word in quotes, of letters, digits, '_', '.' and '-'",
        lambda v: isinstance(v, str) and re.fullmatch(r"[\w.-]+", v) is not None,
    ),
    "version": _TEXT,
    "ops": (
        'a list of op names, such as ["Relu", "Add"]',
        lambda v: isinstance(v, list | tuple) and all(isinstance(op, str) for op in v),
    ),
    "max_depth": _COUNT,
    "max_exits": _COUNT,
    "gflops": _RATE,
    "mock_cost": ("a number from 0 up", lambda v: type(v) in (int, float) and 0 <= v < math.inf),
}


def read_target(path: Path) -> Target:
    text = read_text(path, "target file")
    if not text.strip():
        raise InputError(f"The target file {path} is empty: start one with `collage target`.")
    try:
        # Text copied from a web page has no-break spaces, which look like any other.
        return target_from_table(tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " ")))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The target file {path} is not valid TOML: {error}.") from None
    except InputError as error:
        raise InputError(f"In the target file {path}: {error}") from None


def target_from_table(table: Mapping[str, Any]) -> Target:
    machine = dict(table)
    tables = machine.pop("backend", [])
    if unknown := sorted(machine.keys() - _MACHINE_KEYS.keys()):
        if unknown[0] in BACKEND_KEYS:
            raise InputError(f"the key {unknown[0]!r} belongs under a [[backend]] line.")
        hint = suggestion(unknown[0], [*_MACHINE_KEYS, "backend"])
        raise InputError(f"unknown key {unknown[0]!r}. {hint}")
    _check_values(machine, _MACHINE_KEYS)
    if not (isinstance(tables, list) and all(isinstance(entry, dict) for entry in tables)):
        raise InputError("start each backend with a [[backend]] line, in double brackets.")
    specs = tuple(map(_spec_from_table, tables))
    names = [spec.name for spec in specs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"the backend {twice!r} is listed twice: keep one table.")
    return Target(**machine, backends=specs)


def _spec_from_table(table: Mapping[str, Any]) -> BackendSpec:
    known = {key: value for key, value in table.items() if key in BACKEND_KEYS}
    # Which settings exist is the backend's to say, when it is looked up.
    settings = {key: value for key, value in table.items() if key not in BACKEND_KEYS}
    if "name" not in known:
        raise InputError('a [[backend]] table has no name: add name = "...".')
    _check_values(known, BACKEND_KEYS)
    if "ops" in known:
        known["ops"] = tuple(known["ops"])
    return BackendSpec(**known, settings=settings)


def _check_values(table: Mapping[str, Any], kinds: Mapping[str, _Kind]) -> None:
    for key, value in table.items():
        description, fits = kinds[key]
        if not fits(value):
            raise InputError(f"{key} is {value!r}, but must be {description}.")


def target_to_table(target: Target) -> dict[str, Any]:
    def given(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if value is not None}

    table = given(asdict(target))
    specs = table.pop("backends")
    for spec in specs:
        spec.update(spec.pop("settings"))
        if spec["mock_cost"] == BackendSpec.mock_cost:
            del spec["mock_cost"]
    return table | {"backend": [given(spec) for spec in specs]}


def target_to_toml(target: Target) -> str:
    def lines(table: Mapping[str, Any]) -> str:
        # JSON spells these scalars and lists as TOML does.
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    table = target_to_table(target)
    backends = table.pop("backend")
    return lines(table) + "".join(f"\n[[backend]]\n{lines(spec)}" for spec in backends)
