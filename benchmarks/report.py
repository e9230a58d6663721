"""The benchmark's results as Markdown tables and a chart."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.budget_tables import budget_tables
from benchmarks.generation.exports import MODELS
from benchmarks.generation.tables import generation_tables
from benchmarks.measure import BACKENDS, COLLAGE, GREEDY, HOST, NO_KERNELS
from benchmarks.menagerie import NAMES, SHIPPED, corpus
from benchmarks.peers import PEERS
from benchmarks.sections import table, with_section
from collage.plan.target import Target

Rows = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Setting:
    title: str
    threads: int
    batch: int
    models: Sequence[str]
    callers: int = 1  # at once


BUDGETS, GENERATION = "budgets", "generation"  # a setting of another kind
SETTINGS = {
    "main": Setting("2 threads, batch 1", 2, 1, NAMES),
    "shipped": Setting("2 threads", 2, 1, SHIPPED),
    "one-thread": Setting("1 thread, batch 1", 1, 1, ("resnet18", "minilm")),
    "two-callers": Setting("2 callers at once, 1 thread each", 1, 1, ("resnet18", "minilm"), 2),
    "batch-8": Setting("2 threads, batch 8", 2, 8, ("resnet18", "minilm")),
}


def write_report(results: Path, docs: Path) -> None:
    target = Target()
    engines = ", ".join(
        f"{n} {version(n)}" for n in ("onnxruntime", "openvino", "MNN", "apache-tvm")
    )
    lowered, page = _rows(results, BUDGETS, corpus.NAMES), docs / "results.md"
    sections = {
        target.isa: _exact_parts(results, "main", "one-thread", "two-callers", "batch-8")
        + _cold_parts(results),
        f"{target.isa} on models as they ship": _exact_parts(results, "shipped"),
        f"{target.isa} under budgets": list(budget_tables(lowered)) if lowered else [],
        f"{target.isa} in generation": list(generation_tables(_rows(results, GENERATION, MODELS))),
    }
    for title, parts in sections.items():
        if parts:
            text = "\n\n".join([f"{target.cpu}; {engines}.", *parts])
            page.write_text(with_section(page.read_text(), title, text))
    if len(rows := _rows(results, "main", NAMES)) == len(NAMES):
        _draw(rows, target.isa, docs / "speedup.svg")


def _exact_parts(results: Path, *keys: str) -> list[str]:
    """The first setting gets all tables, and the others that of the speeds."""
    parts = []
    for key in keys:
        setting = SETTINGS[key]
        if rows := _rows(results, key, (*NAMES, *SHIPPED)):
            raced = {column for row in rows.values() for column in row["cells"]}
            columns = [c for c in (*PEERS, GREEDY, NO_KERNELS, COLLAGE) if c in raced]
            parts += [f"### {setting.title}", _speed_table(rows, columns)]
        if rows and key == keys[0]:
            missing = ", ".join(name for name in setting.models if name not in rows)
            parts += [
                f"Geometric mean of the {len(rows)} speed-ups: **{_mean(rows):.2f}x**."
                + f" Not run, so the mean does not compare with another CPU's: {missing}."
                * bool(missing),
                "#### Distance from ONNX Runtime",
                _accuracy_table(rows),
                "#### Each backend's share of the time",
                _share_table(rows),
                "#### Searching and loading",
                _cost_table(rows),
            ]
    return parts


def _cold_parts(results: Path) -> list[str]:
    cold = sorted(results.glob("cold-*/runs.json"))
    return ["### Five cold runs", _cold_table(cold)] if cold else []


def _rows(results: Path, key: str, names: Sequence[str]) -> Rows:
    paths = {name: results / f"{key}-{name}.json" for name in names}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def _mean(rows: Rows) -> float:
    return geometric_mean(row["speedup"]["value"] for row in rows.values())


def _speed_table(rows: Rows, columns: Sequence[str]) -> str:
    def cell(found: Mapping[str, Any]) -> str:
        if "seconds" in found:
            return f"{found['seconds'] * 1e3:.{1 if found['seconds'] < 0.1 else 0}f}"
        return "refuses" if "refuses" in found else "wrong"

    def line(name: str, row: Mapping[str, Any]) -> list[str]:
        speedup = row["speedup"]
        return [
            name + " (seeded)" * (row["weights"] == "seeded"),
            *(cell(row["cells"][c]) if c in row["cells"] else "" for c in columns),
            f"**{speedup['value']:.2f}x**",
            f"{speedup['low']:.2f}-{speedup['high']:.2f}",
            row["rival"],
            f"{row['cells'][COLLAGE].get('error', math.nan):.0e}",
        ]

    headings = ["ms a call", *columns, "Speed-up", "Interval", "Over", "Error"]
    return table(headings, (line(name, row) for name, row in rows.items()))


def _accuracy_table(rows: Rows) -> str:
    columns = [name for name in (*PEERS, COLLAGE) if name != HOST]

    def line(name: str, row: Mapping[str, Any]) -> list[str]:
        rule, errors = row["accuracy"], (row["cells"][column].get("error") for column in columns)
        figures = (rule["noise"], rule["limit"], *errors)
        cells = ("" if x is None else f"{x:.1e}" if x < 1e9 else "unlike" for x in figures)
        return [name, rule["measure"], *cells]

    headings = ["", "Measure", "Itself", "Limit", *columns]
    return table(headings, (line(name, row) for name, row in rows.items()))


def _cold_table(paths: Sequence[Path]) -> str:
    def cell(run: Mapping[str, float]) -> str:
        return f"{run['speedup']:.2f}x, {run['over_best'] - 1:.1%}, {run['search']:.0f} s"

    rows = {path.parent.name.removeprefix("cold-"): json.loads(path.read_text()) for path in paths}
    runs = list(next(iter(rows.values())))
    lines = ([name, *(cell(row[run]) for run in runs)] for name, row in rows.items())
    return table(["Over ONNX Runtime, behind the best, search", *runs], lines)


def _share_table(rows: Rows) -> str:
    def line(name: str, row: Mapping[str, Any]) -> list[str]:
        cells = (f"{row['shares'][b]:.0%}" if b in row["shares"] else "" for b in BACKENDS)
        kinds = (f"{kind} {share:.0%}" for kind, share in row["kinds"].items() if share >= 0.03)
        return [name, *cells, ", ".join(kinds)]

    headings = ["", *BACKENDS, "Where the time goes"]
    shares = table(headings, (line(name, row) for name, row in rows.items()))
    idle = [f"`{b}`" for b in BACKENDS if all(b not in row["shares"] for row in rows.values())]
    return f"{shares}\n\nWins nowhere: {', '.join(idle)}." if idle else shares


def _cost_table(rows: Rows) -> str:
    def line(name: str, row: Mapping[str, Any]) -> list[str]:
        ours, host, search = row["footprint"], row["host_footprint"], row["search"]
        predicted = row["predicted"] / row["confirmed"]
        drift = row["host_predicted"] / row["host_confirmed"]
        return [
            name,
            f"{row['cold']:.0f}",
            f"{row['warm']:.0f}",
            f"{search['offered']} / {search['measured']} / {row['measured_again']}",
            f"{predicted:.2f} / {predicted / drift:.2f}",
            f"{ours['load']:.2f} / {host['load']:.2f}",
            f"{ours['peak'] / 1e6:.0f} / {host['peak'] / 1e6:.0f}",
            f"{row['size']:.2f}",
        ]

    headings = [
        "",
        "Cold, s",
        "Warm, s",
        "Offered / measured cold / warm",
        "Predicted over measured (as is / less drift)",
        "Load, s (bundle / ORT)",
        "Peak MB (bundle / ORT)",
        "Size over the model's",
    ]
    return table(headings, (line(name, row) for name, row in rows.items()))


def _draw(rows: Rows, isa: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = sorted(rows, key=lambda name: rows[name]["speedup"]["value"])
    values, lows, highs = (
        [rows[n]["speedup"][key] for n in names] for key in ("value", "low", "high")
    )
    figure = Figure(figsize=(7, 0.28 * len(names) + 0.9), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [value - 1 for value in values], left=1, color="#3b78b8", height=0.65)
    axes.hlines(names, lows, highs, color="#222222", linewidth=1)
    for position, (value, high) in enumerate(zip(values, highs, strict=True)):
        axes.text(high + 0.02, position, f"{value:.2f}x", va="center", fontsize=9)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xlim(min(0.9, *lows), max(highs) + 0.2)
    axes.set_xlabel(f"Speed-up over the fastest single engine on {isa} (mean {_mean(rows):.2f}x)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "collage"}):
        figure.savefig(path, metadata={"Date": None})
