"""How each kind of launch is put on a stream."""

import ctypes
from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import mul
from typing import Any

from cuda.bindings import driver

from collage.errors import DeviceError
from collage.runtime.gpu import cublas, cudnn
from collage.runtime.gpu.device import call, free_with, this_device
from collage.runtime.gpu.lane import Config, Lane, Launcher, Pointers

_OVERLAPS_FROM = 90  # From this architecture on, a kernel may start before the last has ended.
_MAP_BYTES = 128


def _kernel(lane: Lane, config: Config, binary: str) -> Launcher:
    """A generated one. It takes a struct of pointers, and perhaps a tensor map of its input."""
    if binary not in lane.loaded:
        module = call(driver.cuModuleLoadData, lane.binary_path(binary).read_bytes())
        free_with(lane, driver.cuModuleUnload, module)
        lane.loaded[binary] = call(driver.cuModuleGetFunction, module, b"kernel")
    function, shared = lane.loaded[binary], config["shared_bytes"]
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, limit, shared)
    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = _blocks(config), 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = config["threads"], 1, 1
    shape.sharedMemBytes, shape.hStream = shared, lane.stream.handle
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    if this_device().arch >= _OVERLAPS_FROM:
        shape.attrs, shape.numAttrs = [overlap], 1

    def launch(pointers: Pointers) -> None:
        values: list[Any] = [_array(pointers)]
        if "map" in config:
            values.append(_tensor_map(config["map"], pointers["input"]))
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        call(driver.cuLaunchKernelEx, shape, function, ctypes.addressof(parameters), 0)

    return launch


def _blocks(config: Config) -> int:
    """Those of a persistent kernel just fill the GPU."""
    room = config.get("resident", 0) * this_device().multiprocessors
    return int(min(config["blocks"], room or config["blocks"]))


def _tensor_map(layout: Config, address: int) -> ctypes.Array[ctypes.c_char]:
    """Of a dense tensor, whose boxes are copied as swizzled rows of 128 bytes."""
    if not layout:
        return ctypes.create_string_buffer(_MAP_BYTES)
    sizes, types = layout["sizes"], driver.CUtensorMapDataType
    strides = list(accumulate(sizes[:-1], mul, initial=layout["itemsize"]))[1:]
    steps = [*map(driver.cuuint32_t, (1, *layout.get("strides", ()), 1))]
    if "lower" in layout:
        encode = driver.cuTensorMapEncodeIm2col
        box = [layout["lower"], layout["upper"], *layout["box"]]
    else:
        encode, box = driver.cuTensorMapEncodeTiled, [[*map(driver.cuuint32_t, layout["box"])]]
    made = call(
        encode,
        getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout['itemsize']}"),
        *(len(sizes), address),
        *([*map(driver.cuuint64_t, own)] for own in (sizes, strides)),
        *(*box, steps),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.create_string_buffer(ctypes.string_at(made.getPtr(), _MAP_BYTES))


def _cutlass(lane: Lane, config: Config, binary: str) -> Launcher:
    """A shared library that was compiled from `cutlass.cu`."""
    function = ctypes.CDLL(str(lane.binary_path(binary))).collage_layer
    sizes = (ctypes.c_int * len(config["sizes"]))(*config["sizes"])

    def launch(pointers: Pointers) -> None:
        names = "input", "weights", "bias", "residual", "output"
        operands = _array({name: pointers.get(name, 0) for name in names})
        if status := function(sizes, config["activation"], operands, lane.stream_handle):
            raise DeviceError(f"CUTLASS fails with status {status}")

    return launch


def _array(pointers: Pointers) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(pointers))(*pointers.values())


LAUNCHERS: Mapping[str, Callable[[Lane, Config, str], Launcher]] = {
    "kernel": _kernel,
    "cutlass": _cutlass,
    "cublas.product": cublas.product,
    "cudnn.convolution": cudnn.convolution,
    "cudnn.pool": cudnn.pool,
    "cudnn.softmax": cudnn.softmax,
}
