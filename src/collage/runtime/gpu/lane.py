"""What the launches of one stream share."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from collage.errors import DeviceError
from collage.runtime.gpu.device import Memory, Stream, free_with, library

Config = Mapping[str, Any]
Pointers = Mapping[str, int]  # by operand, in the order in which a kernel takes them
Launcher = Callable[[Pointers], object]  # puts one launch on the stream

Handle = ctypes.c_void_p


class Library:
    """NVIDIA's C interfaces: each function gives a status, and descriptors are handles."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, function: str, *arguments: Any) -> None:
        if status := getattr(library(self._name), self._name + function)(*arguments):
            raise DeviceError(f"{self._name}{function} fails with status {status}")

    def made(self, create: str, *arguments: Any) -> Handle:
        """A handle that is destroyed with its last reference."""
        self(create, ctypes.byref(handle := Handle()), *arguments)
        destroy = getattr(library(self._name), self._name + create.replace("Create", "Destroy"))
        free_with(handle, destroy, Handle(handle.value))
        return handle


CUBLAS, CUDNN = Library("cublasLt"), Library("cudnn")


class Lane:
    """A stream, with the libraries' handles and their scratch memory."""

    def __init__(self, binary_path: Callable[[str], Path]) -> None:
        self.stream, self.binary_path = Stream(), binary_path
        self.stream_handle = Handle(int(self.stream.handle))
        self.loaded: dict[str, Any] = {}  # binaries, by name
        self.workspace = Memory(0)

    def reserve(self, size: int) -> None:
        """It may move the workspace, so all launchers are made before any is captured."""
        if size > self.workspace.size:
            self.workspace = Memory(size)

    @cached_property
    def cublas(self) -> Handle:
        return CUBLAS.made("Create")

    @cached_property
    def cudnn(self) -> Handle:
        CUDNN("SetStream", handle := CUDNN.made("Create"), self.stream_handle)
        return handle
