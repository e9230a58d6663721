"""Prints the tables of docs/gpu.md, and keeps every round in build/gpu/rounds.json."""

import argparse
import json
import multiprocessing
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu import models
from benchmarks.gpu.case import Case, measure
from benchmarks.gpu.plans import MIX
from collage.cost.timing import paired_ratio

_FOLDER = Path("build/gpu")
_LIBRARIES = ("cublas", "cudnn", "cutlass")
_RIVALS = {
    "best library": _LIBRARIES,
    "generated alone": ("nvrtc",),
    "eager": ("eager",),
    "`torch.compile`": ("compile",),
}


def _best(times: Mapping[str, list[float]], prefixes: tuple[str, ...]) -> str:
    return min(
        (name for name in times if name.startswith(prefixes)), key=lambda n: median(times[n])
    )


def _table(results: Mapping[Case, Any], kind: str) -> str:
    rows = [["Model", "Batch", "Precision", "Collage, ms", *(f"Over {name}" for name in _RIVALS)]]
    rows.append(["---"] * len(rows[0]))
    for case, result in results.items():
        times = result[kind]
        rows.append(
            [case.model, str(case.batch), case.precision, f"{1e3 * median(times[MIX]):.3f}"]
        )
        for prefixes in _RIVALS.values():
            ratio = paired_ratio(times[rival := _best(times, prefixes)], times[MIX])
            text = f"{ratio.value:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"
            rows[-1].append(f"{text}, {rival}" if prefixes == _LIBRARIES else text)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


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
    results = {case: results[case] for case in cases}
    print(f"On the GPU:\n\n{_table(results, 'on_gpu')}\n")
    print(f"From arrays to arrays:\n\n{_table(results, 'on_arrays')}\n")
    for case, result in results.items():
        errors = ", ".join(f"{name} {error:.1e}" for name, error in result["errors"].items())
        print(f"{case}\n  regions: {dict(result['regions'])}\n  errors: {errors}")


if __name__ == "__main__":
    main()
