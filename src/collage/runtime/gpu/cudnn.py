"""Pools and softmax through cuDNN. The numbers are those of its headers."""

from collections.abc import Sequence
from ctypes import byref, c_float

from collage.runtime.gpu.lane import CUDNN, Config, Handle, Lane, Launcher

TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_POOLS = {"max": 0, "mean_with_pads": 1, "mean": 2}
_PROPAGATE_NAN = _SOFTMAX_ACCURATE = 1
_SOFTMAX_OVER_INSTANCE = 0
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


def _described(kind: str, setter: str, *arguments: object) -> Handle:
    CUDNN(f"Set{setter}Descriptor", handle := CUDNN.made(f"Create{kind}Descriptor"), *arguments)
    return handle


def _tensor(config: Config, shape: Sequence[int]) -> Handle:
    return _described("Tensor", "Tensor4d", config["channels_last"], TYPES[config["dtype"]], *shape)


def pool(lane: Lane, config: Config, binary: str) -> Launcher:
    window = *config["taps"], *config["pads"], *config["strides"]
    operation = _described("Pooling", "Pooling2d", _POOLS[config["mode"]], _PROPAGATE_NAN, *window)
    return _unary(lane, config, "PoolingForward", operation)


def softmax(lane: Lane, config: Config, binary: str) -> Launcher:
    return _unary(lane, config, "SoftmaxForward", _SOFTMAX_ACCURATE, _SOFTMAX_OVER_INSTANCE)


def _unary(lane: Lane, config: Config, function: str, *operation: object) -> Launcher:
    data, result = _tensor(config, config["input"]), _tensor(config, config["output"])
    return lambda pointers: CUDNN(
        function,
        *(lane.cudnn, *operation),
        *(_ONE, data, Handle(pointers["input"]), _ZERO, result, Handle(pointers["output"])),
    )
