"""Races the menagerie, and writes the tables and the chart of the docs."""

import argparse
import json
from pathlib import Path

from benchmarks.budgets import measure_budgets
from benchmarks.generation import race as generation
from benchmarks.measure import measure
from benchmarks.menagerie import NAMES, SHIPPED, build, corpus
from benchmarks.report import BUDGETS, GENERATION, SETTINGS, write_report
from collage.plan.machine import this_isa

RESULTS = Path("build/benchmark", this_isa().name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(NAMES + SHIPPED))
    parser.add_argument("--setting", choices=[*SETTINGS, BUDGETS, GENERATION], action="append")
    parser.add_argument("--report-only", action="store_true", help="use the results so far")
    parser.add_argument("--no-baselines", action="store_true", help="skip Greedy and No kernels")
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    keys = [] if arguments.report_only else arguments.setting or [*SETTINGS, BUDGETS, GENERATION]
    for key in (key for key in keys if key in SETTINGS):
        setting = SETTINGS[key]
        group = SHIPPED if key == "shipped" else NAMES
        for name in (n for n in arguments.names or setting.models if n in group):
            print(f"{name}: {setting.title}", flush=True)
            baselines = key == "main" and not arguments.no_baselines
            row = measure(
                build(name),
                threads=setting.threads,
                batch=setting.batch,
                callers=setting.callers,
                baselines=baselines,
            )
            (RESULTS / f"{key}-{name}.json").write_text(json.dumps(row, indent=1))
            print(f"{name}: {row['speedup']['value']:.2f}x {row['rival']}", flush=True)
    for name in arguments.names or corpus.NAMES if BUDGETS in keys else ():
        if name in corpus.NAMES:
            print(f"{name}: under accuracy budgets", flush=True)
            row = measure_budgets(build(name), threads=2)
            (RESULTS / f"{BUDGETS}-{name}.json").write_text(json.dumps(row, indent=1))
    for name in arguments.names or generation.MODELS if GENERATION in keys else ():
        if name in generation.MODELS:
            rows = generation.measure(name)
            (RESULTS / f"{GENERATION}-{name}.json").write_text(json.dumps(rows, indent=1))
    write_report(RESULTS, Path("docs"))


main()
