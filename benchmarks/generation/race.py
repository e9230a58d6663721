"""Makes each model's bundles as a user would, and races all contenders in interleaved rounds."""

import pickle
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generation import bandwidth, exports
from benchmarks.generation.contender import SPEECH, THREADS
from benchmarks.generation.exports import MODELS, ROOT, once
from benchmarks.generation.workload import Call, Workload, workload_of
from collage.precision.metrics import METRICS

_ROUNDS = 5
_COLLAGE = [sys.executable, "-m", "collage"]
_KL, _COSINE = 0.005, 0.999  # the budgets, where no peer sets one


@dataclass(frozen=True)
class Entry:
    name: str
    command: Sequence[object]
    baseline: str = ""  # the entry that it should beat
    bundles: Path | None = None


class Process:
    def __init__(self, command: Sequence[object]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(list(map(str, command)), **pipes)

    def __call__(self, call: Call) -> Any:
        time.sleep(0.1)  # The last contender's threads stop spinning.
        pickle.dump(tuple(call), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def close(self) -> None:
        self._process.communicate()


def _command(model: str, engine: str, *arguments: object) -> list[object]:
    python = exports.optimum_python() if engine == "optimum" else sys.executable
    return [python, Path(__file__).with_name("contender.py"), engine, MODELS[model][1], *arguments]


def _optimize(source: Path, *options: object) -> None:
    shared = ["--threads", THREADS, "--cache", ROOT / "cache"]
    command = [*_COLLAGE, "optimize", source, *shared, *options]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def _under_optimum(model: str, work: Workload, *budgets: str) -> tuple[list[object], Path]:
    plain = _command(model, "optimum", exports.for_optimum(model))

    def record(store: Path) -> None:
        with closing(Process([*_COLLAGE, "record", store, "--", *plain])) as generate:
            for call in work.recorded:
                generate(call)

    def optimize(store: Path) -> None:
        shutil.copytree(once(ROOT / model / "recorded", record), store)
        _optimize(store, *(word for budget in budgets for word in ("--accuracy", budget)))

    store = once(
        ROOT / model / "bundles" / "_".join(["store", *budgets]).replace(":", "_"), optimize
    )
    return [*_COLLAGE, "exec", store, "--", *plain], store


def _under_genai(
    model: str, work: Workload, precision: str, kl: float = 0
) -> tuple[list[object], Path]:
    def write_prompts(folder: Path) -> None:
        folder.mkdir()
        for number, text in enumerate(work.texts):
            (folder / f"{number}.txt").write_text(text, encoding="utf-8")

    options = ["--inputs", once(ROOT / model / "prompts", write_prompts)]
    options += ["--accuracy", f"kl={kl}"] if kl else []
    source = exports.for_genai(model, precision)
    folder = ROOT / model / "bundles" / f"genai_{precision}_{kl}"
    once(folder, lambda path: _optimize(source, "-o", path, *options))
    return _command(model, "genai", folder), folder


def _entries(model: str, work: Workload) -> Iterator[Entry]:
    def collage(name: str, baseline: str, made: tuple[list[object], Path]) -> Entry:
        return Entry(f"**{name}**", made[0], baseline, made[1])

    yield (host := Entry("optimum", _command(model, "optimum", exports.for_optimum(model))))
    yield collage("optimum, Collage", host.name, _under_optimum(model, work))
    for precision in ("float32", "int8"):
        command = _command(model, "ctranslate2", exports.for_ctranslate2(model), precision)
        yield (peer := Entry(f"CTranslate2 {precision}", command))
    if model != "smollm2":
        budgets = [f"logits:kl={_KL}", f"last_hidden_state:cosine={_COSINE}"]
        budgets = budgets[: 1 if model == "gpt2" else 2]
        yield collage(
            "optimum, Collage under a budget", peer.name, _under_optimum(model, work, *budgets)
        )
        return
    for precision in ("fp32", "int4"):
        command = _command(model, "genai", exports.for_genai(model, precision))
        yield (peer := Entry(f"genai {precision}", command))
        yield collage(f"{peer.name}, Collage", peer.name, _under_genai(model, work, precision))
    for kind in ("Q8_0", "Q4_K_M"):
        command = _command(model, "llama_cpp", exports.for_llama_cpp(model, kind))
        yield (peer := Entry(f"llama.cpp {kind}", [*command, 0]))
        yield replace(peer, command=[*command, 1])  # with flash attention. The better one counts.
        with closing(Process(host.command)) as exact, closing(Process(peer.command)) as own:
            kl = float(
                f"{_kl(*([run(c)[2] for c in work.forced(exact)] for run in (own, exact))):.1g}"
            )
        yield collage(
            f"genai, Collage at kl={kl:g}", peer.name, _under_genai(model, work, "fp32", kl)
        )


def _kl(found: Sequence[Any], expected: Sequence[Any]) -> float | None:
    if not all(found):
        return None
    own, other = np.concatenate(found), np.concatenate(expected)
    return METRICS["kl"].judge([METRICS["kl"].compare(own, other)])[0]


def measure(model: str) -> dict[str, Any]:
    work = workload_of(model)
    entries, read = list(_entries(model, work)), bandwidth.reader(THREADS)
    rows = [{"name": e.name, "baseline": e.baseline, "rounds": []} for e in entries]
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(Process(entry.command))) for entry in entries]
        for run, row in zip(runs, rows, strict=True):
            row["tokens"] = [run(call)[0] for call in work.free]
        bandwidths = []
        for number in range(_ROUNDS):
            print(f"{model}: round {number + 1} of {_ROUNDS}", flush=True)
            bandwidths.append(read())
            answers: list[list[Any]] = [[] for _ in runs]
            for call in work.timed:
                for turn in random.Random(number).sample(range(len(runs)), len(runs)):
                    answers[turn].append(runs[turn](call))
            for row, own in zip(rows, answers, strict=True):
                row["rounds"].append([seconds for _, seconds, *_ in own])
                row["megabytes"] = own[-1][3]
        forced = work.forced(runs[0])
        expected = [runs[0](call)[2] for call in forced]
        for entry, run, row in zip(entries, runs, rows, strict=True):
            row["kl"] = _kl([run(call)[2] for call in forced], expected)
            plans = entry.bundles.rglob("plan.json") if entry.bundles else ()
            row["step_bytes"] = sum(bandwidth.step_bytes(plan.parent) for plan in plans)
            row["words"] = list(map(work.words, row["tokens"]))
    return {
        "model": model,
        "is_speech": MODELS[model][1] == SPEECH,
        "bandwidths": bandwidths,
        "rows": rows,
    }
