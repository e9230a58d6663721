"""The commands that need the whole tool. Each returns its result as JSON, and a way to print it."""

import json
import sys
import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from collage.backends.registry import installed_backends, with_backends
from collage.bundle.folder import check_destination
from collage.cost.cache import Cache
from collage.cost.runner import Progress
from collage.errors import InputError
from collage.files import check_file_destination, replacing
from collage.pipeline import api
from collage.pipeline.bench import bench
from collage.pipeline.genai import GenaiFolder, optimize_folder
from collage.pipeline.options import Keywords
from collage.pipeline.result import Result
from collage.pipeline.store import Skipped, optimize_store
from collage.plan.plan import read_plan
from collage.plan.target import Target
from collage.plan.target_file import target_to_table, target_to_toml
from collage.report import sections, terminal
from collage.report.explanation import explain, explain_node
from collage.report.ledger import Ledger
from collage.report.page import write_page
from collage.report.summary import EXEC, GENAI, LOAD, of_race
from collage.report.text import counted, duration, printable
from collage.store.folder import Store

Outcome = tuple[Any, Callable[[], None]]


def run_command(arguments: Namespace) -> None:
    document, show = _COMMANDS[arguments.command](arguments)
    if arguments.json:
        print(json.dumps(document, indent=1))
    else:
        show()


def _progress() -> Progress:
    start = time.monotonic()
    return lambda message: print(f"[{time.monotonic() - start:4.0f} s] {message}", file=sys.stderr)


def _keywords(arguments: Namespace) -> Any:
    given = {
        key: value for key, value in vars(arguments).items() if key in Keywords.__annotations__
    }
    return given | {"shape": dict(arguments.shape or ()), "progress": _progress()}


def _optimize(arguments: Namespace) -> Outcome:
    if Store.is_at(arguments.model):
        return _optimize_store(arguments)
    if arguments.output is None:
        raise InputError(
            f"{arguments.model} is not a store, so the bundle needs a name: add -o model.collage."
        )
    if GenaiFolder.is_at(arguments.model):
        folder, keywords = GenaiFolder.open(arguments.model), _keywords(arguments)
        result = optimize_folder(folder, arguments.output, fallback=arguments.fallback, **keywords)
        return _optimized(result, arguments.output, GENAI)
    check_destination(arguments.output)
    result = api.optimize(arguments.model, **_keywords(arguments))
    result.save(arguments.output, fallback=arguments.fallback)
    return _optimized(result, arguments.output)


def _optimize_store(arguments: Namespace) -> Outcome:
    if arguments.output is not None:
        raise InputError("A store's bundles go inside it: leave out -o.")
    if not arguments.fallback:
        raise InputError("An unchanged program needs the fallback: leave out --no-fallback.")
    documents, count = [], 0
    for own in optimize_store(Store.open(arguments.model), **_keywords(arguments)):
        if isinstance(own, Skipped):
            warnings.warn(printable(f"{own.name} gets no bundle. {own.reason}"), stacklevel=1)
            documents.append({"model": own.name, "error": own.reason})
            continue
        document, show = _optimized(own.result, own.path, EXEC)
        documents.append({"model": own.name, **document})
        count += 1
        if not arguments.json:  # The next one takes minutes.
            print(f"\n{own.name}")
            show()
    if not count:
        raise InputError(f"No model of {arguments.model} got a bundle: the warnings say why.")
    return documents, lambda: print(f"\nOptimised {count} of {counted(len(documents), 'model')}.")


def _optimized(result: Result, path: Path, usage: str = LOAD) -> Outcome:
    comparison = result.comparison
    assert comparison is not None

    def show() -> None:
        terminal.print_summary(of_race(comparison, result.plan, usage=usage), result.notes)
        terminal.print_comparison(comparison, result.notes)
        terminal.print_frontier(result.plan)
        terminal.print_shares(result.plan)
        terminal.print_search(result.plan)
        print(f"Wrote {path}")

    document = {
        "bundle_path": str(path),
        **asdict(comparison),
        "busy": comparison.is_busy,
        "shares": result.shares,
        "estimated_cost": result.plan.estimated_cost,
        "search": asdict(result.plan.search),
        "notes": result.notes,
        "accuracy": result.plan.accuracy and asdict(result.plan.accuracy),
    }
    return document, show


def _partition(arguments: Namespace) -> Outcome:
    check_file_destination(arguments.output)
    plan = api.partition(arguments.model, **_keywords(arguments))
    plan.save(arguments.output)

    def show() -> None:
        terminal.print_plan(plan)
        print(f"Wrote {arguments.output}")

    return plan.to_json(), show


def _wrote(arguments: Namespace) -> Outcome:
    return {"output": str(arguments.output)}, lambda: print(f"Wrote {arguments.output}")


def _build(arguments: Namespace) -> Outcome:
    check_destination(arguments.output)
    options = {"cache": arguments.cache, "custom_ops": arguments.custom_ops, "ray": arguments.ray}
    result = api.build(arguments.model, arguments.plan, **options)
    result.save(arguments.output, fallback=arguments.fallback)
    return _wrote(arguments)


def _rewrite(arguments: Namespace) -> Outcome:
    api.rewrite(arguments.model, arguments.plan, arguments.output, custom_ops=arguments.custom_ops)
    return _wrote(arguments)


def _bench(arguments: Namespace) -> Outcome:
    comparison = bench(
        arguments.bundle,
        inputs=arguments.inputs,
        threads=arguments.threads,
        seconds=arguments.seconds,
        progress=_progress(),
    )

    def show() -> None:
        plan = None
        with suppress(InputError):  # A bundle runs without its plan.
            plan = read_plan(arguments.bundle)
        made_up = "The samples were made up, at the tuned shapes: pass --inputs for real ones."
        notes = [] if arguments.inputs else [made_up]
        terminal.print_summary(of_race(comparison, plan, is_rerun=True), notes)
        terminal.print_comparison(comparison)

    return asdict(comparison) | {"busy": comparison.is_busy}, show


def _explain(arguments: Namespace) -> Outcome:
    ledger = Ledger(read_plan(arguments.plan))
    first_screen = None
    if arguments.node is None:
        whole = explain(ledger)
        first_screen = sections.first_screen(whole, ledger.plan), whole.notes
        document, shown = asdict(whole), sections.for_terminal(whole)
    else:
        node = explain_node(ledger, ledger.find(arguments.node))
        document, shown = asdict(node), [sections.node(node)]
    if arguments.html:
        write_page(ledger, arguments.plan.resolve().name, arguments.html)
        document["output"] = str(arguments.html)

    def show() -> None:
        if first_screen:
            terminal.print_summary(*first_screen)
        terminal.print_sections(shown)
        if arguments.html:
            print(f"\nWrote {arguments.html}")

    return document, show


def _backends(arguments: Namespace) -> Outcome:
    backends, broken = installed_backends(Target())
    found = [(b.name, b.kind, b.version, b.unavailable()) for b in backends]
    found += [(name, "plug-in", None, reason) for name, reason in broken.items()]
    document = [
        {"name": name, "kind": kind, "version": version, "available": not reason, "reason": reason}
        for name, kind, version, reason in found
    ]
    rows = [
        [name, kind, version or "", f"unavailable: {reason}" if reason else "available"]
        for name, kind, version, reason in found
    ]
    return document, lambda: terminal.print_table(["backend", "kind", "version", "status"], rows)


def _cache(arguments: Namespace) -> Outcome:
    action, file = arguments.action, arguments.file
    if (file is None) == (action in ("export", "merge")):
        raise InputError(f"`collage cache {action}` {'takes no' if file else 'needs a'} file.")
    with closing(Cache(arguments.cache)) as cache:
        if action != "list":
            count = cache.clear() if file is None else getattr(cache, action)(file)
            done = {"clear": "cleared", "export": "exported", "merge": "merged"}[action]
            return {done: count}, lambda: print(f"{done.capitalize()} {count} records")
        records = cache.records()

    def show() -> None:
        costs = [(r["subject"], r["value"]) for r in records if r["kind"] == "cost"]
        rows = [
            [subject, cost.get("reason") or duration(cost["value"])]
            for subject, cost in costs
            if not subject.startswith("ort:")
        ]
        if rows:
            terminal.print_table(["candidate", "cost"], rows)
        kinds = Counter(record["kind"] for record in records)
        counts = ", ".join(f"{count} of kind {kind}" for kind, count in kinds.items())
        print(f"{cache.path}: {len(records)} records{counts and f' ({counts})'}")

    return {"path": str(cache.path), "records": records}, show


def _target(arguments: Namespace) -> Outcome:
    target = with_backends(Target(), None)
    backends = {backend.name: backend for backend in installed_backends(target)[0]}
    specs = (
        replace(spec, version=backends[spec.name].version, settings=backends[spec.name].settings)
        for spec in target.backends
    )
    target = replace(target, backends=tuple(specs))
    if arguments.output is None:
        return target_to_table(target), lambda: print(target_to_toml(target), end="")
    with replacing(arguments.output) as partial:
        partial.write_text(target_to_toml(target), encoding="utf-8")
    return _wrote(arguments)


_COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "optimize": _optimize,
    "partition": _partition,
    "build": _build,
    "rewrite": _rewrite,
    "bench": _bench,
    "explain": _explain,
    "backends": _backends,
    "cache": _cache,
    "target": _target,
}
