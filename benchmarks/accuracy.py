"""Checks the accuracy rules on the speech models.

    python -m benchmarks.accuracy [kokoro] [piper]

Kokoro amplifies rounding, yet a 2% error in one kernel must be caught. Piper must stay random.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np

import collage
from collage import rules
from collage.backends.tvm import Tvm
from collage.graph.region import Region
from collage.graph.work import operations

USUAL_SCALES = np.float32([0.667, 1, 0.8])


class Planted(Tvm):
    """Takes only the heaviest convolution, and scales its weights."""

    default_settings: ClassVar = {"factor": 1.0}

    def rule(self) -> rules.Rule:
        usual = super().rule()

        def offers(scope: Region) -> list[rules.Offer]:
            heaviest = max((n for n in scope.graph.nodes if n.op == "Conv"), key=operations)
            return [o for o in usual.offers(scope) if heaviest.index in o.region.members]

        return rules.Rule(offers)

    def call(self, candidate: Any) -> Any:
        call = super().call(candidate)
        weights, factor = call.inputs["weights"], np.float32(self.settings["factor"])

        def scaled() -> Any:
            arrays = weights.arrays()
            return {**arrays, "mix": arrays["mix"] * factor}

        return replace(call, inputs={**call.inputs, "weights": replace(weights, arrays=scaled)})


def with_planted_kernel(model: Any, inputs: Any, factor: float, **options: Any) -> collage.Result:
    with tempfile.TemporaryDirectory() as site, patch.object(sys, "path", [site, *sys.path]):
        (info := Path(site, "planted-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
        entry = "planted = benchmarks.accuracy:Planted"
        (info / "entry_points.txt").write_text(f"[collage.backends]\n{entry}\n")
        target = Path(site, "target.toml")
        target.write_text(f'[[backend]]\nname = "planted"\nfactor = {factor}\n')
        options |= {"strategy": "greedy", "estimator": "mock"}
        return collage.optimize(model, inputs=inputs, target=target, **options)


def kokoro(model: Path, sample: Path) -> bool:
    sound, faulty = (with_planted_kernel(model, sample, factor) for factor in (1.0, 1.02))
    for name, result in {"sound": sound, "faulty": faulty}.items():
        comparison = result.comparison
        print(
            f"With the {name} kernel: on {', '.join(result.shares)}, off by "
            f"{comparison.bundle.error:.1e} of {comparison.error_limit:.1e} allowed.",
            *result.notes,
        )
    is_named = any("went wrong" in note for note in faulty.notes)
    return "planted" in sound.shares and "planted" not in faulty.shares and is_named


def piper(model: Path, sample: Path) -> bool:
    feeds = dict(np.load(sample)) | {"scales": USUAL_SCALES}
    result = collage.optimize(model, inputs=feeds, progress=print)
    with tempfile.TemporaryDirectory() as bundle:
        result.save(bundle)
        # One session: the host starts all of a process's sessions from the same seed.
        session = collage.load(bundle)
        waves = {session.run(None, feeds)[0].tobytes() for _ in range(4)}
    print(*result.notes, f"On {', '.join(result.shares)}, 4 calls gave {len(waves)} waves.")
    return len(waves) == 4 and set(result.shares) != {"ort"}  # The host alone would show nothing.


def main() -> int:
    from benchmarks import menagerie

    checks, failed = {"kokoro": kokoro, "piper": piper}, False
    for name in sys.argv[1:] or checks:
        entry = menagerie.build(name)
        passed = checks[name](entry.model, entry.tune)
        print(f"{name}: {'passed' if passed else 'FAILED'}")
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
