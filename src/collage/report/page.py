"""The report as one HTML file that works offline.

The page gets its words as JSON and sets them as text. Its policy lets only its own script and
style run, and lets it load nothing.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any

from collage.errors import InputError
from collage.files import replacing
from collage.plan.target import HOST
from collage.report import budget, sections, summary
from collage.report.explanation import Explanation, explain, explain_node
from collage.report.folds import Fold, folded
from collage.report.ledger import Answer, Ledger, total
from collage.report.text import counted, duration, first_few, printable

_SCRIPTS: tuple[str, ...] = (
    "dagre/LICENSE.js",
    "dagre/dagre-3.1.5.min.js",
    "elements.js",
    "graph.js",
)
_SCRIPTS += ("frontier.js", "page.js")


def write_page(ledger: Ledger, title: str, path: Path) -> None:
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists and is not an .html file, so it was left: name another.")
    script, style = "\n".join(map(_asset, _SCRIPTS)), _asset("page.css")
    data = json.dumps(_as_text(_data(ledger, title)), separators=(",", ":"))
    page = Template(_asset("page.html")).substitute(
        script=script,
        script_hash=_hash(script),
        style=style,
        style_hash=_hash(style),
        data=data.replace("<", "\\u003c"),
    )
    with replacing(path) as partial:
        partial.write_bytes(page.encode())


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_text, value))
    return printable(value) if isinstance(value, str) else value


def _data(ledger: Ledger, title: str) -> dict[str, Any]:
    whole = explain(ledger)
    answers: dict[Answer, int] = {}  # Most are shared by many nodes.

    def numbered(found: list[Answer]) -> list[int]:
        others = (answer for answer in found if answer.verdict != "chosen")
        return [answers.setdefault(answer, len(answers)) for answer in others]

    regions = [
        {
            "backend": region.backend,
            "kernel": " ".join([region.label, *(f"{k}={v}" for k, v in region.variant.items())]),
            "size": counted(len(region.nodes), "node"),
            "chief": ledger.positions[region.chief_node],
            "cost": region.cost,
            "assumedCost": region.assumed_cost,
            "hostCost": region.host_cost,
            "time": sections.price(region, whole),
            "hostTime": ledger.amount(region.host_cost),
            "answers": numbered(region.alternatives),
        }
        for region in sorted(whole.regions, key=lambda region: region.number)
    ]
    has_edges, shares = bool(ledger.plan.survey.nodes), ledger.by_node(ledger.shares)
    nodes = [
        {
            "name": node.name,
            "alias": node.alias,
            "op": node.op,
            "reads": node.reads if has_edges else [index - 1] * (index > 0),
            "region": ledger.owners.get(index),
            "share": float(f"{shares[index] or 0:.3g}"),
            "answers": numbered(explain_node(ledger, index).answers),
        }
        for index, node in enumerate(ledger.nodes)
    ]
    parts = (sections.backends, sections.regions, sections.cuts, sections.refused, sections.notes)
    checks = (sections.speed, sections.prediction, sections.accuracy, sections.machine)
    raced = sections.contenders(whole.race) if whole.race else []
    assumed = ledger.by_node(ledger.assumed_costs or [None] * len(regions))
    used = [backend.name for backend in whole.backends if backend.regions]
    return {
        "title": title,
        "subtitle": f"{whole.machine['cpu']}, {counted(ledger.plan.target.threads, 'thread')}",
        "summary": sections.first_screen(whole, ledger.plan).labelled(),
        "figures": _figures(whole, ledger),
        "sections": {
            part.__name__: asdict(part(whole)) for part in (*parts, sections.frontier, *checks)
        },
        "frontier": budget.plot(whole.accuracy),
        "host": HOST,
        "backends": list(dict.fromkeys([HOST, *used, *ledger.backends])),
        "speedups": [asdict(entry)["speedup"] for entry in raced],
        "before": ledger.amount(total(region.host_cost for region in whole.regions)),
        "after": _time(range(len(nodes)), ledger, assumed) or "unknown",
        "hasEdges": has_edges,
        "regions": regions,
        "nodes": nodes,
        "answers": list(map(asdict, answers)),
        "root": _box(folded(ledger.nodes), ledger, assumed),
    }


def _figures(whole: Explanation, ledger: Ledger) -> list[tuple[str, str]]:
    extent = counted(len(whole.regions), "region"), f"over {counted(len(ledger.nodes), 'node')}"
    if (race := whole.race) is None:
        return [(ledger.amount(whole.predicted.plan), "predicted; no race has measured it"), extent]
    interval = summary.qualified_interval(race.speedup)
    error = sections.error(race.bundle), f"error, with a limit of {race.error_limit:.1e}"
    for score in race.scores[:1]:
        value = "-" if score.value is None else budget.figure(score.metric, score.value)
        error = value, f"{score.metric}, with a budget of {score.limit:g}"
    return [
        (f"{race.speedup.value:.2f}x", f"over {race.rival}, 95% interval {interval}"),
        (duration(race.bundle.seconds or 0), "for one pass over the samples"),
        error,
        extent,
    ]


def _time(indices: range, ledger: Ledger, assumed: Sequence[float | None]) -> str:
    """Empty where nothing is priced."""
    placed = [index for index in indices if index in ledger.owners]
    cost = total(assumed[index] for index in placed)
    is_rough = any(ledger.costs[index] is None for index in placed)
    return "" if cost is None else "about " * is_rough + ledger.amount(cost)


def _box(fold: Fold, ledger: Ledger, assumed: Sequence[float | None]) -> dict[str, Any] | int:
    """A node's position, or a fold with its words."""
    if fold.kind == "node":
        return fold.start
    indices = range(fold.start, fold.end)
    title = counted(fold.size, "node")
    if fold.kind == "repeat":
        title = f"{fold.count} blocks of {counted(fold.size // fold.count, 'node')}"
    elif fold.kind == "block":
        title = f"Block {fold.count}, {title}"
    # Exporters name a node by its module's path, such as /encoder/layer.3/Add.
    levels = zip(*(ledger.nodes[index].name.split("/")[:-1] for index in indices), strict=False)
    scope = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return {
        "kind": fold.kind,
        "start": fold.start,
        "end": fold.end,
        "title": title,
        "detail": scope or first_few(ledger.chief_ops(indices)),
        "time": _time(indices, ledger, assumed),
        "parts": [_box(part, ledger, assumed) for part in fold.parts],
    }
