"""Prints the tables of docs/gpu.md, and keeps every round in build/gpu/rounds.json."""

import argparse
import json
import multiprocessing
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu import models
from benchmarks.gpu.case import Case, measure
from benchmarks.gpu.plans import MIX
from collage.cost.timing import paired_ratio

_FOLDER = Path("build/gpu")
_RIVALS = {
    "cublas": "cuBLAS",
    "cudnn": "cuDNN",
    "cutlass": "CUTLASS",
    "nvrtc": "Generated",
    "eager": "Eager",
    "compile": "`torch.compile`",
}
_PEERS = ("eager", "compile")


def _fastest(times: Mapping[str, list[float]], rival: str) -> str | None:
    """Of a rival's settings."""
    settings = (name for name in times if name.startswith(rival))
    return min(settings, key=lambda name: median(times[name]), default=None)


def _ratio(times: Mapping[str, list[float]], rival: str) -> str:
    name = _fastest(times, rival)
    return f"{paired_ratio(times[name], times[MIX]).value:.2f}x" if name else ""


def _table(heads: Sequence[str], rows: Iterable[tuple[Case, Sequence[str]]]) -> str:
    lines = [["Model", "Batch", "Precision", *heads], ["---"] * (3 + len(heads))]
    lines += [[case.model, str(case.batch), case.precision, *cells] for case, cells in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(results: Mapping[Case, Any]) -> str:
    def speeds(kind: str, rivals: Sequence[str]) -> str:
        def cells(times: Mapping[str, list[float]]) -> list[str]:
            return [f"{1e3 * median(times[MIX]):.3f}", *(_ratio(times, own) for own in rivals)]

        heads = ["Collage, ms", *map(_RIVALS.__getitem__, rivals)]
        return _table(heads, ((case, cells(own[kind])) for case, own in results.items()))

    def errors(own: Mapping[str, Any]) -> list[str]:
        names = MIX, *(_fastest(own["on_gpu"], peer) for peer in _PEERS)
        regions = ", ".join(f"{name} {count}" for name, count in own["regions"].items())
        return [*(f"{own['errors'][name]:.1e}" for name in names), regions]

    heads = MIX, *map(_RIVALS.__getitem__, _PEERS), "Collage's layers"
    parts = {
        "On the GPU": speeds("on_gpu", list(_RIVALS)),
        "From arrays to arrays": speeds("on_arrays", _PEERS),
        "Errors": _table(heads, ((case, errors(own)) for case, own in results.items())),
    }
    return "\n\n".join(f"{title}:\n\n{table}" for title, table in parts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.OUTPUTS, default=list(models.OUTPUTS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"]
    )
    given = parser.parse_args()
    cases = [Case(m, b, p) for m in given.models for b in given.batches for p in given.precisions]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for name in given.models:
        if not (_FOLDER / f"{name}.onnx").exists():
            models.write(name, _FOLDER / f"{name}.onnx")
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as shared, ProcessPoolExecutor(len(cases), spawning) as pool:
        together, turn = shared.Barrier(len(cases)), shared.Lock()
        futures = {pool.submit(measure, case, _FOLDER, together, turn): case for case in cases}
        results = {}
        for future in as_completed(futures):
            if future.exception():
                together.abort()
            results[futures[future]] = future.result()
            (_FOLDER / "rounds.json").write_text(
                json.dumps([vars(c) | r for c, r in results.items()])
            )
    print(report({case: results[case] for case in cases}))


if __name__ == "__main__":
    main()
