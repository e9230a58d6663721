"""The process's GPU, through the CUDA driver. `CUDA_VISIBLE_DEVICES` says which one that is."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver
from cuda.pathfinder import load_nvidia_dynamic_lib

from collage.errors import DeviceError, DeviceLost, summary

Enqueue = Callable[[], object]  # puts work on a stream

# After one of these, every call of the process fails.
_FAULTS = frozenset(
    {"ASSERT", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"}
    | {"ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC"}
    | {"MISALIGNED_ADDRESS"}
)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A driver function's result, if it has one."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("Failed to allocate memory on the GPU")
    if status.name.removeprefix("CUDA_ERROR_") in _FAULTS:
        raise DeviceLost(f"the GPU fails with {status.name}")
    if status:
        raise DeviceError(f"{function.__name__} fails with {status.name}")
    return results[0] if results else None


def free_with(owner: object, function: Callable[..., Any], *arguments: Any) -> None:
    """Not at exit, when the driver may be gone, nor in a forked child, which owns nothing."""
    process = os.getpid()

    def free() -> None:
        if os.getpid() == process:
            driver.cuCtxSetCurrent(this_device().context)
            function(*arguments)

    weakref.finalize(owner, free).atexit = False


@dataclass(frozen=True)
class Device:
    name: str
    arch: int
    multiprocessors: int
    context: Any

    def use(self) -> None:
        """Each thread must, before it calls the driver."""
        call(driver.cuCtxSetCurrent, self.context)


@cache
def this_device() -> Device:
    try:
        call(driver.cuInit, 0)
    except DeviceError as error:
        raise DeviceError(f"no NVIDIA GPU was found ({error})") from None
    except RuntimeError:
        raise DeviceError("no NVIDIA driver was found") from None
    handle, attribute = call(driver.cuDeviceGet, 0), driver.CUdevice_attribute
    major, minor, multiprocessors = (
        call(driver.cuDeviceGetAttribute, own, handle)
        for own in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        )
    )
    name = call(driver.cuDeviceGetName, 128, handle).partition(b"\0")[0].decode()
    context = call(driver.cuDevicePrimaryCtxRetain, handle)
    return Device(name, 10 * major + minor, multiprocessors, context)


@cache
def library(name: str) -> ctypes.CDLL:
    """One of NVIDIA's, from pip or from the system."""
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"lib{name} does not load: {summary(error)}") from None


class Memory:
    """Bytes on the GPU."""

    def __init__(self, size: int) -> None:
        self.size, self.address = size, int(call(driver.cuMemAlloc, max(size, 1)))
        free_with(self, driver.cuMemFree, self.address)


class Pinned:
    """Bytes of the host that the GPU reaches without the CPU's help. NumPy can view them."""

    def __init__(self, size: int) -> None:
        self.address = int(call(driver.cuMemAllocHost, max(size, 1)))
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self.address, 0)}
        free_with(self, driver.cuMemFreeHost, self.address)


class Graph:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        free_with(self, driver.cuGraphExecDestroy, handle)


class Stream:
    def __init__(self) -> None:
        this_device().use()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self.handle = call(driver.cuStreamCreate, flags)
        free_with(self, driver.cuStreamDestroy, self.handle)

    def upload(self, to: int, source: int, size: int) -> None:
        call(driver.cuMemcpyHtoDAsync, to, source, size, self.handle)

    def download(self, to: int, source: int, size: int) -> None:
        call(driver.cuMemcpyDtoHAsync, to, source, size, self.handle)

    def copy(self, to: int, source: int, size: int) -> None:
        call(driver.cuMemcpyDtoDAsync, to, source, size, self.handle)

    def spoil(self, memory: Memory) -> None:
        """With NaN, so that a launch which reads what nothing wrote fails its check."""
        call(driver.cuMemsetD8Async, memory.address, 0xFF, memory.size, self.handle)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)

    def capture(self, work: Iterable[Enqueue]) -> Graph:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(driver.cuStreamBeginCapture, self.handle, mode)
        try:
            for enqueue in work:
                enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, self.handle)
        try:
            return Graph(call(driver.cuGraphInstantiate, graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def replay(self, graph: Graph) -> None:
        call(driver.cuGraphLaunch, graph.handle, self.handle)

    def seconds_of(self, enqueue: Enqueue) -> float:
        """By the GPU's own clock."""
        start, end = (call(driver.cuEventCreate, 0) for _ in range(2))
        try:
            call(driver.cuEventRecord, start, self.handle)
            enqueue()
            call(driver.cuEventRecord, end, self.handle)
            self.wait()
            return float(call(driver.cuEventElapsedTime, start, end)) / 1000
        finally:
            driver.cuEventDestroy(start)
            driver.cuEventDestroy(end)
