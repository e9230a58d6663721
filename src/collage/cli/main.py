"""The command line's grammar and exit status. Engines are imported only once a command runs."""

import argparse
import io
import json
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NoReturn

from collage.errors import CollageError, InputError
from collage.report.text import printable

_MODULES = {"run": "run", "record": "launch", "exec": "launch"}  # An install for serving has these.


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        # An example that is not wrapped can be pasted.
        super().__init__(**keywords, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not (name and re.fullmatch(r"\d{1,9}([xX,]\d{1,9})*", sizes)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZES, such as image=1x3x224x224")
    return name, tuple(map(int, re.split("[xX,]", sizes)))


def _add_search_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--inputs",
        action="append",
        metavar="X.npz",
        help="a sample, or a folder of them; repeatable",
    )
    add(
        "--shape",
        action="append",
        type=_shape,
        metavar="NAME=1x3x224x224",
        help="the size of a made-up sample",
    )
    add("--freeze", action="store_true", help="serve the samples' shapes only")
    add(
        "--backends", metavar="A,B", help="in order of preference (default: all that are available)"
    )
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--budget", type=float, default=300.0, metavar="SECONDS", help="default: 300")
    add(
        "--tolerance",
        type=float,
        default=1e-4,
        metavar="T",
        help="a region's largest error, of its peak (default: 1e-4)",
    )
    add(
        "--accuracy",
        action="append",
        metavar="[GLOB:]METRIC=VALUE",
        help="allow lower precisions within error, cosine, top1 or kl, such as cosine=0.999; "
        "repeatable, and needs at least 8 real samples",
    )
    add(
        "--pin",
        action="append",
        metavar="GLOB=BACKEND",
        help="place nodes by name, output or op; repeatable",
    )
    add(
        "--target",
        metavar="FILE",
        help="a machine and its backends, as `collage target` writes them",
    )
    add(
        "--estimator",
        choices=("measure", "analytic", "mock"),
        help="default: measure where the target can run here, else analytic",
    )
    add("--strategy", choices=("search", "greedy"), default="search")
    add("--no-prune", dest="prune", action="store_false", help="price every offered candidate")
    add("--portable", action="store_true", help="use only what runs in stock ONNX Runtime")
    add("--ray", metavar="ADDRESS", help="measure on a Ray cluster, such as 10.0.0.5:6379")


def _version() -> str:
    for distribution in ("collage-onnx", "collage-onnx-serving"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="collage",
        description="Runs each part of an ONNX model on the backend that is fastest here.",
        epilog="example: collage optimize model.onnx --inputs sample.npz -o model.collage",
    )
    parser.add_argument("--version", action="version", version=f"collage {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str,
        purpose: str,
        example: str,
        *paths: str,
        output: str = "",
        has_result: bool = True,
    ) -> argparse.ArgumentParser:
        epilog = f"example: collage {name} {example}".rstrip()
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        for path in paths:
            added.add_argument(path, type=Path, metavar=path.upper())
        if output:
            added.add_argument("-o", "--output", type=Path, required=True, metavar=output)
        if has_result:
            added.add_argument("--json", action="store_true", help="print the result as JSON")
        return added

    optimize = command(
        "optimize",
        "search, confirm and build a bundle, or one for each model of a store",
        "model.onnx --inputs sample.npz -o model.collage",
    )
    optimize.add_argument(
        "model", type=Path, metavar="MODEL|STORE", help="or a folder of onnxruntime-genai's"
    )
    optimize.add_argument("-o", "--output", type=Path, metavar="BUNDLE", help="needed for a model")
    for name, purpose in [
        ("record", "run a Python program, and keep its models with samples of their inputs"),
        ("exec", "run a Python program, unchanged, on the bundles of a store"),
    ]:
        own = command(name, purpose, "store -- python app.py", "store", has_result=False)
        own.usage = f"collage {name} STORE -- COMMAND"
        own.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND")
    partition = command(
        "partition",
        "search only, and write a plan",
        "model.onnx -o plan.json",
        "model",
        output="PLAN",
    )
    build = command(
        "build",
        "build a plan's bundle; measures nothing",
        "model.onnx plan.json -o model.collage",
        "model",
        "plan",
        output="BUNDLE",
    )
    rewrite = command(
        "rewrite",
        "write standard ONNX with a local function for each region",
        "model.onnx plan.json -o parts.onnx",
        "model",
        "plan",
        output="ONNX",
    )
    run = command(
        "run",
        "run a bundle on one sample",
        "model.collage --inputs x.npz -o y.npz",
        "bundle",
        output="Y.npz",
    )
    run.add_argument("--inputs", required=True, metavar="X.npz")
    run.add_argument(
        "--strict",
        action="store_true",
        help="refuse a bundle that is incomplete, or built for another CPU or engine version",
    )
    bench = command(
        "bench",
        "race a bundle against each single engine",
        "model.collage --inputs x.npz",
        "bundle",
    )
    bench.add_argument(
        "--inputs", action="append", metavar="X.npz", help="repeatable (default: made up)"
    )
    bench.add_argument(
        "--seconds", type=float, default=20.0, help="the length of the race (default: 20)"
    )
    explain = command(
        "explain", "show what runs where, and why", "model.collage --html report.html"
    )
    explain.add_argument("plan", type=Path, metavar="BUNDLE|PLAN")
    explain.add_argument(
        "--node", metavar="NAME", help="why this node is not on each other backend"
    )
    explain.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a report that works offline"
    )
    command("backends", "list the backends, and why any is unavailable", "")
    cache = command(
        "cache", "list, clear, export or merge what is remembered", "export timings.sqlite"
    )
    cache.add_argument(
        "action", nargs="?", default="list", choices=("list", "clear", "export", "merge")
    )
    cache.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="to export to, or merge from"
    )
    target = command("target", "describe this machine as a target file", "-o machine.toml")
    target.add_argument("-o", "--output", type=Path, metavar="FILE")
    for searching in (optimize, partition):
        _add_search_options(searching)
    for reading in (optimize, partition, build, rewrite):
        reading.add_argument(
            "--custom-ops",
            action="append",
            metavar="LIBRARY",
            help="a shared library with the model's own ops; repeatable",
        )
    for saving in (optimize, build):
        saving.add_argument(
            "--no-fallback",
            dest="fallback",
            action="store_false",
            help="a smaller bundle, which fails where it would run on plain ONNX Runtime",
        )
    build.add_argument("--ray", metavar="ADDRESS", help="build on a Ray cluster")
    for running in (run, bench):
        running.add_argument("--threads", type=int, metavar="N", help="default: the plan's")
    for caching in (optimize, partition, build, cache):
        caching.add_argument(
            "--cache", metavar="DIR", help="default: $COLLAGE_CACHE, else ~/.cache/collage"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 the input or the call is at fault, 1 anything else."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Being asked to stop cleans up as Ctrl-C does.
    usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = _parser().parse_args(argv)
        module = import_module(f"collage.cli.{_MODULES.get(arguments.command, 'commands')}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            module.run_command(arguments)
        return 0
    except BrokenPipeError:
        return 1
    except KeyboardInterrupt:
        message, status = "Interrupted. What was measured is kept in the cache.", 1
    except ModuleNotFoundError as error:
        wanted = "onnxruntime" if error.name == "onnxruntime" else "collage-onnx, the whole tool"
        message, status = f"This needs the module {error.name}: install {wanted}.", 1
    except MemoryError:
        message, status = "Out of memory: try smaller samples.", 1
    except (CollageError, OSError) as error:
        message, status = str(error), 2 if isinstance(error, InputError) else 1
        if "No space left on device" in message:
            message += ". Free some space, or set TMPDIR to a folder on a larger disk."
    finally:
        signal.signal(signal.SIGTERM, usual_handler)
    lines = f"collage: error: {message}".split("\n")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    if "--json" in argv:
        print(json.dumps({"error": message}))
    return status
