"""Optimises ResNet-18, runs the bundle, and races it against each single engine."""

import sys

from benchmarks.menagerie import build
from collage.cli.main import main


def demo() -> int:
    entry = build("resnet18")
    is_seeded = entry.weights == "seeded"
    print("ResNet-18 with", "seeded weights (no download)" if is_seeded else entry.weights)
    bundle, logits = "build/resnet18.collage", "build/resnet18-logits.npz"
    for words in (
        ["optimize", entry.model, "--inputs", entry.tune, "-o", bundle],
        ["run", bundle, "--inputs", entry.races[0], "-o", logits],
        ["bench", bundle, "--inputs", entry.races[0], "--seconds", 10],
    ):
        print("\n$ collage", *words, flush=True)
        if status := main(list(map(str, words))):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(demo())
