"""Build models from the command line: python -m benchmarks.menagerie [NAME ...]."""

import argparse
from pathlib import Path

from .catalogue import DEFAULT_ROOT, NAMES, RECIPES, build


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.menagerie",
        description="Build the benchmark's ONNX models and their samples.",
        epilog=f"Models: {', '.join(RECIPES)}.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all but mnist")
    parser.add_argument("--root", type=Path, default=DEFAULT_ROOT, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in RECIPES]:
        parser.error(f"no model named {', '.join(unknown)}: choose from {', '.join(RECIPES)}")
    for name in args.names or NAMES:
        entry = build(name, args.root)
        megabytes = entry.model.stat().st_size / 1e6
        print(f"{name:<14}{megabytes:6.1f} MB  {entry.model}  ({entry.weights})", flush=True)


if __name__ == "__main__":
    main()
