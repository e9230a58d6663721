"""Convolutions, pools and softmax through cuDNN. The numbers are those of its headers."""

from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_size_t

from collage.runtime.gpu.lane import CUDNN, Config, Handle, Lane, Launcher, Pointers

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_ACTIVATIONS = {"": 5, "relu": 1}
_POOLS = {"max": 0, "mean_with_pads": 1, "mean": 2}
_ALGORITHMS = {"implicit_gemm": 0, "precomputed_gemm": 1, "unfused_winograd": 7}
_TENSOR_CORES, _FMA_ONLY = 1, 3
_CROSS_CORRELATION = _PROPAGATE_NAN = _SOFTMAX_ACCURATE = 1
_SOFTMAX_OVER_INSTANCE = 0
_LEAST_WORKSPACE = 64 << 20  # bytes. cuDNN tells only what the unfused convolution needs.
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


def _described(kind: str, setter: str, *arguments: object) -> Handle:
    CUDNN(f"Set{setter}Descriptor", handle := CUDNN.made(f"Create{kind}Descriptor"), *arguments)
    return handle


def _tensor(config: Config, shape: Sequence[int]) -> Handle:
    return _described(
        "Tensor", "Tensor4d", config["channels_last"], _TYPES[config["dtype"]], *shape
    )


def convolution(lane: Lane, config: Config, binary: str) -> Launcher:
    """output = activation(convolution + residual + bias)"""
    data, result = _tensor(config, config["input"]), _tensor(config, config["output"])
    bias = _tensor(config, (1, config["output"][1], 1, 1))
    dtype, algorithm = _TYPES[config["dtype"]], _ALGORITHMS[config["algorithm"]]
    filters = _described("Filter", "Filter4d", dtype, config["channels_last"], *config["filters"])
    window = *config["pads"], *config["strides"], *config["dilations"]
    operation = _described(
        "Convolution", "Convolution2d", *window, _CROSS_CORRELATION, _TYPES["float32"]
    )
    CUDNN("SetConvolutionGroupCount", operation, config["groups"])
    CUDNN("SetConvolutionMathType", operation, _TENSOR_CORES if config["rounds"] else _FMA_ONLY)
    mode = _ACTIVATIONS[config["activation"]]
    activation = _described("Activation", "Activation", mode, _PROPAGATE_NAN, c_double(0))
    size, problem = c_size_t(), (data, filters, operation, result, algorithm)
    CUDNN("GetConvolutionForwardWorkspaceSize", lane.cudnn, *problem, byref(size))
    size.value = max(size.value, _LEAST_WORKSPACE)
    lane.reserve(size.value)

    def launch(pointers: Pointers) -> None:
        at = {name: Handle(address) for name, address in pointers.items()}
        CUDNN(
            *("ConvolutionBiasActivationForward", lane.cudnn),
            *(_ONE, data, at["input"], filters, at["weights"], operation, algorithm),
            *(Handle(lane.workspace.address), size),
            *(_ONE if "residual" in at else _ZERO, result, at.get("residual", at["output"])),
            *(bias, at["bias"], activation, result, at["output"]),
        )

    return launch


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
