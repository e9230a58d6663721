"""The results under accuracy budgets, as Markdown."""

from collections.abc import Iterator, Mapping
from statistics import geometric_mean
from typing import Any

from benchmarks.budgets import COARSE, FINE, MATCHED, is_within
from benchmarks.menagerie.corpus import NAMES
from benchmarks.quantizers import LOWERED_PEERS
from benchmarks.sections import table
from collage.report.budget import figure

Row = Mapping[str, Any]


def budget_tables(rows: Mapping[str, Row]) -> Iterator[str]:
    for budget, title in ((FINE, "Under a fine budget"), (COARSE, "Under a coarse budget")):
        headings = [
            "Speed-up (score)",
            "Budget",
            *LOWERED_PEERS,
            "Collage",
            "Over the best peer within",
        ]
        yield f"### {title}"
        yield table(headings, ([name, *_line(row, budget)] for name, row in rows.items()))
        mean = geometric_mean(_gain(row, budget) for row in rows.values())
        missing = ", ".join(name for name in NAMES if name not in rows)
        yield (
            f"Geometric mean of Collage's {len(rows)} speed-ups: **{mean:.2f}x**."
            + f" Not run: {missing}." * bool(missing)
        )
    yield "### At the score of the fastest quantised peer, and what the budgets cost"
    headings = [
        "",
        "That peer",
        "Collage",
        "Cold, s",
        "Other budgets, s",
        "Peak MB (fine / coarse / ORT)",
        "Size without the fallback (fine / coarse)",
    ]
    yield table(headings, ([name, *_costs(row)] for name, row in rows.items()))


def _holds(row: Row, name: str, budget: str) -> bool:
    metric, limit = row["budgets"][budget]
    cell = row["cells"][name]
    return "speedup" in cell and is_within(metric, cell["scores"][metric], limit)


def _gain(row: Row, budget: str) -> float:
    """A bundle that misses its budget gains nothing."""
    return row["cells"][budget]["speedup"] if _holds(row, budget, budget) else 1.0


def _cell(row: Row, name: str, budget: str) -> str:
    cell, metric = row["cells"][name], row["budgets"][budget][0]
    if "speedup" not in cell:
        return "refuses"
    score = cell["scores"][metric]
    text = f"{cell['speedup']:.2f}x ({figure(metric, score) if abs(score) < 1e6 else 'unlike'})"
    return f"**{text}**" if _holds(row, name, budget) else text


def _line(row: Row, budget: str) -> list[str]:
    within = [row["cells"][n]["speedup"] for n in LOWERED_PEERS if _holds(row, n, budget)]
    cells = (_cell(row, name, budget) for name in (*LOWERED_PEERS, budget))
    lead = _gain(row, budget) / max([1.0, *within])
    return ["{}={:g}".format(*row["budgets"][budget]), *cells, f"{lead:.2f}x"]


def _costs(row: Row) -> list[str]:
    cells, peer = row["cells"], row["fastest_quantized"]
    peaks = (cells[FINE]["footprint"], cells[COARSE]["footprint"], row["host_footprint"])
    return [
        f"{peer}, {cells[peer]['speedup']:.2f}x",
        _cell(row, MATCHED, MATCHED),
        f"{cells[COARSE]['search']:.0f}",
        f"{cells[FINE]['search']:.0f}, {cells[MATCHED]['search']:.0f}",
        " / ".join(f"{each['peak'] / 1e6:.0f}" for each in peaks),
        " / ".join(f"{cells[budget]['size']:.2f}" for budget in (FINE, COARSE)),
    ]
