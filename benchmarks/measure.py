"""One model's row of the benchmark: optimise it, then race the bundles against each engine."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import collage
from benchmarks.agreement import MEASURES, PEAK, host_noise
from benchmarks.menagerie import Entry
from benchmarks.peers import PEERS
from collage.cost.timing import paired_ratio, race
from collage.plan.plan import Plan, read_plan
from collage.plan.shares import region_shares
from collage.runtime.ort import Feeds
from collage.workers.local import JobFailed, Workers

HOST, COLLAGE, GREEDY, NO_KERNELS = "ONNX Runtime", "Collage", "Greedy", "No kernels"
BACKENDS = ("tvm", "dnnl", "openvino", "mnn", "ort")
_RACE_SECONDS = 15
_ENGINES = "openvino,mnn,ort"

# A fresh process that loads a model or a bundle, runs it, and says what that took.
_FOOTPRINT = """
import json, sys, time, numpy
start = time.perf_counter()
import collage
path, sample, threads = sys.argv[1:]
if path.endswith(".onnx"):
    from collage.runtime import ort
    session = ort.open_session(path, ort.session_options(int(threads)))
else:
    session = collage.load(path)
seconds = time.perf_counter() - start
for _ in range(2):
    session.run(None, dict(numpy.load(sample)))
fields = dict(line.split(":") for line in open("/proc/self/status"))
print(json.dumps({"load": seconds, "peak": int(fields["VmHWM"].split()[0]) * 1024}))
"""


def measure(
    entry: Entry, *, threads: int, batch: int, baselines: bool, callers: int = 1
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tune = folder / "tune.npz"
        np.savez(tune, **_batched(entry.tune, batch))
        samples = [_batched(path, batch) for path in entry.races]
        options = [entry.model, "--inputs", tune, "--threads", threads, "--cache", folder]
        bundles = {COLLAGE: folder / "collage"}
        options += ["--backends", ",".join(BACKENDS)]
        cold, report = command("optimize", *options, "-o", bundles[COLLAGE])
        plan = read_plan(bundles[COLLAGE] / "plan.json")
        for refusal in plan.refused:  # The host stands in for these, so only the speed shows them.
            if refusal.kind == "failed":
                print(f"{entry.name}: {refusal.backend} failed: {refusal.reason}", flush=True)
        host = next(entry for entry in report["engines"] if entry["name"] == "ort")
        row = {
            "weights": entry.weights,
            "cold": cold,
            "predicted": report["estimated_cost"],
            "confirmed": report["bundle"]["seconds"],
            "host_predicted": sum(node.host_cost for node in plan.survey.nodes),
            "host_confirmed": host["seconds"],
            "shares": report["shares"],
            "kinds": _kinds_of_work(plan),
            "search": report["search"],
            "notes": report["notes"],
            "size": size_of(bundles[COLLAGE]) / entry.model.stat().st_size,
            "footprint": footprint(bundles[COLLAGE], tune, threads),
            "host_footprint": footprint(entry.model, tune, threads),
        }
        row["warm"], again = command("optimize", *options, "-o", folder / "again")
        row["measured_again"] = again["search"]["measured"]
        if baselines:
            bundles |= {NO_KERNELS: folder / "engines", GREEDY: folder / "greedy"}
            command("optimize", *options, "--backends", _ENGINES, "-o", bundles[NO_KERNELS])
            plan = folder / "greedy.json"
            command("partition", *options, "--strategy=greedy", "--estimator=mock", "-o", plan)
            with suppress(subprocess.CalledProcessError):  # Its cell then says so.
                command("build", entry.model, plan, "--cache", folder, "-o", bundles[GREEDY])
        return row | _compare(entry, bundles, samples, threads, callers, folder)


def _kinds_of_work(plan: Plan) -> dict[str, float]:
    """Shares of the time: by family for kernels, and by op for the host."""
    nodes, shares = {node.name: node for node in plan.survey.nodes}, defaultdict(float)
    for region, share in zip(plan.regions, region_shares(plan), strict=True):
        if region.backend != "ort":
            shares[region.label or region.backend] += share
            continue
        own = [nodes[name] for name in region.nodes]
        for node in own:
            shares[node.op] += share * node.host_cost / (sum(n.host_cost for n in own) or 1)
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def size_of(bundle: Path) -> int:
    return sum(path.stat().st_size for path in bundle.iterdir())


def _batched(path: Path, batch: int) -> Feeds:
    return {name: np.repeat(array, batch, axis=0) for name, array in np.load(path).items()}


def command(*words: object) -> tuple[float, Any]:
    start = time.monotonic()
    line = [sys.executable, "-m", "collage", *map(str, words), "--json"]
    output = subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout
    return time.monotonic() - start, json.loads(output)


def footprint(path: Path, sample: Path, threads: int) -> Any:
    line = [sys.executable, "-c", _FOOTPRINT, str(path), str(sample), str(threads)]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def _compare(
    entry: Entry,
    bundles: dict[str, Path],
    samples: Sequence[Feeds],
    threads: int,
    callers: int,
    folder: Path,
) -> dict[str, Any]:
    model, by = entry.model, MEASURES.get(entry.name, PEAK)
    workers = Workers(folder, 1)  # An engine that crashes on a model costs only its own cell.
    try:
        expected = workers.call(_outputs, HOST, model, samples, threads)
        noise = workers.call(host_noise, by, model, samples, expected, threads)
        cells: dict[str, dict[str, Any]] = {}
        paths = dict.fromkeys(PEERS, model) | bundles
        for name, path in paths.items():
            try:
                found = workers.call_within(120, _outputs, name, path, samples, threads)
                cells[name] = {"error": min(by.between(found, expected), 1e9)}
            except JobFailed as failure:
                cells[name] = {"refuses": str(failure)[:200]}
        right = (name for name, cell in cells.items() if cell.get("error", 1e9) <= by.limit(noise))
        times = workers.call_within(
            3600, race_of, {n: paths[n] for n in right}, samples, threads, callers
        )
    finally:
        workers.close()
    for name, rounds in times.items():
        cells[name]["seconds"] = median(rounds) / len(samples) / callers
    peers = (name for name in PEERS if name in times)
    rival = min(peers, key=lambda name: paired_ratio(times[name], times[HOST]).value)
    # A bundle that is wrong gains nothing.
    speedup = asdict(paired_ratio(times[rival], times.get(COLLAGE, times[rival])))
    accuracy = {"measure": by.name, "noise": noise, "limit": by.limit(noise)}
    return {"cells": cells, "rival": rival, "speedup": speedup, "accuracy": accuracy}


def _load(name: str, path: Path, samples: Sequence[Feeds], threads: int) -> Any:
    if name in PEERS:
        return PEERS[name](path, samples, threads)
    session = collage.load(path, strict=True)
    return lambda feeds: session.run(None, feeds)


def _outputs(name: str, path: Path, samples: Sequence[Feeds], threads: int) -> list[Any]:
    run = _load(name, path, samples, threads)
    return [[np.array(output) for output in run(feeds)] for feeds in samples]


def _at_once(name: str, path: Path, samples: Sequence[Feeds], threads: int, callers: int) -> Any:
    """The callers share a session, as in a server. Other engines need an instance for each."""
    is_shared = name == HOST or name not in PEERS
    runs = [_load(name, path, samples, threads) for _ in range(1 if is_shared else callers)]
    if callers == 1:
        return runs[0]
    pool, runs = ThreadPoolExecutor(callers), runs * (callers // len(runs))
    return lambda feeds: list(pool.map(lambda run: run(feeds), runs))


def race_of(
    paths: Mapping[str, Path], samples: Sequence[Feeds], threads: int, callers: int = 1
) -> dict[str, list[float]]:
    runs = {name: _at_once(name, path, samples, threads, callers) for name, path in paths.items()}
    return race(runs, samples, _RACE_SECONDS)
