"""How fast this machine reads memory, and how much of it a bundle's step must read."""

import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from collage.plan.plan import read_plan

_BYTES = 512 << 20
_WIDTHS = {"float32": 4, "paired": 4, "float24": 3, "bfloat16": 2, "float16": 2, "scaled_int16": 2}


def reader(threads: int) -> Callable[[], float]:
    """A function that measures the bytes a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "bandwidth.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        read = ctypes.CDLL(library).read_lines
    read.argtypes = ctypes.c_void_p, ctypes.c_size_t
    parts = np.ones((threads, _BYTES // 8 // threads), np.int64)

    def measure() -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(
                pool.map(lambda part: [read(part.ctypes.data, part.size) for _ in range(8)], parts)
            )
            return 8 * parts.nbytes / (time.perf_counter() - start)

    return measure


def step_bytes(bundle: Path) -> int:
    """Of the weights that the kernels of a step read, as they are packed. 0 if it is no decoder."""
    plan, graph = (
        read_plan(bundle / "plan.json"),
        onnx.load(bundle / "model.onnx", load_external_data=False).graph,
    )
    for bodies in plan.bodies.values():  # of a merged decoder
        plan, graph = (
            bodies["then_branch"],
            onnx.helper.get_node_attr_value(graph.node[-1], "then_branch"),
        )
    if all(region.label != "cached" for region in plan.regions):
        return 0
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    variants = {f"collage/{region.nodes[0]}": region.variant for region in plan.regions}
    total = 0.0
    for node in graph.node:
        if packings := node.name in variants and onnx.helper.get_node_attr_value(node, "packings"):
            micro_kernel, count = (
                str(variants[node.name]["micro_kernel"]),
                sizes[node.input[packings[0]]],
            )
            total += count * _WIDTHS.get(micro_kernel, 1)
            if micro_kernel.startswith("grouped"):  # Its steps follow it.
                total += 2 * sizes[node.input[packings[0] + 1]]
    return round(total)
