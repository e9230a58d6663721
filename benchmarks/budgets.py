"""One model's row under accuracy budgets: against float32, and against the engines' quantisers."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import collage
from benchmarks.agreement import spectral_distance
from benchmarks.measure import BACKENDS, HOST, footprint, size_of
from benchmarks.menagerie import Entry
from benchmarks.menagerie.corpus import samples_of
from benchmarks.peers import PEERS
from benchmarks.quantizers import LOWERED_PEERS
from collage.cost.timing import paired_ratio, race
from collage.precision.metrics import METRICS
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run
from collage.workers.local import JobFailed, Workers

EXACT_PEERS = (HOST, "OpenVINO")
FINE, COARSE, MATCHED = "fine", "coarse", "matched"
SPECTRAL = "spectral"
_LOGITS = {FINE: ("error", 0.002), COARSE: ("kl", 0.01)}
_FEATURES = {FINE: ("error", 0.002), COARSE: ("cosine", 0.999)}
# A relative difference of 0.045 is what a cosine of 0.999 allows.
_WAVES = {FINE: (SPECTRAL, 0.002), COARSE: (SPECTRAL, 0.045)}
_MAPS = {FINE: ("error", 0.002), COARSE: ("error", 0.045)}  # Their blank rows have no cosine.
BUDGETS = {
    "gpt2": _LOGITS,
    "vit": _LOGITS,
    "resnet18": _LOGITS,
    "resnet50": _LOGITS,
    "piper": _WAVES,
    "ocr_detector": _MAPS,
}
_TRANSFORMERS = ("minilm", "bert", "gpt2", "vit", "whisper")
_RACE_SECONDS, _TIMED = 20, 3


def spectral(outputs: Sequence[Any], reference: Sequence[Any]) -> float:
    return spectral_distance(outputs[0], reference[0])


def is_within(metric: str, score: float, limit: float) -> bool:
    return score >= limit if metric == "cosine" else score <= limit


def measure_budgets(entry: Entry, threads: int) -> dict[str, Any]:
    seen, unseen = samples_of(entry)
    budgets = dict(BUDGETS.get(entry.name, _FEATURES))
    metrics = list({metric: None for metric, _ in budgets.values()})
    cells: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder, workers = Path(name), Workers(Path(name), 1)
        paths = dict.fromkeys(EXACT_PEERS, entry.model)

        def score(name: str) -> None:
            arguments = name, paths[name], entry.model, unseen, metrics, threads
            cells.setdefault(name, {})["scores"] = workers.call(_scores, *arguments)

        def optimize(name: str) -> None:
            metric, limit = budgets[name]
            start, paths[name] = time.monotonic(), folder / name
            result = collage.optimize(
                entry.model,
                inputs=seen,
                accuracy=(spectral, limit) if metric == SPECTRAL else {metric: limit},
                backends=(*BACKENDS, "ort_int8"),
                threads=threads,
                cache=folder,
                progress=lambda message: print(
                    f"[{time.monotonic() - start:4.0f} s] {message}", flush=True
                ),
            )
            result.save(paths[name])
            cells[name] = {"search": time.monotonic() - start, "notes": result.notes}
            result.save(lean := folder / "lean", fallback=False)
            cells[name]["size"] = size_of(lean) / entry.model.stat().st_size
            cells[name]["footprint"] = footprint(paths[name], entry.tune, threads)
            score(name)

        try:
            for peer, (quantizer, _) in LOWERED_PEERS.items():
                try:
                    arguments = entry.model, _read(seen), entry.name in _TRANSFORMERS, folder / peer
                    paths[peer] = workers.call(quantizer, *arguments)
                    score(peer)
                except JobFailed as failure:
                    paths.pop(peer, None)
                    cells[peer] = {"refuses": str(failure)[:200]}
            optimize(COARSE)
            optimize(FINE)
            quantized = {n: paths[n] for n in list(LOWERED_PEERS)[:3] if n in paths}
            glance = workers.call(_race, quantized, unseen, threads, _RACE_SECONDS / 5)
            fastest = min(glance, key=lambda name: median(glance[name]))
            metric = budgets[COARSE][0]
            budgets[MATCHED] = metric, min(max(cells[fastest]["scores"][metric], 0), 1e6)
            optimize(MATCHED)
            times = workers.call(_race, paths, unseen, threads, _RACE_SECONDS)
        finally:
            workers.close()
    rival = min(EXACT_PEERS, key=lambda name: paired_ratio(times[name], times[HOST]).value)
    for name, rounds in times.items():
        cells.setdefault(name, {})["speedup"] = paired_ratio(times[rival], rounds).value
    return {
        "budgets": budgets,
        "cells": cells,
        "rival": rival,
        "seconds": median(times[rival]) / _TIMED,
        "fastest_quantized": fastest,
        "host_footprint": footprint(entry.model, entry.tune, threads),
    }


def _read(folder: Path) -> list[Feeds]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def _load(name: str, path: Path, samples: Sequence[Feeds], threads: int) -> Run:
    if name in PEERS or name in LOWERED_PEERS:
        return (PEERS.get(name) or LOWERED_PEERS[name][1])(path, samples, threads)
    session = collage.load(path, strict=True)
    return lambda feeds: session.run(None, feeds)


def _scores(
    name: str, path: Path, model: Path, unseen: Path, metrics: Sequence[str], threads: int
) -> dict[str, float]:
    samples = _read(unseen)
    run, reference = _load(name, path, samples, threads), _load(HOST, model, samples, threads)
    tallies: dict[str, list[Any]] = {metric: [] for metric in metrics}
    for feeds in samples:
        actual, expected = run(feeds), reference(feeds)
        for metric, own in tallies.items():
            if metric != SPECTRAL:
                own.append(METRICS[metric].compare(actual[0], expected[0]))
            else:  # A wave of another length is another utterance.
                own.append(
                    spectral(actual, expected) if actual[0].shape == expected[0].shape else 1
                )
    return {
        m: float(np.mean(own)) if m == SPECTRAL else METRICS[m].score(METRICS[m].judge(own)[0])
        for m, own in tallies.items()
    }


def _race(
    paths: Mapping[str, Path], unseen: Path, threads: int, seconds: float
) -> dict[str, list[float]]:
    samples = _read(unseen)
    runs = {name: _load(name, path, samples, threads) for name, path in paths.items()}
    return race(runs, samples[:_TIMED], seconds)
