"""How each kind of launch is put on a stream."""

import ctypes
from collections.abc import Callable, Mapping

from cuda.bindings import driver

from collage.errors import DeviceError
from collage.runtime.gpu import cublas, cudnn
from collage.runtime.gpu.device import call, free_with, this_device
from collage.runtime.gpu.lane import Config, Lane, Launcher, Pointers

_OVERLAPS_FROM = 90  # From this architecture on, a kernel may start before the last has ended.


def _kernel(lane: Lane, config: Config, binary: str) -> Launcher:
    """A generated one. Its only parameter is a struct of pointers."""
    if binary not in lane.loaded:
        module = call(driver.cuModuleLoadData, lane.binary_path(binary).read_bytes())
        free_with(lane, driver.cuModuleUnload, module)
        lane.loaded[binary] = call(driver.cuModuleGetFunction, module, b"kernel")
    function, shared = lane.loaded[binary], config["shared_bytes"]
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, limit, shared)
    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = config["blocks"], 1, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = config["threads"], 1, 1
    shape.sharedMemBytes, shape.hStream = shared, lane.stream.handle
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    if this_device().arch >= _OVERLAPS_FROM:
        shape.attrs, shape.numAttrs = [overlap], 1

    def launch(pointers: Pointers) -> None:
        operands = _array(pointers)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(operands))
        call(driver.cuLaunchKernelEx, shape, function, ctypes.addressof(parameters), 0)

    return launch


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
