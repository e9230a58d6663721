"""Products through cuBLASLt. The numbers are those of `cublasLt.h`.

It is column-major, so it computes the transposed result: the second factor goes first.
"""

from ctypes import Structure, byref, c_float, c_int, c_int64, c_size_t, c_uint64, sizeof
from typing import Any

from collage.errors import DeviceError
from collage.runtime.gpu.lane import CUBLAS, Config, Handle, Lane, Launcher, Pointers

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_TF32 = 68, 77
_EPILOGUES = {"": 0, "relu": 2, "gelu": 32}
_NO_EPILOGUE, _BIAS = 1, 4
_TRANS_A, _EPILOGUE, _BIAS_POINTER, _BIAS_BATCH_STRIDE = 3, 7, 8, 10
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _REDUCTIONS, _IN_COMPUTE_TYPE = 1, 3, 2
_LEAST_ALIGNMENTS = range(5, 9)  # of the four matrices
_WORKSPACE_BYTES = 32 << 20


class _Heuristic(Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


def _set(kind: str, handle: Handle, attribute: int, value: Any) -> None:
    CUBLAS(f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(sizeof(value)))


def _layout(config: Config, rows: int, columns: int, is_shared: bool = False) -> Handle:
    """Of row-major matrices."""
    sizes = map(c_int64, (columns, rows, columns))
    layout = CUBLAS.made("MatrixLayoutCreate", _TYPES[config["dtype"]], *sizes)
    if config["batch"] > 1:
        _set("MatrixLayout", layout, _BATCH_COUNT, c_int(config["batch"]))
        _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(0 if is_shared else rows * columns))
    return layout


def product(lane: Lane, config: Config, binary: str) -> Launcher:
    """output = activation(input x weights + residual + bias), for each matrix of a batch."""
    rows, depth, columns = config["sizes"]
    is_layer = config["is_layer"]  # Its weights are [column][depth], and it has a bias.
    compute = _COMPUTE_TF32 if config["tf32"] else _COMPUTE_32F
    operation = CUBLAS.made("MatmulDescCreate", compute, _TYPES["float32"])
    epilogue = _BIAS * is_layer | _EPILOGUES[config["activation"]]
    _set("MatmulDesc", operation, _TRANS_A, c_int(is_layer))
    _set("MatmulDesc", operation, _EPILOGUE, c_int(epilogue or _NO_EPILOGUE))
    if is_layer:
        _set("MatmulDesc", operation, _BIAS_POINTER, Handle(lane.workspace.address))  # aligned
        _set("MatmulDesc", operation, _BIAS_BATCH_STRIDE, c_int64(columns * (config["batch"] > 1)))
    weights = _layout(config, columns, depth) if is_layer else _layout(config, depth, columns)
    data, result = _layout(config, rows, depth, is_layer), _layout(config, rows, columns)
    chosen = _heuristic(lane, config["heuristic"], operation, weights, data, result, result)
    lane.reserve(chosen.workspace)

    def launch(pointers: Pointers) -> None:
        at = {name: Handle(address) for name, address in pointers.items()}
        if is_layer:
            _set("MatmulDesc", operation, _BIAS_POINTER, at["bias"])
        CUBLAS(
            *("Matmul", lane.cublas, operation),
            *(byref(c_float(1)), at["weights"], weights, at["input"], data),
            *(byref(c_float("residual" in at)), at.get("residual", at["output"]), result),
            *(at["output"], result, byref(chosen.algorithm)),
            *(Handle(lane.workspace.address), c_size_t(chosen.workspace), lane.stream_handle),
        )

    return launch


def _heuristic(lane: Lane, rank: int, *descriptors: Handle) -> _Heuristic:
    """The algorithm that cuBLAS ranks so, or its last."""
    preference = CUBLAS.made("MatmulPreferenceCreate")
    _set("MatmulPreference", preference, _MOST_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
    _set("MatmulPreference", preference, _REDUCTIONS, c_int(_IN_COMPUTE_TYPE))
    for attribute in _LEAST_ALIGNMENTS:  # One of several stacked results may have no more.
        _set("MatmulPreference", preference, attribute, c_int(16))
    found, count = (_Heuristic * (rank + 1))(), c_int()
    CUBLAS(
        "MatmulAlgoGetHeuristic",
        *(lane.cublas, *descriptors, preference),
        *(len(found), found, byref(count)),
    )
    if not count.value:
        raise DeviceError("cuBLAS has no algorithm for a product")
    return found[count.value - 1]
