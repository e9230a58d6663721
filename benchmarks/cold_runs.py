"""Checks that the gain is delivered every time.

    python -m benchmarks.cold_runs [MODEL...]

Each model is optimised five times from a cold cache, twice while another process takes a core for
the first minute. The five bundles then race, and each must be within 7% of the fastest.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import HOST, command, race_of
from benchmarks.menagerie import Entry, build
from collage.plan.machine import this_isa, usable_cores
from collage.workers.local import Workers

MODELS = ("resnet50", "mobilenetv2", "minilm", "minilm_int8")
RUNS = ("quiet 1", "busy 1", "quiet 2", "busy 2", "quiet 3")
_WITHIN = 1.07
_LEAST_LEGS = 4  # Two sessions of one bundle differ by where their weights lie in memory.
_LEAST_ROUNDS = 80
_HOG = "import time\nend = time.monotonic() + 60\nwhile time.monotonic() < end: pass"


@contextmanager
def _core_taken() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _HOG]) as hog:
        try:
            yield
        finally:
            hog.kill()


def optimize_each(entry: Entry, folder: Path) -> dict[str, Any]:
    rows = {}
    for run in RUNS:
        with (
            tempfile.TemporaryDirectory() as cache,
            _core_taken() if "busy" in run else nullcontext(),
        ):
            options = "--inputs", entry.tune, "--cache", cache, "-o", folder / run
            seconds, report = command("optimize", entry.model, *options)
        rows[run] = {"search": seconds, "shares": report["shares"], "notes": report["notes"]}
    return rows


def race_bundles(entry: Entry, folder: Path) -> dict[str, dict[str, float]]:
    paths = {HOST: entry.model} | {run: folder / run for run in RUNS}
    samples, legs = [dict(np.load(entry.tune))], []
    with closing(Workers(folder, 1)) as workers:
        while len(legs) < _LEAST_LEGS or sum(len(leg[HOST]) for leg in legs) < _LEAST_ROUNDS:
            legs.append(workers.call(race_of, paths, samples, usable_cores()))
    times = np.log([[seconds for leg in legs for seconds in leg[name]] for name in paths])
    # Each time counts against its round's mean, so that all the ratios agree with each other.
    host, *paces = np.exp(np.median(times - times.mean(axis=0), axis=1))
    return {
        run: {"speedup": host / pace, "over_best": pace / min(paces)}
        for run, pace in zip(RUNS, paces, strict=True)
    }


def main() -> int:
    worst = 1.0
    for name in sys.argv[1:] or MODELS:
        folder = Path("build/benchmark", this_isa().name, f"cold-{name}")
        folder.mkdir(parents=True, exist_ok=True)
        searches, race = optimize_each(build(name), folder), race_bundles(build(name), folder)
        rows = {run: searches[run] | race[run] for run in RUNS}
        (folder / "runs.json").write_text(json.dumps(rows, indent=1))
        for run, row in rows.items():
            print(
                f"{name}, {run}: {row['speedup']:.2f}x {HOST}, {row['over_best'] - 1:.1%} behind "
                f"the best, found in {row['search']:.0f} s",
                flush=True,
            )
        worst = max(worst, *(row["over_best"] for row in rows.values()))
    return int(worst > _WITHIN)


if __name__ == "__main__":
    sys.exit(main())
